"""PyTorch Distributed Checkpoint, as plain FSDP jobs, torchtitan, accelerate and Lightning write it."""

from __future__ import annotations

import re

from ckpttool.formats.adapter import Adapter
from ckpttool.storage.files import Folder

TORCHTITAN = "torchtitan"
INDEX = ".metadata"
RANK_INDEX = re.compile(r"__(\d+)\.metadata")
ACCELERATE_STORE = re.compile(r"(pytorch_model_fsdp|optimizer)_(\d+)")
HF_SHARD = re.compile(r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors")


def is_store(folder: Folder) -> bool:
    return any(name == INDEX or name.endswith(".distcp") or RANK_INDEX.fullmatch(name) for name in folder.files)


def accelerate_stores(folder: Folder) -> dict[str, Folder]:
    """accelerate saves the model and the optimizer as two stores side by side."""
    return {name: inner for name, inner in folder.folders.items() if ACCELERATE_STORE.fullmatch(name)}


def _recognises(folder: Folder) -> bool:
    return is_store(folder) or bool(accelerate_stores(folder)) or any(map(HF_SHARD.fullmatch, folder.files))


ADAPTER = Adapter("dcp", "PyTorch DCP", _recognises, dialects=(TORCHTITAN,), needs_family=(TORCHTITAN,))

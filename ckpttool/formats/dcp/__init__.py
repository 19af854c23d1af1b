"""PyTorch Distributed Checkpoint, as plain FSDP jobs, torchtitan, accelerate and Lightning write it."""

from __future__ import annotations

import re

from ckpttool.formats.base import Adapter
from ckpttool.storage.files import Folder

TORCHTITAN = "torchtitan"
INDEX = ".metadata"
RANK_INDEX = re.compile(r"__(\d+)\.metadata")
ACCELERATE_STORE = re.compile(r"(pytorch_model_fsdp|optimizer)_0")
HF_SHARD = re.compile(r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors")
STORE_FILE = re.compile(rf".*\.distcp|(__\d+)?\.metadata|{HF_SHARD.pattern}")


def is_store(folder: Folder) -> bool:
    return any(name == INDEX or name.endswith(".distcp") or RANK_INDEX.fullmatch(name) for name in folder.files)


def accelerate_stores(folder: Folder) -> dict[str, Folder]:
    """accelerate saves a model and its optimizer as two stores. Further ones are components of their own."""
    return {name: inner for name, inner in folder.folders.items() if ACCELERATE_STORE.fullmatch(name)}


def _recognises(folder: Folder) -> bool:
    return is_store(folder) or bool(accelerate_stores(folder)) or any(map(HF_SHARD.fullmatch, folder.files))


ADAPTER = Adapter(
    "dcp", "PyTorch DCP", _recognises, dialects=(TORCHTITAN,), needs_family=(TORCHTITAN,), own_files=STORE_FILE
)

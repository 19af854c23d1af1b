"""Hugging Face model folders, as `save_pretrained` writes them."""

from __future__ import annotations

import re

from ckpttool.formats.adapter import Adapter
from ckpttool.shards.records import read_bytes
from ckpttool.storage.files import Folder

CONFIG = "config.json"
# In the order in which transformers looks for them.
ENTRY_FILES = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin", "pytorch_model.bin.index.json")
SHARD = re.compile(r"(model|pytorch_model)-\d+-of-(\d+)\.(safetensors|bin)")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".gguf", ".onnx", ".msgpack")


def _recognises(folder: Folder) -> bool:
    if any(SHARD.fullmatch(name) or (name in ENTRY_FILES and name.endswith(".json")) for name in folder.files):
        return True
    if any(name in folder.files for name in ENTRY_FILES):
        return CONFIG in folder.files or "generation_config.json" in folder.files
    # A model's config with no weights anywhere near is a folder that has lost them.
    config = folder.files.get(CONFIG)
    bare = not folder.folders and not any(name.endswith(WEIGHT_SUFFIXES) for name in folder.files)
    return bool(bare and config and b'"model_type"' in read_bytes(config, 0, min(config.size, 1 << 20)))


ADAPTER = Adapter("hf", "Hugging Face", _recognises, is_export=True, needs_family=("hf",))

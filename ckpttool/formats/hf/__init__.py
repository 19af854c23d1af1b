"""Hugging Face model folders, as `save_pretrained` writes them."""

from __future__ import annotations

import re

from ckpttool.core.arrays.records import read_bytes
from ckpttool.formats.base import Adapter
from ckpttool.storage.files import Folder

CONFIG = "config.json"
# In the order in which transformers looks for them, and then diffusers.
ENTRY_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    *(f"diffusion_pytorch_model.{suffix}{index}" for suffix in ("safetensors", "bin") for index in ("", ".index.json")),
)
SHARD = re.compile(r"(model|pytorch_model|diffusion_pytorch_model)-\d+-of-(\d+)\.(safetensors|bin)")
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".gguf", ".onnx", ".msgpack")
_DOCUMENT = re.compile(r"(?!train\w*_(state|info)\.json|.*ckpttool-seal).*\.(json|txt|md|py|jinja|model|tiktoken)")


def is_document(file_name: str) -> bool:
    """A config, a tokenizer's file, code or a note that belongs to the model, and not to the run that trained it."""
    return bool(_DOCUMENT.fullmatch(file_name))


def _recognises(folder: Folder) -> bool:
    if any(SHARD.fullmatch(name) or (name in ENTRY_FILES and name.endswith(".json")) for name in folder.files):
        return True
    if any(name in folder.files for name in ENTRY_FILES):
        return CONFIG in folder.files or "generation_config.json" in folder.files
    # A model's config with no weights anywhere near is a folder that has lost them.
    config = folder.files.get(CONFIG)
    bare = not folder.folders and not any(name.endswith(WEIGHT_SUFFIXES) for name in folder.files)
    return bool(bare and config and b'"model_type"' in read_bytes(config, 0, min(config.size, 1 << 20)))


_OWN_FILES = re.compile("|".join([SHARD.pattern, *map(re.escape, ENTRY_FILES)]))
ADAPTER = Adapter("hf", "Hugging Face", _recognises, is_export=True, needs_family=("hf",), own_files=_OWN_FILES)

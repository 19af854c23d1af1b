"""Reads and writes Hugging Face model folders, as `save_pretrained` writes them."""

from __future__ import annotations

import re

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
OWN_FILES = re.compile("|".join([SHARD.pattern, *map(re.escape, ENTRY_FILES)]))
WEIGHT_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".h5", ".gguf", ".onnx", ".msgpack")
_DOCUMENT = re.compile(r"(?!train\w*_(state|info)\.json|.*ckpttool-seal).*\.(json|txt|md|py|jinja|model|tiktoken)")


def is_document(file_name: str) -> bool:
    """Says whether a config, tokenizer file, script or note belongs to the model, and not to its training run."""
    return bool(_DOCUMENT.fullmatch(file_name))

"""Reads and writes PyTorch Distributed Checkpoint, as FSDP jobs, torchtitan, accelerate and Lightning use it."""

from __future__ import annotations

import re

from ckpttool.storage.files import Folder

TORCHTITAN = "torchtitan"
ACCELERATE_STORE = re.compile(r"(pytorch_model_fsdp|optimizer)_0")
HF_SHARD = re.compile(r"shard-(\d+)-model-(\d+)-of-(\d+)\.safetensors")
STORE_FILE = re.compile(rf".*\.distcp|(__\d+)?\.metadata|{HF_SHARD.pattern}")


def accelerate_stores(folder: Folder) -> dict[str, Folder]:
    """accelerate saves a model and its optimizer as two stores. Further ones are components of their own."""
    return {name: inner for name, inner in folder.folders.items() if ACCELERATE_STORE.fullmatch(name)}

"""PEFT adapters: their folders, and the LoRA factors inside a checkpoint of any format."""

from __future__ import annotations

import re

from ckpttool.formats.base import Adapter
from ckpttool.formats.hf import WEIGHT_SUFFIXES
from ckpttool.storage.files import Folder

CONFIG = "adapter_config.json"
# In the order in which peft looks for them.
ENTRY_FILES = ("adapter_model.safetensors", "adapter_model.bin")


def _recognises(folder: Folder) -> bool:
    if any(name in folder.files for name in ENTRY_FILES):
        return True
    # An adapter's config with no weights anywhere near is a folder that has lost them.
    others = folder.files.keys() - {"training_args.bin"}
    return CONFIG in others and not folder.folders and not any(name.endswith(WEIGHT_SUFFIXES) for name in others)


_OWN_FILES = re.compile("|".join(map(re.escape, ENTRY_FILES)))
ADAPTER = Adapter("peft", "PEFT", _recognises, is_export=True, is_lora=True, own_files=_OWN_FILES)

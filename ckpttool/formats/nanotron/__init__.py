"""nanotron: a safetensors file for each weight shard, and torch files for each rank's optimizer and scheduler."""

from __future__ import annotations

import re

from ckpttool.formats.base import Adapter, Pointer
from ckpttool.storage.files import Folder

POINTER = "latest.txt"
METADATA = "checkpoint_metadata.json"
MODEL_CONFIG = "model_config.json"
RUN_CONFIG = "config.yaml"
OPTIMIZER_CONFIG = "optimizer/optimizer_config.json"


def _recognises(folder: Folder) -> bool:
    model = folder.folders.get("model")
    return bool(
        (model and "model" in model.folders)  # every parameter's name begins with "model."
        or (METADATA in folder.files and (model or MODEL_CONFIG in folder.files))
        or folder.find(OPTIMIZER_CONFIG)
        # A save that crashed after its first file.
        or (folder.name.isdecimal() and list(folder.files) == [RUN_CONFIG] and not folder.folders)
    )


ADAPTER = Adapter(
    "nanotron",
    "nanotron",
    _recognises,
    (Pointer(POINTER, lambda text: str(int(text))),),
    writes_weights_only=True,
    needs_family=("nanotron",),
    has_own_settings=True,
    own_files=re.compile(r".*-\d+-of-\d+.*\.(pt|safetensors)"),
)

"""DeepSpeed: ZeRO stages 0 to 3, AutoTP, pipelines, MoE, the universal layout, and a Trainer's folder around them."""

from __future__ import annotations

import re

from ckpttool.formats.base import Adapter, Pointer
from ckpttool.formats.deepspeed import names
from ckpttool.storage.files import Folder

_TRAINER_FILES = ("trainer_state.json", "training_args.bin", "rng_state.pth", "rng_state_0.pth", "random_states_0.pkl")


def _recognises(folder: Folder) -> bool:
    if any(pattern.fullmatch(name) for name in folder.files for pattern in names.ALL):
        return True
    if folder.find(f"{names.UNIVERSAL_FOLDER}/{names.UNIVERSAL_INDEX}"):
        return True
    # A save that crashed before its first file.
    only_universal = folder.folders.keys() <= {names.UNIVERSAL_FOLDER}
    return bool(names.DEFAULT_TAG.fullmatch(folder.name)) and not folder.files and only_universal


def _wraps(folder: Folder) -> bool:
    """transformers' Trainer and accelerate give each save a folder of its own, with DeepSpeed's inside."""
    return any(map(folder.has, _TRAINER_FILES)) and any(map(_recognises, folder.folders.values()))


ADAPTER = Adapter(
    "deepspeed",
    "DeepSpeed",
    _recognises,
    (Pointer(names.POINTER), Pointer(names.UNIVERSAL_POINTER)),
    _wraps,
    writes_weights_only=True,
    own_files=re.compile("|".join(pattern.pattern for pattern in names.ALL)),
)

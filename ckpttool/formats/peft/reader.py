"""Reads an adapter folder. Tensors keep the names that they have in the file."""

from __future__ import annotations

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.lora import CONFIG, ENTRY_FILES
from ckpttool.formats.common.lora.config import unhandled_kind
from ckpttool.formats.common.lora.faults import empty_file, factor_faults, is_empty
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.hf.reader import entry_file, read_config, read_shard


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder, reading = place.folder, Reading(place.folder, options)
    entry = entry_file(folder, ENTRY_FILES, missing=ENTRY_FILES[0])
    arrays = read_shard(reading, entry) if entry.size else {}
    if is_empty(arrays):
        sharded = folder.folders.get("pytorch_model_fsdp_0")
        raise DamagedError(empty_file(entry, sharded.path if sharded else None))
    config = read_config(reading, CONFIG, entry) or {}
    if not unhandled_kind(config):
        reading.findings += factor_faults(arrays, config, entry.path)
    if CONFIG in folder.files and not config.get("peft_type"):
        reading.report(Code.FILE_CORRUPT, "has no peft_type", folder.path_of(CONFIG))
    tensors = (Tensor(Role.MODEL, name, array) for name, array in arrays.items())
    dialect, version = str(config.get("peft_type") or "").lower() or None, config.get("peft_version")
    return reading.checkpoint("peft", tensors, TrainingState(), Topology(), dialect=dialect, version=version)

"""Reads an adapter folder. Tensors keep the names that they have in the file."""

from __future__ import annotations

from ckpttool.containers.text import read_json
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.lora import CONFIG, ENTRY_FILES
from ckpttool.formats.common.lora.config import unhandled_kind
from ckpttool.formats.common.lora.faults import empty_file, factor_faults, is_empty
from ckpttool.formats.hf import is_document
from ckpttool.formats.hf.reader import read_shard


def read(place: Place, options: ReadOptions) -> Checkpoint:
    folder = place.folder
    entry = next((folder.files[name] for name in ENTRY_FILES if name in folder.files), None)
    if entry is None:
        raise damaged(Code.FILE_MISSING, "is missing", folder.path_of(ENTRY_FILES[0]))
    shard = read_shard(entry) if entry.size else None
    if shard is None or is_empty(shard.arrays):
        sharded = folder.folders.get("pytorch_model_fsdp_0")
        raise DamagedError(empty_file(entry, sharded.path if sharded else None))
    config = read_json(folder.files[CONFIG]) if CONFIG in folder.files else None
    findings = [] if config and unhandled_kind(config) else list(factor_faults(shard.arrays, config or {}, entry.path))
    if config is None:
        findings.append(Finding(Code.FILE_MISSING, "is missing", folder.path_of(CONFIG)))
    elif not config.get("peft_type"):
        findings.append(Finding(Code.FILE_CORRUPT, "has no peft_type", folder.path_of(CONFIG)))
    return Checkpoint(
        "peft",
        by_key(Tensor(Role.MODEL, name, array) for name, array in shard.arrays.items()),
        TrainingState(),
        Topology(),
        [entry, *(file for name, file in folder.files.items() if is_document(name))],
        [shard.container] if shard.container else [],
        dialect=str(config.get("peft_type") or "").lower() or None if config else None,
        version=config.get("peft_version") if config else None,
        findings=tuple(findings),
    )

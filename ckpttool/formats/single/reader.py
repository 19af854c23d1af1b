"""Reads a one-file checkpoint: one of our exports, or any file of these formats."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.containers.safetensors import Safetensors, read_safetensors
from ckpttool.containers.torch.read import TorchFile, checked_bytes, read_torch
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint, Container, by_key
from ckpttool.core.errors import NotACheckpointError
from ckpttool.core.state import Topology, TrainingState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.single import HDF5, NOTES, SAFETENSORS, TORCH
from ckpttool.formats.single.notes import with_notes
from ckpttool.formats.state_dict.flatten import flattened
from ckpttool.formats.state_dict.interpret import interpret
from ckpttool.formats.state_dict.optimizer import find_optimizers
from ckpttool.storage.files import File
from ckpttool.training.optimizers.builtin import ADAM

_KEY = re.compile(r"\w+/.+", re.DOTALL)


def read(format: str, place: Place, options: ReadOptions) -> Checkpoint:
    file = place.file
    assert file is not None
    if format == SAFETENSORS:
        return from_safetensors(file, read_safetensors(file))
    if format == HDF5:
        from ckpttool.formats.single.hdf5_read import read_hdf5

        arrays, notes = read_hdf5(file)
        return _from_keys(format, file, arrays, notes, [lambda: [array.record for array in arrays.values()]])
    return from_torch(file, read_torch(file), options)


def from_safetensors(file: File, image: Safetensors) -> Checkpoint:
    return _from_keys(SAFETENSORS, file, image.arrays, image.metadata.get(NOTES), ())


def from_torch(file: File, saved: TorchFile, options: ReadOptions) -> Checkpoint:
    """Gives roles to the tensors of a file that is already unpickled."""
    if NOTES in saved.named_records or _has_role_keys(saved.value):
        notes = checked_bytes(saved.named_records[NOTES]) if NOTES in saved.named_records else None
        return _from_keys(TORCH, file, saved.value, notes, [saved.records])
    leaves = flattened(saved.value)
    if not options.optimizer:  # its step counters are tensors, and may lie beyond a cut
        lost = {path for optimizer in find_optimizers(leaves) for path in optimizer.paths}
        leaves = {path: leaf for path, leaf in leaves.items() if path not in lost}
    found = interpret(leaves, options, in_module_order=True).checkpoint
    if not found.tensors:
        raise NotACheckpointError(f"{file.path} is a torch file, but holds no tensor that ckpttool can find")
    return replace(found, format=TORCH, files=[file], containers=[saved.records])


def _has_role_keys(value: Any) -> bool:
    if not isinstance(value, Mapping) or not all(isinstance(k, str) and isinstance(v, Array) for k, v in value.items()):
        return False
    roles = {key.partition("/")[0] for key in value}
    return all(map(_KEY.fullmatch, value)) and bool(roles & {Role.MODEL, Role.MASTER, *ADAM.roles, Role.EXTRA})


def _from_keys(
    format: str, file: File, arrays: Mapping[str, Array], notes: str | bytes | None, containers: Sequence[Container]
) -> Checkpoint:
    bare = Checkpoint(format, {}, TrainingState(), Topology(), [file], containers)
    if notes is not None:
        return with_notes(bare, arrays, notes)
    keyed = _has_role_keys(arrays)
    names = (key.partition("/") if keyed else (Role.MODEL, "", key) for key in arrays)
    return replace(bare, tensors=by_key(Tensor(r, n, a) for (r, _, n), a in zip(names, arrays.values(), strict=True)))

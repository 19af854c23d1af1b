"""Writes and reads the versioned JSON that an export has beside its tensors. See `docs/formats/exports.md`."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.containers.nesting import parse_json
from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.dtypes import DTYPES
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.checkpoint import Checkpoint, Opaque, by_key
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.state import ParameterState, Part, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats.common.json_state import from_json
from ckpttool.training.optimizers.state import keeps_nothing

VERSION = 1


def notes_of(checkpoint: Checkpoint, carried: Mapping[str, Any]) -> str:
    """Returns the notes. `carried` has the scheduler's and the generators' state as JSON, if they go along."""
    state = checkpoint.state
    groups: dict[str, dict[str, Any]] = {}
    for name, parameter in state.parameters.items():
        group = {"step": parameter.step, "settings": plain(parameter.settings)}
        group |= {"optimizer": parameter.optimizer} if parameter.optimizer else {}
        group |= {"scalars": dict(parameter.scalars)} if parameter.scalars else {}
        group |= {"further": dict(parameter.further)} if parameter.further else {}
        group |= {"as_tensors": dict(parameter.as_tensors)} if parameter.as_tensors else {}
        group |= {"unset": parameter.unset} if parameter.unset else {}
        groups.setdefault(repr(group), group | {"names": []})["names"].append(name)
    notes = {
        "version": VERSION,
        "names_from": checkpoint.names_from or checkpoint.format,
        "step": state.step,
        "model_config": plain(state.model_config),
        "groups": list(groups.values()),
        "tensors": {key: _marks(tensor) for key, tensor in checkpoint.tensors.items()},
        **carried,
    }
    if opaque := [state for state in checkpoint.opaque if not state.is_decoded]:
        notes["opaque"] = [{"keys": own.keys, "reason": own.reason, "part": own.part} for own in opaque]
    return json.dumps(notes, separators=(",", ":"), default=repr)


def _marks(tensor: Tensor) -> dict[str, Any]:
    marks = {
        "kind": tensor.kind.value if tensor.role == Role.MODEL and tensor.kind is not Kind.UNKNOWN else None,
        "alias_of": tensor.alias_of,
        "true_rows": tensor.true_rows,
        "recast": tensor.recast or None,
        "complex": tensor.dtype.name == "complex128" or None,
    }
    return {name: mark for name, mark in marks.items() if mark is not None}


def with_notes(bare: Checkpoint, arrays: Mapping[str, Array], text: str | bytes) -> Checkpoint:
    """Fills a checkpoint that has only its file."""
    path = bare.files[0].path
    try:
        notes = parse_json(text, path)
        if notes["version"] > VERSION:
            raise UnsupportedError(f"{path} was written by a newer ckpttool (version {notes['version']}); upgrade")
        marks = notes["tensors"]
        # A user may have dropped or added tensors with another tool; a renamed one is damage.
        if (lost := marks.keys() - arrays.keys()) and arrays.keys() - marks.keys():
            raise damaged(
                Code.TENSOR_MISSING, "its tensors are not those that it was written with", path, *sorted(lost)
            )
        keys = [key for key in marks | dict(arrays) if key in arrays]
        tensors = by_key(_tensor(key, arrays[key], marks.get(key, {})) for key in keys)
        parameters = {name: _state(group) for group in notes["groups"] for name in group["names"]}
        scheduler, rng = (from_json(notes.get(name)) for name in ("scheduler", "rng"))
        state = TrainingState(notes["step"], parameters, scheduler, rng=rng, model_config=notes["model_config"])
        opaque = tuple(
            Opaque(kept, str(own["reason"]), own["part"] and Part(own["part"]))
            for own in notes.get("opaque", ())
            if (kept := tuple(key for key in own["keys"] if key in tensors))
        )
        return replace(
            bare, tensors=_with_tied_replicas(tensors), state=state, names_from=notes["names_from"], opaque=opaque
        )
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise damaged(Code.FILE_CORRUPT, f"its ckpttool notes are damaged: {error}", path) from error


def _state(group: Mapping[str, Any]) -> ParameterState:
    settings, further = _with_tuples(group["settings"]), _with_tuples(group.get("further", {}))
    optimizer = str(group.get("optimizer", "")) or None
    scalars = {key: float(value) for key, value in group.get("scalars", {}).items()}
    # Each holds one number, whatever a damaged shape says.
    forms = {key: (DTYPES[name].name, (1,) * len(shape)) for key, (name, shape) in group.get("as_tensors", {}).items()}
    state = ParameterState(group["step"], settings, optimizer, keeps_nothing(optimizer, settings), scalars)
    return replace(state, further=further, as_tensors=forms, unset=tuple(map(str, group.get("unset", ()))))


def _with_tuples(entries: Mapping[str, Any]) -> dict[str, Any]:
    return {key: tuple(value) if isinstance(value, list) else value for key, value in entries.items()}


def _tensor(key: str, array: Array, marks: Mapping[str, Any]) -> Tensor:
    role, slash, name = key.partition("/")
    if marks.get("complex") and isinstance(array, Stored) and array.dtype.name == "float64":
        array = Stored(DTYPES["complex128"], array.shape[:-1], array.record)
    if not slash:
        role, name = Role.EXTRA, key
    kind = Kind(marks.get("kind", Kind.UNKNOWN))
    alias_of, recast, true_rows = marks.get("alias_of"), bool(marks.get("recast")), marks.get("true_rows")
    return Tensor(role, name, array, kind, alias_of=alias_of, recast=recast, true_rows=true_rows)


def _with_tied_replicas(tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A tied tensor that was written a second time is a replica of its owner."""
    for key, tensor in list(tensors.items()):
        owner = tensors.get(tensor_key(tensor.role, tensor.alias_of)) if tensor.alias_of else None
        if owner is None or (owner.dtype, owner.shape) != (tensor.dtype, tensor.shape):
            tensors[key] = replace(tensors[key], alias_of=None)
        elif owner.array is not tensor.array:
            tensors[owner.key] = replace(owner, replicas=(*owner.replicas, Tile(owner.array.box.start, tensor.array)))
            tensors[key] = replace(tensor, array=owner.array)
    return tensors

"""Declares what is stored and no part of the reader took. It is checked and compared, and never called kept."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Mapping
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.grouping import grouped
from ckpttool.core.state import Part
from ckpttool.formats.common.opaque import Unknown
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.state_dict.flatten import flattened, joined

UNKNOWN_OPTIMIZER_STATE = "the optimizer holds state of a kind that is not known"
OPTIMIZER_ENTRIES = ("optimizer", "optimizer_states")
# The job's settings, the generators, which are read whole, and diagnostics.
_READ_WHOLE = ("args", "rng_state", "rerun_state_machine")
_OPTIMIZER_NUMBERS = frozenset(["step", "common_step", "param_groups", "param_to_group_meta", "grad_scaler"])
_MODEL_ENTRY = re.compile(r"model\d*")
_WEIGHT = re.compile(r"weight|bias")


def leave_over(
    reading: Reading, reason: str, tensors: Mapping[str, Array], part: Part | None = None, portable: bool = False
) -> None:
    """Their names must be unique in the checkpoint. A `portable` one belongs to no rank, and the writer copies it."""
    reading.unknown += (Unknown(name, array, reason, part, portable) for name, array in tensors.items())


def leave_optimizer_state(reading: Reading, tensors: Mapping[str, Array], reason: str | None = None) -> None:
    leave_over(reading, reason or UNKNOWN_OPTIMIZER_STATE, tensors, Part.OPTIMIZER)


def tensors_in(value: Any, name: str, taken: Container[Array] = ()) -> dict[str, Array]:
    """Every tensor with elements in an unpickled value, at any depth, by its path from `name`."""
    leaves = flattened({name: plain(value, lambda array: array)})
    arrays = {joined(path): leaf for path, leaf in leaves.items() if isinstance(leaf, Array)}
    return {path: array for path, array in arrays.items() if array.size and array not in taken}


def optimizer_tensors(state: Any, name: str, taken: Container[Array] = ()) -> dict[str, Array]:
    """Returns those of an optimizer's state dict, but for its steps, group settings and loss scale."""
    found = tensors_in(state, name, taken).items()
    return {path: a for path, a in found if a.size > 1 or _OPTIMIZER_NUMBERS.isdisjoint(path.split("."))}


def further_entries(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a common dict or a rank's file that are carried over as they are: counters, and a job's own state."""
    placed = (*OPTIMIZER_ENTRIES, *_READ_WHOLE)
    return {key: value for key, value in saved.items() if key not in placed and not _MODEL_ENTRY.fullmatch(str(key))}


def larger_tensors(value: Any, name: str) -> dict[str, Array]:
    """A tensor of one element is a number, which is compared with the rest of the state and may well be infinite."""
    return {path: array for path, array in tensors_in(value, name).items() if array.size > 1}


def outside_the_model(parameters: Mapping[str, Parameter], trained: Collection[str]) -> list[Parameter]:
    """A store does not mark its model's keys, so go by their first word.

    Nothing under such a word is trained, and either nothing is named as a weight or all of it repeats the model.
    """
    by_root = grouped(parameters.values(), lambda p: p.name.removeprefix("module.").partition(".")[0])

    def is_copy(parameter: Parameter) -> bool:
        tails = (parameter.name[dot.end() :] for dot in re.finditer(r"\.", parameter.name))
        return any(tail in parameters and parameters[tail].shape == parameter.shape for tail in tails)

    untrained = (own for own in by_root.values() if not any(p.name in trained for p in own))
    apart = (own for own in untrained if all(map(is_copy, own)) or not any(_WEIGHT.search(p.name) for p in own))
    return [parameter for own in apart for parameter in own]

"""Whatever is stored and that no part of the reader took. It is checked and compared, and never called kept."""

from __future__ import annotations

import re
from collections.abc import Collection, Container, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Opaque
from ckpttool.core.grouping import grouped
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.state_dict.flatten import flattened, joined

UNKNOWN_OPTIMIZER_STATE = "the optimizer holds state of a kind that is not known"
OPTIMIZER_ENTRIES = ("optimizer", "optimizer_states")
# The job's settings, the generators, which are read whole, and diagnostics.
_READ_WHOLE = ("args", "rng_state", "rerun_state_machine")
_OPTIMIZER_NUMBERS = frozenset(["step", "common_step", "param_groups", "param_to_group_meta", "grad_scaler"])
_MODEL_ENTRY = re.compile(r"model\d*")
_WEIGHT = re.compile(r"weight|bias")


@dataclass(frozen=True)
class Leftover:
    reason: str
    tensors: dict[str, Array]
    """By a name that is unique in the checkpoint."""
    part: Part | None = None
    portable: bool = False
    """It belongs to no rank, and the writer copies it."""
    values: dict[str, Any] = field(default_factory=dict)
    """What is no tensor."""

    def __bool__(self) -> bool:
        return bool(self.tensors or self.values)

    @property
    def extras(self) -> list[Tensor]:
        return [Tensor(Role.EXTRA, name, array) for name, array in self.tensors.items()]

    @property
    def opaque(self) -> Opaque:
        return Opaque(tuple(tensor.key for tensor in self.extras), self.reason, self.part, self.portable)


def tensors_in(value: Any, name: str, taken: Container[Array] = ()) -> dict[str, Array]:
    """Every tensor with elements in an unpickled value, at any depth, by its path from `name`."""
    leaves = flattened({name: plain(value, lambda array: array)})
    arrays = {joined(path): leaf for path, leaf in leaves.items() if isinstance(leaf, Array)}
    return {path: array for path, array in arrays.items() if array.size and array not in taken}


def gathered(leftovers: Iterable[Leftover]) -> list[Leftover]:
    """One for each reason, and none that is empty."""
    found: dict[str, Leftover] = {}
    for one in filter(None, leftovers):
        first = found.setdefault(one.reason, replace(one, tensors={}, values={}))
        first.tensors.update(one.tensors)
        first.values.update(one.values)
    return list(found.values())


def optimizer_leftover(state: Any, name: str, taken: Container[Array] = ()) -> Leftover:
    """Of an optimizer's state dict, whose steps, group settings and loss scale are read as numbers."""
    found = tensors_in(state, name, taken).items()
    tensors = {path: a for path, a in found if a.size > 1 or _OPTIMIZER_NUMBERS.isdisjoint(path.split("."))}
    return Leftover(UNKNOWN_OPTIMIZER_STATE, tensors, Part.OPTIMIZER)


def further_entries(saved: Mapping[str, Any]) -> dict[str, Any]:
    """Those of a common dict or a rank's file that are carried over as they are: counters, and a job's own state."""
    placed = (*OPTIMIZER_ENTRIES, *_READ_WHOLE)
    return {key: value for key, value in saved.items() if key not in placed and not _MODEL_ENTRY.fullmatch(str(key))}


def larger_tensors(value: Any, name: str) -> dict[str, Array]:
    """A tensor of one element is a number, which is compared with the rest of the state and may well be infinite."""
    return {path: array for path, array in tensors_in(value, name).items() if array.size > 1}


def shared_leftover(entries: Mapping[str, Any], name: str) -> Leftover:
    """Of a dict that all ranks share, and that the writer saves again whole."""
    return Leftover(f"the {name} state holds tensors of the job's own", larger_tensors(entries, name), portable=True)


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

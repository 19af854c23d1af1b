"""An optimizer that is not sharded. It is saved whole and without names, in the model file or, with MoE, by EP rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import flatten, reshape
from ckpttool.core.arrays.views import split
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.tensors import Role
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT
from ckpttool.formats.common.shards import with_copies
from ckpttool.formats.deepspeed.layout.job import Group, Wrapper
from ckpttool.formats.deepspeed.layout.optimizer_state import (
    OptimizerState,
    is_by_element,
    of_file,
    sort_state,
    split_state,
    torch_groups,
    unread_entries,
)
from ckpttool.formats.deepspeed.read.context import entry, mismatch
from ckpttool.formats.deepspeed.read.unnamed_state import Nameless, Slot
from ckpttool.storage.files import File


@dataclass(frozen=True)
class WholeOptimizer:
    file: File
    saved: Mapping[str, Any]
    wrapper: Wrapper
    groups: Sequence[tuple[Mapping[str, Any], Sequence[Mapping[str, Any]]]]
    """Each group's settings, and the state of each of its tensors, with the master in it."""

    @property
    def nameless(self) -> Nameless:
        if self.wrapper is Wrapper.FUSED:
            return Nameless([states[0][Role.MASTER] for _, states in self.groups])
        return Nameless([[Slot(_shape(s), s.get(Role.MASTER)) for s in states] for _, states in self.groups])


def _shape(state: Mapping[str, Any]) -> Shape | None:
    shapes = [value.shape for key, value in state.items() if isinstance(value, Array) and key != "step"]
    return max(shapes, key=len, default=None)


def read_whole(saved: Mapping[str, Any], file: File) -> WholeOptimizer:
    if "param_groups" in saved:
        return WholeOptimizer(file, saved, Wrapper.PLAIN, torch_groups(saved, file))
    if "fp32_groups_flat" in saved:
        wrapper, masters = Wrapper.FUSED, [[flat] for flat in entry(saved, "fp32_groups_flat", list, file)]
    elif "fp32_groups" in saved:
        wrapper, masters = Wrapper.UNFUSED, entry(saved, "fp32_groups", list, file)
    else:
        raise UnsupportedError(f"{file.path} holds the state of an optimizer that is not known: {sorted(saved)}")
    groups = torch_groups(saved.get("optimizer_state_dict"), file)
    if [len(states) for _, states in groups] != [len(group) for group in masters]:
        raise mismatch("its masters and its optimizer states differ in number", file)
    joined = [
        (settings, [{Role.MASTER: master, **state} for master, state in zip(group, states, strict=True)])
        for (settings, states), group in zip(groups, masters, strict=True)
    ]
    return WholeOptimizer(file, saved, wrapper, joined)


def name_whole(whole: WholeOptimizer, shapes: Sequence[Mapping[str, Shape]], ep: int = 1) -> OptimizerState:
    optimizer = OptimizerState.around(whole.saved, whole.wrapper, whole.file)
    optimizer.unknown += unread_entries(whole.saved, whole.file)
    for number, ((settings, states), table) in enumerate(zip(whole.groups, shapes, strict=True)):
        sizes = [prod(shape) for shape in table.values()]
        if whole.wrapper is Wrapper.FUSED:
            known = _understood(optimizer, number, states[0], settings, sum(sizes))
            flats, scalars = sort_state(known, [sum(sizes)], whole.file)
            parts = {role: split(flatten(flat), sizes) for role, flat in flats.items()}
            for index, (name, shape) in enumerate(table.items()):
                optimizer.add(name, {role: reshape(cut[index], shape) for role, cut in parts.items()}, scalars)
        else:
            for (name, shape), size, state in zip(table.items(), sizes, states, strict=True):
                known = _understood(optimizer, name, state, settings, size)
                arrays, scalars = sort_state(known, [size], whole.file, scalar_parameter=not shape)
                optimizer.add(name, {role: reshape(array, shape) for role, array in arrays.items()}, scalars)
        is_expert = settings.get("moe") or any("deepspeed_experts." in name for name in table)
        optimizer.groups.append(Group(settings, tuple(table), ep if is_expert else None))
    return optimizer


def _understood(
    optimizer: OptimizerState, owner: object, state: Mapping[str, Any], settings: Mapping[str, Any], size: int
) -> Mapping[str, Any]:
    """Sets the rest of the state aside."""
    known, rest = (state, {}) if is_by_element(state, settings, [size]) else split_state(state)
    optimizer.unknown += [of_file(optimizer.file, f"{owner}.{key}", rest[key], NOT_BY_ELEMENT) for key in rest]
    return known


def join_expert_ranks(ranks: Sequence[OptimizerState]) -> OptimizerState:
    """Each EP rank saves its own experts' state, and one more copy of all the rest."""
    first, tensors = ranks[0], {tensor.key: tensor for tensor in ranks[0].tensors}
    groups, scalars = first.groups, dict(first.scalars)
    for rank in ranks[1:]:
        pairs = zip(groups, rank.groups, strict=True)
        groups = [replace(ours, names=tuple(dict.fromkeys(ours.names + theirs.names))) for ours, theirs in pairs]
        scalars = rank.scalars | scalars
        for tensor in rank.tensors:
            if (held := tensors.setdefault(tensor.key, tensor)) is not tensor:
                tensors[held.key] = with_copies(held, tensor.array)
    unknown = [state for rank in ranks for state in rank.unknown]
    return replace(first, groups=groups, tensors=list(tensors.values()), scalars=scalars, unknown=unknown)

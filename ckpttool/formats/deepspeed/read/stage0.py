"""Reads an optimizer that is not sharded. It is saved without names, in the model file or, with MoE, by EP rank."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from math import prod
from typing import Any

from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import fetch
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.reading import mismatch
from ckpttool.formats.common.shards import with_copies
from ckpttool.formats.deepspeed.layout.job import Group, Wrapper
from ckpttool.formats.deepspeed.layout.optimizer_state import OptimizerState, StoredState, torch_groups, unread_entries
from ckpttool.formats.deepspeed.read.context import entry
from ckpttool.formats.deepspeed.read.unnamed_state import Nameless, Slot
from ckpttool.storage.files import File
from ckpttool.training.optimizers.factors import fits_weight, is_factor
from ckpttool.training.optimizers.registry import weight_shape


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
    shapes = {key: value.shape for key, value in state.items() if isinstance(value, Array) and key != "step"}
    return shapes.get(Role.MASTER) or weight_shape(shapes) or max(shapes.values(), key=len, default=None)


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


def name_whole(
    whole: WholeOptimizer, shapes: Sequence[Mapping[str, Shape]], ep: int = 1, is_alone: bool = False
) -> OptimizerState:
    """`is_alone` says that no other rank holds a part of the model."""
    optimizer = OptimizerState.around(whole.saved, whole.wrapper, whole.file)
    optimizer.unknown += unread_entries(whole.saved, whole.file)
    is_flat = whole.wrapper is Wrapper.FUSED
    for number, ((settings, states), table) in enumerate(zip(whole.groups, shapes, strict=True)):
        tables = [table] if is_flat else [{name: shape} for name, shape in table.items()]
        for members, state in zip(tables, states, strict=True):
            *starts, size = accumulate(map(prod, members.values()), initial=0)
            stored = StoredState(whole.file, number if is_flat else next(iter(members)), settings, state)
            if is_alone and not is_flat and (any(map(is_factor, state)) or not stored.is_by_element([size])):
                _add_as_it_is(optimizer, *next(iter(members.items())), state)
                continue
            is_scalar = not is_flat and not any(members.values())
            flats, scalars = optimizer.understood(stored, [size], stored.is_by_element([size]), is_scalar)
            optimizer.add_flat(members, starts, flats, scalars)
        is_expert = settings.get("moe") or any("deepspeed_experts." in name for name in table)
        optimizer.groups.append(Group(settings, tuple(table), ep if is_expert else None))
    return optimizer


def _add_as_it_is(optimizer: OptimizerState, name: str, shape: Shape, state: Mapping[str, Any]) -> None:
    """State by row or column keeps its shape. State that is not known goes with its parameter, as its step does."""
    held = {key: value for key, value in state.items() if key != "step" and holds_tensors(value)}
    is_known = all(isinstance(value, Array) and fits_weight(key, value.shape, shape) for key, value in held.items())
    arrays = {key: value for key, value in held.items() if is_known or key == Role.MASTER}
    rest = other_entries(state, arrays)
    optimizer.add(name, arrays, rest | {"step": fetch(step)} if isinstance(step := rest.get("step"), Array) else rest)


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

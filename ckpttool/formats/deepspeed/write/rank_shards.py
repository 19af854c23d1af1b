"""What one model-parallel rank of a job holds, cut from the whole model's tensors."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.grouping import nested
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.deepspeed.layout.job import Group, Job, Wrapper, owner_of
from ckpttool.formats.deepspeed.layout.splits import cut, shard_name
from ckpttool.formats.deepspeed.read.merge import stage_copy
from ckpttool.training.optimizers.low_bit import Coder

ByName = Mapping[str, Mapping[str, Tensor]]
"""A checkpoint's tensors by name, then by role."""


def by_name(tensors: Mapping[str, Tensor]) -> ByName:
    return nested((tensor.name, tensor.role, tensor) for tensor in tensors.values() if tensor.role != Role.EXTRA)


@dataclass(frozen=True)
class Holding:
    job: Job
    mp: int
    weights: Mapping[str, Tensor]
    """In module order. Tied names have the same array."""
    states: Mapping[str, Mapping[str, Array]]
    """For each trained parameter, by role. There is always a master."""
    groups: Sequence[Group]
    coder: Coder = field(default_factory=Coder)

    @property
    def is_bf16(self) -> bool:
        return any(self.weights[name].dtype is BFLOAT16 for name in self.states)

    def roles(self, names: Sequence[str]) -> list[str]:
        """The roles of parameters that are to share one flat tensor."""
        first = {role: array.dtype for role, array in self.states[names[0]].items()}
        for name in names:
            if {role: array.dtype for role, array in self.states[name].items()} != first:
                raise _cannot_share(name, names[0], "different kinds of optimizer state")
        return list(first)

    def scalars(self, names: Sequence[str]) -> dict[str, Any]:
        """The step of parameters that share a state. A tensor is made anew, or it would count for two states."""
        first = self.job.scalars[names[0]]
        for name in names:
            if (own := self.job.scalars[name]) is not first and repr(own) != repr(first):
                raise _cannot_share(name, names[0], "had different numbers of updates")
        return {key: constant(value) if isinstance(value, np.ndarray) else value for key, value in first.items()}


def _cannot_share(name: str, other: str, why: str) -> UnsupportedError:
    return UnsupportedError(f"{name} and {other} have {why}, and cannot share a partition")


def holding(job: Job, tensors: ByName, mp: int) -> Holding:
    stage, tp_rank = divmod(mp, job.layout.tp)
    prefix = shard_name("", tp_rank) if job.splits is None else ""
    splits = job.splits or {}
    owners = {owner: index for index, owner in enumerate(job.pipeline.stages[stage])} if job.pipeline else None
    names = [n.removeprefix(prefix) for n, roles in tensors.items() if n.startswith(prefix) and Role.MODEL in roles]
    if owners is not None:
        names = sorted((name for name in names if owner_of(name) in owners), key=lambda name: owners[owner_of(name)])

    weights: dict[str, Tensor] = {}
    shards: dict[str, Array] = {}
    states: dict[str, dict[str, Array]] = {}
    for name in names:
        tensor = tensors[prefix + name][Role.MODEL]
        alias_of = tensor.alias_of and tensor.alias_of.removeprefix(prefix)
        owner = alias_of or name
        if owner not in shards:
            shards[owner] = cut(tensors[prefix + owner][Role.MODEL].array, splits.get(owner), tp_rank)
        # Every wrapper takes a parameter without elements for frozen. A bare optimizer holds it like any other.
        is_held = bool(shards[owner].size) or (job.layout.wrapper is Wrapper.PLAIN and not tensor.array.size)
        kind = Kind.FROZEN if tensor.kind is Kind.TRAINED and not (is_held or tensor.array.size) else tensor.kind
        weights[name] = Tensor(Role.MODEL, name, shards[owner], kind, alias_of=alias_of)
        if name in job.scalars and is_held:
            use = sum(owner_of(name) in earlier for earlier in job.pipeline.stages[:stage]) if job.pipeline else 0
            roles = tensors.get(stage_copy(prefix + name, use), tensors[prefix + name])
            own = {role: cut(t.array, splits.get(name), tp_rank) for role, t in roles.items() if role != Role.MODEL}
            states[name] = {Role.MASTER: cast(shards[owner], FLOAT32), **own}

    order = {name: index for index, name in enumerate(job.pipeline.orders[stage])} if job.pipeline else {}
    groups = [
        replace(group, names=tuple(sorted((n for n in group.names if n in states), key=lambda n: order.get(n, 0))))
        for group in job.groups
    ]
    # The engine removes the groups in which a rank has no parameter, but not those that have only frozen ones.
    kept = [held for held, group in zip(groups, job.groups, strict=True) if held.names or not group.names]
    return Holding(job, mp, weights, states, kept)

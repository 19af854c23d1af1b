"""Samples masters and their weights. A stale or misplaced part has valid CRCs, and differs nearly everywhere."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress

from ckpttool.checks.tensors.masters import masters_and_weights
from ckpttool.containers.compressed import in_one_pass
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import crop
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.tensors import Role
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.fetch import sample
from ckpttool.engine.kernels import NUMPY

_VALUES, _BY_SHARD = 48, 8


def doubts_masters(source: Checkpoint, team: Team) -> bool:
    pairs = [*((master.array, weight.array) for master, weight in masters_and_weights(source)), *_with_copies(source)]
    return any(team.exchange("masters", any(_differ(*pair) for pair in pairs[team.rank :: team.size])))


def _with_copies(source: Checkpoint) -> Iterator[tuple[Array, Array]]:
    """ZeRO-3 stores no weights, but a Trainer adds a copy. Every rank has a shard of each, so a few show all files."""
    weights = (weight for weight in source.role(Role.MODEL).values() if weight.derived and weight.array.size)
    pairs = [
        (crop(weight.array.inputs[0] if isinstance(weight.array, Cast) else weight.array, copy.box), copy.array)
        for weight in weights
        for copy in weight.replicas
    ]
    yield from pairs
    matrices = [pair for pair in pairs if len(pair[0].shape) > 1] or pairs
    for master, copy in matrices[:: len(matrices) // _BY_SHARD + 1]:
        yield from ((crop(master, piece.box), crop(copy, piece.box)) for piece in master.pieces(master.box))


def _differ(master: Array, weight: Array) -> bool:
    with suppress(DamagedError), in_one_pass():  # damage is for the load to report, if that reads it
        values = sample(master, _VALUES)
        return bool(len(NUMPY.not_rounding_to(values, sample(weight, _VALUES), values.copy())))
    return False

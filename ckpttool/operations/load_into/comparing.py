"""Shares the comparisons that planning needs among the ranks, so that more ranks do not read more."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpttool.checks.tensors.masters import masters_and_weights
from ckpttool.core.arrays.boxes import bands, even_split
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import CkpttoolError, DamagedError, UsageError
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.fetch import COMPARER, same_checksums, same_in, sample
from ckpttool.engine.gather import WINDOW
from ckpttool.engine.kernels import NUMPY

SMALL = 16 << 10
"""Bytes that each rank compares for itself, sooner than wait for the others."""


class _Comparer:
    def __init__(self, team: Team) -> None:
        self._team = team
        self.error: Exception | None = None
        """It ends all exchanges, even if planning catches it and tries another way."""

    def __call__(self, first: Array, second: Array) -> bool:
        if first.nbytes <= SMALL:
            return same_in(first, second, [first.box])
        if (mark := sample(first).tobytes()) != sample(second).tobytes():
            return False
        boxes, team = list(bands(first.box, WINDOW // first.dtype.itemsize)), self._team
        mine = boxes[slice(*even_split(len(boxes), team.size, team.rank))]
        doubtful = (box for box in mine if not same_checksums(first.pieces(box), second.pieces(box)))
        try:
            own: bool | CkpttoolError = same_in(first, second, doubtful)
        except CkpttoolError as error:
            own = error
        verdicts = self._told((first.shape, mark), own)
        if errors := [verdict for verdict in verdicts if isinstance(verdict, CkpttoolError)]:
            raise errors[0]
        return all(verdicts)

    def _told(self, mark: object, own: bool | CkpttoolError) -> list[bool | CkpttoolError]:
        if self.error:
            raise self.error
        try:
            told = self._team.exchange("compared", (mark, own))
            if strangers := [rank for rank, theirs in enumerate(told) if theirs[0] != mark]:
                raise UsageError(f"ranks {self._team.rank} and {strangers[0]} disagree on the checkpoint's tensors")
        except Exception as error:
            self.error = error
            raise
        return [verdict for _, verdict in told]


@contextmanager
def comparing_together(team: Team) -> Iterator[None]:
    """Inside the block all ranks must compare the same arrays in the same order, as they do while they plan."""
    token = COMPARER.set(comparer := _Comparer(team))
    try:
        yield
    finally:
        COMPARER.reset(token)
        if comparer.error:
            raise comparer.error


def doubts_masters(source: Checkpoint, team: Team) -> bool:
    """Samples each master and its weight. A stale or misplaced part has valid CRCs, and differs nearly everywhere."""
    pairs = [(master.array, weight.array) for master, weight in masters_and_weights(source)]
    return any(team.exchange("masters", any(_differ(*pair) for pair in pairs[team.rank :: team.size])))


def _differ(master: Array, weight: Array) -> bool:
    with suppress(DamagedError):  # it is for the load to report, if that reads it
        values = sample(master, 48)
        return bool(len(NUMPY.not_rounding_to(values, sample(weight, 48), values.copy())))
    return False

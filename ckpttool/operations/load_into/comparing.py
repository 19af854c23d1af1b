"""Shares the comparisons and samples that planning needs among the ranks, so that more ranks do not read more."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import TypeVar

from ckpttool.containers.compressed import Inflated, in_one_pass
from ckpttool.core.arrays.boxes import Box, bands, even_split
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import CkpttoolError, UsageError
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.fetch import COMPARER, SAMPLER, same_checksums, same_in, sample, sample_alone
from ckpttool.engine.gather import WINDOW

T = TypeVar("T")
SMALL = 16 << 10
"""Bytes that each rank reads for itself, sooner than wait for the others."""


class _Together:
    def __init__(self, team: Team, unlike: list[Array]) -> None:
        self._team, self._unlike = team, unlike
        self.error: Exception | None = None
        """It ends all exchanges, even if planning catches it and tries another way."""

    def same_bits(self, first: Array, second: Array) -> bool:
        if not (is_same := self._same_bits(first, second)):
            self._unlike[:] = first, second
        return is_same

    def _same_bits(self, first: Array, second: Array) -> bool:
        if first.nbytes <= SMALL:
            return same_in(first, second, [first.box])
        if (mark := sample(first).tobytes()) != sample(second).tobytes():
            return False
        boxes, team = list(bands(first.box, WINDOW // first.dtype.itemsize)), self._team
        mine = boxes[slice(*even_split(len(boxes), team.size, team.rank))]
        return all(self._told((first.shape, mark), lambda: same_in(first, second, _doubtful(first, second, mine))))

    def sample(self, array: Array, count: int) -> Values:
        """A few values of a stream cost all that comes before them, so the first rank reads them for all."""
        with in_one_pass():
            if array.nbytes > SMALL and (stream := _first_stream(array)):
                mark = stream.path, stream.packed.offset, array.shape, count
                told = self._told(mark, lambda: [sample_alone(array, count)] if self._team.leads else [])
                return told[0][0]
        return sample_alone(array, count)

    def _told(self, mark: object, work: Callable[[], T]) -> list[T]:
        """Returns each rank's result, or raises the first error of any."""
        if self.error:
            raise self.error
        try:
            own: T | CkpttoolError = work()
        except CkpttoolError as error:
            own = error
        try:
            told = self._team.exchange("compared", (mark, own))
            if strangers := [rank for rank, theirs in enumerate(told) if theirs[0] != mark]:
                raise UsageError(f"ranks {self._team.rank} and {strangers[0]} disagree on the checkpoint's tensors")
        except Exception as error:
            self.error = error
            raise
        if errors := [result for _, result in told if isinstance(result, CkpttoolError)]:
            raise errors[0]
        return [result for _, result in told if not isinstance(result, CkpttoolError)]


def _doubtful(first: Array, second: Array, boxes: Iterable[Box]) -> list[Box]:
    with in_one_pass():
        return [box for box in boxes if not same_checksums(first.pieces(box), second.pieces(box))]


def _first_stream(array: Array) -> Inflated | None:
    origin = next(array.pieces(Box.whole((1,) * len(array.shape)))).origin
    return origin.source if isinstance(origin, Record) and isinstance(origin.source, Inflated) else None


@contextmanager
def comparing_together(team: Team, unlike: list[Array] | None = None) -> Iterator[None]:
    """Inside the block all ranks must compare the same arrays in the same order, as they do while they plan.

    `unlike` gets the last two that differ. No comparison checks what it reads, so one of them may be damaged.
    """
    together = _Together(team, [] if unlike is None else unlike)
    comparing, sampling = COMPARER.set(together.same_bits), SAMPLER.set(together.sample)
    try:
        yield
    finally:
        COMPARER.reset(comparing)
        SAMPLER.reset(sampling)
        if together.error:
            raise together.error

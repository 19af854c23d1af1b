"""Remembers which elements have gone up in a write, so that none goes twice. The host serves any further use.

A write may store one computed tensor in several files, or compute several from one. Keeping them on the device in
between would take memory that grows with the checkpoint.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, insort
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from ckpttool.core.arrays.boxes import Shape, span
from ckpttool.core.arrays.lazy import Computed, Piece
from ckpttool.core.arrays.records import InMemory, Record


class AlreadyUploaded(Exception):
    pass


class Footprint(NamedTuple):
    """The elements of its origin that a piece takes."""

    start: int
    stop: int
    shape: Shape
    strides: Shape

    @staticmethod
    def of(piece: Piece) -> Footprint:
        return Footprint(
            piece.offset, piece.offset + span(piece.box.shape, piece.strides), piece.box.shape, piece.strides
        )

    def may_overlap(self, other: Footprint) -> bool:
        """Never misses a shared element. Pieces that interleave, as columns do, lie apart within some stride."""
        if self.stop <= other.start or other.stop <= self.start:
            return False
        return not any(
            self._reach(period) <= (other.start - self.start) % period <= period - other._reach(period)
            for period in {*self.strides, *other.strides} - {0}
        )

    def _reach(self, period: int) -> int:
        """Returns the span, without the steps that come back to the same place in a period."""
        return span(self.shape, tuple(stride % period for stride in self.strides))


@dataclass
class _Taken:
    footprints: list[Footprint] = field(default_factory=list)
    """Sorted."""
    longest: int = 0

    def add(self, new: Footprint) -> None:
        first, last = (bisect_left(self.footprints, (at,)) for at in (new.start - self.longest, new.stop))
        if any(map(new.may_overlap, self.footprints[first:last])):
            raise AlreadyUploaded
        insort(self.footprints, new)
        self.longest = max(self.longest, new.stop - new.start)


class Uploads:
    def __init__(self) -> None:
        self._taken, self._lock = defaultdict[Record | Computed, _Taken](_Taken), threading.Lock()

    def claim(self, pieces: Iterable[Piece]) -> None:
        """Raises `AlreadyUploaded` if an element may have been claimed before. Padding and constants are free."""
        for piece in pieces:
            if not (isinstance(piece.origin, Record) and isinstance(piece.origin.source, InMemory)):
                with self._lock:
                    self._taken[piece.origin].add(Footprint.of(piece))

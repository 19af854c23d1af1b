"""How ZeRO cuts parameters into one flat tensor for each rank, as formulas.

Stages 1 and 2 join a group's parameters and cut the whole. Stage 3 cuts each parameter and joins the parts.
"""

from __future__ import annotations

import itertools
from abc import abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from math import gcd

import numpy as np

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, Piece, zeros

_PARAMETER_ALIGNMENT = 16


@dataclass(frozen=True)
class FlatGroup:
    """A group at stage 1 or 2."""

    starts: Sequence[int]
    length: int
    ranks: int

    @staticmethod
    def of(sizes: Sequence[int], gaps: Sequence[int], ranks: int) -> FlatGroup:
        *starts, length = itertools.accumulate(map(sum, zip(sizes, gaps, strict=True)), initial=0)
        return FlatGroup(starts, length, ranks)

    @property
    def partition(self) -> int:
        """Elements for each rank. The number is even, so that a partition of 16-bit values starts on 4 bytes."""
        return 2 * share_of(self.length, 2 * self.ranks)

    def filled(self, rank: int) -> int:
        """Elements of a rank's partition that lie before the padding at the end."""
        return max(0, min(self.partition, self.length - rank * self.partition))


def alignment_gaps(sizes: Sequence[int], dtype: DType) -> list[int]:
    """With `parameter_alignment`, the zeros after each parameter."""
    unit = _PARAMETER_ALIGNMENT // gcd(_PARAMETER_ALIGNMENT, dtype.itemsize)
    return [-size % unit for size in sizes[:-1]] + [0]


def round_robin(names: Sequence[str], ranks: int) -> list[str]:
    return [name for rank in range(min(ranks, len(names))) for name in names[rank::ranks]]


def undo_round_robin(names: Sequence[str], ranks: int) -> list[str]:
    positions = sorted(range(len(names)), key=lambda position: position % ranks)
    return [name for _, name in sorted(zip(positions, names, strict=True))]


def share_of(size: int, ranks: int) -> int:
    return -(-size // ranks)


def sub_groups(sizes: Mapping[str, int], ranks: int, limit: int) -> list[list[str]]:
    """Stage 3 closes a sub-group as soon as one rank's share of it reaches `sub_group_size`."""
    groups: list[list[str]] = []
    held = limit
    for name, size in sizes.items():
        if held >= limit:
            groups.append([])
            held = 0
        groups[-1].append(name)
        held += share_of(size, ranks)
    return groups


class _Joined(Array):
    """Ranges of flat arrays, one after the other. They are computed on demand: a large job has tens of millions."""

    __slots__ = ()

    @abstractmethod
    def _ranges(self, start: int, stop: int) -> Iterator[tuple[Array, int, int]]: ...

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        for array, low, high in self._ranges(start, stop):
            yield from array.runs(low, high)

    def pieces(self, box: Box) -> Iterator[Piece]:
        position = box.start[0]
        for array, low, high in self._ranges(position, box.stop[0]):
            for piece in array.pieces(Box((low,), (high - low,))):
                yield piece.placed(piece.box.shifted((position - low,)))
            position += high - low


class Gathered(_Joined):
    """One flat parameter at stage 3: the same range of every rank's partition, without the padding."""

    __slots__ = ("_offset", "_partitions")

    def __init__(self, partitions: Sequence[Array], offset: int, size: int) -> None:
        super().__init__(partitions[0].dtype, (size,))
        self._partitions, self._offset = partitions, offset

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[Array, int, int]]:
        share = share_of(self.size, len(self._partitions))
        while start < stop:
            rank, within = divmod(start, share)
            count = min(share - within, stop - start)
            yield self._partitions[rank], self._offset + within, self._offset + within + count
            start += count


class Scattered:
    """Flat parameters as stage 3 deals them out."""

    def __init__(self, flats: Sequence[Array], ranks: int) -> None:
        self.flats = flats
        self.starts = np.cumsum([0, *(share_of(flat.size, ranks) for flat in flats)], dtype=np.int64)

    def partition(self, rank: int) -> Array:
        return _Partition(self, rank)


class _Partition(_Joined):
    __slots__ = ("_rank", "_whole")

    def __init__(self, whole: Scattered, rank: int) -> None:
        super().__init__(whole.flats[0].dtype, (int(whole.starts[-1]),))
        self._whole, self._rank = whole, rank

    @property
    def parents(self) -> Iterable[Array]:
        return self._whole.flats

    def _ranges(self, start: int, stop: int) -> Iterator[tuple[Array, int, int]]:
        starts = self._whole.starts
        while start < stop:
            index = int(np.searchsorted(starts, start, side="right")) - 1
            flat, first, end = self._whole.flats[index], int(starts[index]), int(starts[index + 1])
            low = self._rank * (end - first) + start - first
            count = min(end, stop) - start
            real = max(0, min(count, flat.size - low))
            if real:
                yield flat, low, low + real
            if real < count:
                yield zeros(self.dtype, (count - real,)), 0, count - real
            start += count

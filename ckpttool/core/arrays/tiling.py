"""Assembles arrays from boxes, and proves that the boxes cover them exactly once."""

from __future__ import annotations

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import lt
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpttool.core.arrays.boxes import Box, Shape, removed, replaced, row_major_strides
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, Piece, zeros
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import CORNERS

Corners = NDArray[np.int64]
_PASS = 1024  # a pass over the boxes costs as much as this many, however few there are
_FEW = 16
"""Up to this many tiles are kept once they are made, and a loop finds them sooner than NumPy does."""


class Tile(NamedTuple):
    """A tile is an array that fills a box of a larger one."""

    start: Shape
    array: Array

    @property
    def box(self) -> Box:
        return Box(self.start, self.array.shape)


class Tiled(Array):
    """This array keeps its boxes in two (n, ndim) tables and makes tiles on demand, since there can be millions."""

    __slots__ = ("_few", "_made_of", "_tile", "starts", "stops")

    def __init__(
        self,
        dtype: DType,
        shape: Shape,
        starts: Corners,
        stops: Corners,
        tile: Callable[[int], Array],
        made_of: Sequence[Array] = (),
    ) -> None:
        """`made_of` lists the tiles that may hold tilings of their own, so that the coverage check finds those."""
        super().__init__(dtype, shape)
        self.starts, self.stops, self._tile, self._made_of = starts, stops, tile, made_of
        self._few: list[tuple[Tile, Shape]] | None = None

    @property
    def parents(self) -> Iterable[Array]:
        return self._made_of

    def pieces(self, box: Box) -> Iterator[Piece]:
        for (start, array), part in self._parts(box):
            inner = part.relative_to(start)
            for own, origin, offset, strides in array.pieces(inner):
                yield Piece(part if own is inner else own.shifted(start), origin, offset, strides)

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        if len(self.shape) != 1 or start >= stop:
            yield from super().runs(start, stop)
            return
        for tile, part in sorted(self._parts(Box((start,), (stop - start,))), key=lambda pair: pair[1].start):
            yield from tile.array.runs(part.start[0] - tile.start[0], part.stop[0] - tile.start[0])

    def _parts(self, box: Box) -> list[tuple[Tile, Box]]:
        if len(self.starts) > _FEW and self.shape:
            near = np.flatnonzero(((self.starts < box.stop) & (self.stops > box.start)).all(axis=1))
            near = near[(self.starts[near] < self.stops[near]).all(axis=1)]
            lows, highs = np.maximum(self.starts[near], box.start), np.minimum(self.stops[near], box.stop)
            boxes = map(Box, map(tuple, lows.tolist()), map(tuple, (highs - lows).tolist()))
            parts = list(zip(map(self._made, near.tolist()), boxes, strict=True))
        else:
            parts = [(tile, part) for tile in self._near(box) if (part := tile.box.intersect(box))]
        # Callers prove coverage first. This is the last guard against handing out uninitialised memory.
        if sum(part.size for _, part in parts) != box.size:
            raise DamagedError(self.coverage_fault() or Finding(Code.COVERAGE_GAP, f"no chunk holds {box}"))
        return parts

    def _near(self, box: Box) -> list[Tile]:
        start, stop = box.start, box.stop
        if self._few is None:
            self._few = [(tile, tile.box.stop) for tile in map(self._made, range(len(self.starts)))]
        return [tile for tile, end in self._few if all(map(lt, tile.start, stop)) and all(map(lt, start, end))]

    def _made(self, number: int) -> Tile:
        return Tile(tuple(self.starts[number].tolist()), self._tile(number))

    def coverage_fault(self) -> Finding | None:
        """Returns None if every element lies in exactly one box. It takes O(n log n).

        Give a box's corners alternating signs: their running sum over all axes is 1 inside the box and 0 outside.
        So the boxes tile the whole exactly when all corners cancel against the whole's, and the first corner that is
        left over is an element with too few or too many boxes.
        """
        if ((self.starts < 0) | (self.stops < self.starts)).any():
            return Finding(Code.COVERAGE_OVERLAP, "a chunk has a negative offset or size")
        filled = (self.stops > self.starts).all(axis=1)
        starts, stops = self.starts[filled], self.stops[filled]
        if (stops > self.shape).any():
            return Finding(Code.COVERAGE_OVERLAP, f"a chunk reaches outside the shape {list(self.shape)}")
        if not self.size or (len(starts) == 1 and not starts.any() and (stops == self.shape).all()):
            return None
        starts, stops = np.vstack([starts, [self.box.start]]), np.vstack([stops, [self.shape]])
        weights = np.append(np.ones(len(starts) - 1), -1)
        cut = [axis for axis, size in enumerate(self.shape) if (stops[:, axis] - starts[:, axis] != size).any()]
        CORNERS.check((len(starts) + _PASS) << len(cut), f"a tensor of shape {list(self.shape)}")
        lattice = [self.shape[axis] + 1 for axis in cut]
        strides = np.array(row_major_strides(lattice), dtype=np.int64)
        keys, signs = [], []
        for high in itertools.product((False, True), repeat=len(cut)):
            keys.append(np.where(high, stops[:, cut], starts[:, cut]).astype(np.int64) @ strides)
            signs.append(weights * (-1) ** sum(high))
        corners, which = np.unique(np.concatenate(keys), return_inverse=True)
        excess = np.bincount(which, np.concatenate(signs))
        if not excess.any():
            return None
        first = np.flatnonzero(excess)[0]
        found = dict(zip(cut, np.unravel_index(corners[first], lattice), strict=True)) if cut else {}
        where = f"element {[int(found.get(axis, 0)) for axis in range(len(self.shape))]} of {list(self.shape)}"
        if excess[first] < 0:
            return Finding(Code.COVERAGE_GAP, f"no chunk holds {where}")
        return Finding(Code.COVERAGE_OVERLAP, f"{int(excess[first]) + 1} chunks hold {where}")


def tiled(dtype: DType, shape: Shape, tiles: Iterable[Tile]) -> Array:
    """Assembles an array. Gaps and overlaps are allowed here, and reported by the coverage check."""
    tiles = list(tiles)
    for tile in tiles:
        if tile.array.dtype is not dtype or not len(tile.start) == len(tile.array.shape) == len(shape):
            message = f"a {tile.array.dtype} shard of shape {list(tile.array.shape)} in a {dtype} {list(shape)} tensor"
            raise DamagedError(Finding(Code.LAYOUT_MISMATCH, message))
    arrays = [tile.array for tile in tiles]
    if len(tiles) == 1 and tiles[0].box == Box.whole(shape):
        return arrays[0]
    table = (len(tiles), len(shape))
    starts = np.array([tile.start for tile in tiles], dtype=np.int64).reshape(table)
    sizes = np.array([array.shape for array in arrays], dtype=np.int64).reshape(table)
    return Tiled(dtype, shape, starts, starts + sizes, arrays.__getitem__, arrays)


class Concatenated(Array):
    """This array has others end to end along one axis. They fit, so it needs no tables and no proof."""

    __slots__ = ("axis", "borders", "parts")

    def __init__(self, parts: Sequence[Array], axis: int, shape: Shape, borders: Sequence[int]) -> None:
        super().__init__(parts[0].dtype, shape)
        self.parts, self.axis, self.borders = tuple(parts), axis, borders

    @property
    def parents(self) -> Iterable[Array]:
        return self.parts

    def pieces(self, box: Box) -> Iterator[Piece]:
        axis = self.axis
        for part, at, low, high in self._within(box.start[axis], box.start[axis] + box.shape[axis], 1):
            for (start, shape), origin, offset, strides in part.pieces(box.along(axis, low, high)):
                yield Piece(Box(replaced(start, axis, start[axis] + at), shape), origin, offset, strides)

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        if self.axis or start >= stop:
            yield from super().runs(start, stop)
            return
        for part, _, low, high in self._within(start, stop, prod(self.shape[1:])):
            yield from part.runs(low, high)

    def _within(self, start: int, stop: int, unit: int) -> Iterator[tuple[Array, int, int, int]]:
        """Yields each part that a range touches, with its place and its own range. A step of the axis is a `unit`."""
        borders = self.borders
        for number in range(bisect_right(borders, start // unit) - 1, bisect_left(borders, -(-stop // unit))):
            at, end = borders[number] * unit, borders[number + 1] * unit
            if at < end:
                yield self.parts[number], at, max(start, at) - at, min(stop, end) - at


@lru_cache(maxsize=16)  # every expert is joined alike
def _end_to_end(shapes: tuple[Shape, ...], axis: int) -> tuple[Shape, Shape, bool]:
    """Returns the whole's shape, the borders along the axis, and whether the other axes agree."""
    borders = tuple(itertools.accumulate((shape[axis] for shape in shapes), initial=0))
    return replaced(shapes[0], axis, borders[-1]), borders, len({removed(shape, axis) for shape in shapes}) == 1


def concatenate(arrays: Sequence[Array], axis: int = 0) -> Array:
    """Parts that do not fit are damage, which the coverage check reports."""
    first = arrays[0]
    shape, borders, fit = _end_to_end(tuple([array.shape for array in arrays]), axis)
    if fit and len({array.dtype for array in arrays}) == 1:
        return Concatenated(arrays, axis, shape, borders) if len(arrays) > 1 else first
    tiles = (Tile(replaced(first.box.start, axis, at), array) for at, array in zip(borders, arrays, strict=False))
    return tiled(first.dtype, shape, tiles)


def pad(array: Array, axis: int, length: int) -> Array:
    """Extends an axis to `length` with zeros."""
    missing = length - array.shape[axis]
    if missing < 0:
        raise ValueError(f"cannot pad axis {axis} of {array} to {length}")
    return concatenate([array, zeros(array.dtype, replaced(array.shape, axis, missing))], axis) if missing else array

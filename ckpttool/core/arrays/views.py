"""Defines views that select and reorder elements. With `reshaping` and `tiling`, they express every layout."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import mul

from ckpttool.core.arrays.boxes import Box, Shape, inserted, removed, row_major_strides, span
from ckpttool.core.arrays.lazy import Array, Piece, View
from ckpttool.core.arrays.tiling import concatenate


class Cropped(View):
    __slots__ = ("start",)

    def __init__(self, parent: Array, box: Box) -> None:
        super().__init__(parent, box.shape)
        self.start = box.start

    def pieces(self, box: Box) -> Iterator[Piece]:
        for piece in self.parent.pieces(box.shifted(self.start)):
            yield piece.placed(piece.box.relative_to(self.start))

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        strides = row_major_strides(self.parent.shape)
        if span(self.shape, strides) != self.size:
            return super().runs(start, stop)
        first = sum(map(mul, self.start, strides))
        return self.parent.runs(first + start, first + stop)


class Selected(View):
    __slots__ = ("axis", "index")

    def __init__(self, parent: Array, axis: int, index: int) -> None:
        super().__init__(parent, removed(parent.shape, axis))
        self.axis, self.index = axis, index

    def pieces(self, box: Box) -> Iterator[Piece]:
        axis = self.axis
        wanted = Box(inserted(box.start, axis, self.index), inserted(box.shape, axis, 1))
        for (start, shape), origin, offset, strides in self.parent.pieces(wanted):
            yield Piece(Box(removed(start, axis), removed(shape, axis)), origin, offset, removed(strides, axis))

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        if prod(self.shape[: self.axis]) != 1:
            return super().runs(start, stop)
        first = self.index * self.size
        return self.parent.runs(first + start, first + stop)


class WithAxis(View):
    """This view has a further axis, of length 1."""

    __slots__ = ("axis",)

    def __init__(self, parent: Array, axis: int) -> None:
        super().__init__(parent, inserted(parent.shape, axis, 1))
        self.axis = axis

    def pieces(self, box: Box) -> Iterator[Piece]:
        axis = self.axis
        wanted = Box(removed(box.start, axis), removed(box.shape, axis))
        for (start, shape), origin, offset, strides in self.parent.pieces(wanted):
            yield Piece(
                Box(inserted(start, axis, 0), inserted(shape, axis, 1)), origin, offset, inserted(strides, axis, 1)
            )

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        return self.parent.runs(start, stop)


class Permuted(View):
    __slots__ = ("axes",)

    def __init__(self, parent: Array, axes: Shape) -> None:
        super().__init__(parent, _ordered(parent.shape, axes))
        self.axes = axes

    def pieces(self, box: Box) -> Iterator[Piece]:
        axes, inverse = self.axes, tuple(map(self.axes.index, range(len(self.axes))))
        for piece in self.parent.pieces(Box(_ordered(box.start, inverse), _ordered(box.shape, inverse))):
            moved = Box(_ordered(piece.box.start, axes), _ordered(piece.box.shape, axes))
            yield Piece(moved, piece.origin, piece.offset, _ordered(piece.strides, axes))


def _ordered(values: Shape, axes: Shape) -> Shape:
    return tuple(values[axis] for axis in axes)


def crop(array: Array, box: Box) -> Array:
    if box != array.box and not box.fits(array.shape):
        raise ValueError(f"{box} is not inside {array}")
    return _cropped(array, box)


def _cropped(array: Array, box: Box) -> Array:
    if box.shape == array.shape:
        return array
    if isinstance(array, Cropped):
        return Cropped(array.parent, box.shifted(array.start))
    return Cropped(array, box)


def narrow(array: Array, axis: int, start: int, stop: int) -> Array:
    return crop(array, array.box.along(axis, start, stop))


def select(array: Array, axis: int, index: int) -> Array:
    """Returns one position along an axis, without that axis."""
    if not 0 <= index < array.shape[axis]:
        raise ValueError(f"axis {axis} of {array} has no position {index}")
    return Selected(array, axis, index)


def split(array: Array, sizes: Sequence[int], axis: int = 0) -> list[Array]:
    if sum(sizes) != array.shape[axis] or min(sizes, default=0) < 0:
        raise ValueError(f"cannot split axis {axis} of {array} into {list(sizes)}")
    return [_cropped(array, box) for box in _slabs(array.shape, tuple(sizes), axis)]


@lru_cache(maxsize=1024)  # every expert is cut alike
def _slabs(shape: Shape, sizes: Shape, axis: int) -> list[Box]:
    return [Box.whole(shape).along(axis, *part) for part in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    return concatenate([WithAxis(array, axis) for array in arrays], axis)


def permute(array: Array, axes: Iterable[int]) -> Array:
    axes = tuple(axes)
    if sorted(axes) != list(range(len(array.shape))):
        raise ValueError(f"{axes} is no permutation of the axes of {array}")
    return array if list(axes) == sorted(axes) else Permuted(array, axes)

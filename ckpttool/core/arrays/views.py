"""Defines views that select and reorder elements. With `reshaping` and `tiling`, they express every layout."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from operator import mul

from ckpttool.core.arrays.boxes import Box, Shape, row_major_strides, span
from ckpttool.core.arrays.lazy import Array, Piece, View
from ckpttool.core.arrays.reshaping import reshape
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
    if not box.fits(array.shape):
        raise ValueError(f"{box} is not inside {array}")
    if box.shape == array.shape:
        return array
    if isinstance(array, Cropped):
        return Cropped(array.parent, box.shifted(array.start))
    return Cropped(array, box)


def narrow(array: Array, axis: int, start: int, stop: int) -> Array:
    return crop(array, array.box.along(axis, start, stop))


def select(array: Array, axis: int, index: int) -> Array:
    """Returns one position along an axis, without that axis."""
    return reshape(narrow(array, axis, index, index + 1), array.shape[:axis] + array.shape[axis + 1 :])


def split(array: Array, sizes: Sequence[int], axis: int = 0) -> list[Array]:
    if sum(sizes) != array.shape[axis]:
        raise ValueError(f"cannot split axis {axis} of {array} into {list(sizes)}")
    return [narrow(array, axis, *part) for part in itertools.pairwise(itertools.accumulate(sizes, initial=0))]


def stack(arrays: Sequence[Array], axis: int = 0) -> Array:
    return concatenate([reshape(a, (*a.shape[:axis], 1, *a.shape[axis:])) for a in arrays], axis)


def permute(array: Array, axes: Iterable[int]) -> Array:
    axes = tuple(axes)
    if sorted(axes) != list(range(len(array.shape))):
        raise ValueError(f"{axes} is no permutation of the axes of {array}")
    return array if list(axes) == sorted(axes) else Permuted(array, axes)

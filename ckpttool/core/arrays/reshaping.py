"""Reshapes an array as a view.

Axes fall into independent groups with equal products on both sides. Within a group a strided piece is a few flat
runs, and a flat run is a few boxes of the new shape; the piece becomes the product of those over all groups.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from math import prod
from operator import mul
from typing import NamedTuple

from ckpttool.core.arrays.boxes import Box, Shape, flat_boxes, row_major_strides, span
from ckpttool.core.arrays.lazy import Array, Piece, View, zeros


class _Group(NamedTuple):
    old: slice
    new: slice


class _Window(NamedTuple):
    """A window is one group's share of a piece."""

    box: Box
    offset: int
    strides: Shape


class Reshaped(View):
    __slots__ = ("_groups",)

    def __init__(self, parent: Array, shape: Shape) -> None:
        super().__init__(parent, shape)
        self._groups = _axis_groups(parent.shape, shape)

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        return self.parent.runs(start, stop)

    def pieces(self, box: Box) -> Iterator[Piece]:
        for parts in itertools.product(*(self._covering(group, box) for group in self._groups)):
            for piece in self.parent.pieces(_joined(parts)):
                for windows in itertools.product(*(self._windows(group, piece) for group in self._groups)):
                    offset = piece.offset + sum(window.offset for window in windows)
                    strides = tuple(stride for window in windows for stride in window.strides)
                    whole = Piece(_joined([window.box for window in windows]), piece.origin, offset, strides)
                    if wanted := whole.box.intersect(box):
                        yield whole.narrowed(wanted)

    def _covering(self, group: _Group, box: Box) -> Iterator[Box]:
        """Returns boxes of the old axes from the first to the last element that `box` has in this group."""
        strides = row_major_strides(self.shape[group.new])
        first = sum(map(mul, box.start[group.new], strides))
        return flat_boxes(self.parent.shape[group.old], first, first + span(box.shape[group.new], strides))

    def _windows(self, group: _Group, piece: Piece) -> Iterator[_Window]:
        new_shape, new_strides = self.shape[group.new], row_major_strides(self.shape[group.new])
        flat = row_major_strides(self.parent.shape[group.old])
        first = sum(map(mul, piece.box.start[group.old], flat))
        axes = [a for a in zip(piece.box.shape[group.old], flat, piece.strides[group.old], strict=True) if a[0] > 1]
        # Inner axes join one run for as long as both their positions and their storage continue each other.
        length, step = 1, axes[-1][2] if axes else 1
        while axes and axes[-1][1:] == (length, length * step):
            length *= axes.pop()[0]
        for index in itertools.product(*(range(size) for size, _, _ in axes)):
            start = first + sum(i * axis[1] for i, axis in zip(index, axes, strict=True))
            offset = sum(i * axis[2] for i, axis in zip(index, axes, strict=True))
            for box in flat_boxes(new_shape, start, start + length):
                yield _Window(box, offset, tuple(stride * step for stride in new_strides))
                offset += box.size * step


@lru_cache(maxsize=1024)
def _axis_groups(old: Shape, new: Shape) -> Sequence[_Group]:
    groups, i, j = [], 0, 0
    while i < len(old) or j < len(new):
        old_stop, new_stop = min(i + 1, len(old)), min(j + 1, len(new))
        while (old_size := prod(old[i:old_stop])) != (new_size := prod(new[j:new_stop])):
            old_stop, new_stop = (old_stop + 1, new_stop) if old_size < new_size else (old_stop, new_stop + 1)
        groups.append(_Group(slice(i, old_stop), slice(j, new_stop)))
        i, j = old_stop, new_stop
    return groups


def _joined(boxes: Sequence[Box]) -> Box:
    return Box(sum((box.start for box in boxes), ()), sum((box.shape for box in boxes), ()))


def reshape(array: Array, shape: Iterable[int]) -> Array:
    shape = tuple(shape)
    if prod(shape) != array.size or min(shape, default=0) < 0:
        raise ValueError(f"cannot reshape {array} to {list(shape)}")
    if isinstance(array, Reshaped):
        array = array.parent
    if shape == array.shape:
        return array
    return Reshaped(array, shape) if array.size else zeros(array.dtype, shape)


def flatten(array: Array) -> Array:
    return reshape(array, (array.size,))

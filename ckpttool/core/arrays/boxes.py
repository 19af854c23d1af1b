"""Defines boxes, which are rectangular regions of a tensor, counted in elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from operator import add, sub
from typing import NamedTuple

Shape = tuple[int, ...]


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @staticmethod
    def whole(shape: Shape) -> Box:
        return Box((0,) * len(shape), shape)

    @property
    def stop(self) -> Shape:
        return tuple(map(add, self.start, self.shape))

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, self.stop))

    def shifted(self, by: Shape) -> Box:
        return Box(tuple(map(add, self.start, by)), self.shape)

    def relative_to(self, origin: Shape) -> Box:
        return Box(tuple(map(sub, self.start, origin)), self.shape)

    def along(self, axis: int, start: int, stop: int) -> Box:
        """This box with one axis replaced by [start, stop)."""
        return Box(replaced(self.start, axis, start), replaced(self.shape, axis, stop - start))

    def intersect(self, other: Box) -> Box | None:
        """Returns None if the two share no element."""
        start = tuple(map(max, self.start, other.start))
        shape = tuple(map(sub, map(min, self.stop, other.stop), start))
        return Box(start, shape) if min(shape, default=1) > 0 else None

    def element(self, position: int) -> Box:
        """Returns the box of the one element at a row-major position within this box."""
        return next(flat_boxes(self.shape, position, position + 1)).shifted(self.start)

    def fits(self, shape: Shape) -> bool:
        if not len(self.start) == len(self.shape) == len(shape):
            return False
        return all(0 <= low <= high <= size for low, high, size in zip(self.start, self.stop, shape, strict=True))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{low}:{high}" for low, high in zip(self.start, self.stop, strict=True)) + "]"


def replaced(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis + 1 :])


def inserted(shape: Shape, axis: int, value: int) -> Shape:
    return (*shape[:axis], value, *shape[axis:])


def removed(shape: Shape, axis: int) -> Shape:
    return shape[:axis] + shape[axis + 1 :]


def row_major_strides(shape: Sequence[int]) -> Shape:
    strides, step = [], 1
    for size in reversed(shape):
        strides.append(step)
        step *= max(size, 1)
    return tuple(reversed(strides))


def is_row_major(shape: Shape, strides: Shape) -> bool:
    step = 1
    for size, stride in zip(reversed(shape), reversed(strides), strict=True):
        if size != 1 and stride != step:
            return False
        step *= size
    return True


def span(shape: Shape, strides: Shape) -> int:
    """Counts the elements from a strided array's first to its last, both included."""
    return 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True)) if all(shape) else 0


def flat_boxes(shape: Shape, start: int, stop: int) -> Iterator[Box]:
    """Returns the row-major range [start, stop) as at most 2 * ndim - 1 boxes, in order."""
    if start >= stop:
        return
    if stop - start == prod(shape):
        yield Box.whole(shape)
        return
    if len(shape) <= 1:
        yield Box((start,), (stop - start,))
        return
    inner, row = shape[1:], prod(shape[1:])
    while start < stop:
        index, within = divmod(start, row)
        whole_rows = 0 if within else (stop - start) // row
        if whole_rows:
            yield Box((index,) + (0,) * len(inner), (whole_rows, *inner))
            start += whole_rows * row
        else:
            count = min(row - within, stop - start)
            for box in flat_boxes(inner, within, within + count):
                yield Box((index, *box.start), (1, *box.shape))
            start += count


def bands(box: Box, most: int) -> Iterator[Box]:
    """Cuts a box into consecutive row-major boxes of at most `most` elements."""
    if box.size <= most:
        if box.size:
            yield box
        return
    axis = next(axis for axis, size in enumerate(box.shape) if size > 1)
    step = max(1, most // prod(box.shape[axis + 1 :]))
    for start in range(box.start[axis], box.stop[axis], step):
        yield from bands(box.along(axis, start, min(start + step, box.stop[axis])), most)


def ceil_split(length: int, parts: int, index: int) -> tuple[int, int]:
    """Returns one part's start and stop when each takes ceil(length / parts) while any is left, as in `torch.chunk`."""
    size = -(-length // parts)
    return min(index * size, length), min((index + 1) * size, length)


def even_split(length: int, parts: int, index: int) -> tuple[int, int]:
    """Returns one part's start and stop when the first `length % parts` are one longer, as in `numpy.array_split`."""
    size, longer = divmod(length, parts)
    return index * size + min(index, longer), (index + 1) * size + min(index + 1, longer)

"""Builds arrays that depend on other positions of their sources: a matrix product, a mean, a blown-up grid."""

from __future__ import annotations

import threading
from functools import partial
from operator import sub

import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape, bands, replaced
from ckpttool.core.arrays.casting import cast, cast_into
from ckpttool.core.arrays.dtypes import FLOAT32, DType, Values
from ckpttool.core.arrays.lazy import Array, Generated, Read

_TILE, _FEWEST_ROWS, _FACTOR_AT_ONCE = 1 << 16, 16, 1 << 18
_ON_ONE_THREAD = 1 << 18
"""Multiplications in one call to BLAS. Above that it starts threads of its own, which fight with our workers."""


def product(left: Array, right: Array) -> Array:
    """Returns `left @ right` in float32, for a short inner axis. Neither factor is ever in memory whole."""
    if len(left.shape) != 2 or len(right.shape) != 2 or left.shape[1] != right.shape[0]:
        raise ValueError(f"cannot multiply {left} by {right}")
    left, right = cast(left, FLOAT32), cast(right, FLOAT32)
    return Generated(FLOAT32, (left.shape[0], right.shape[1]), partial(_multiply, left, right), left, right)


def _multiply(left: Array, right: Array, out: Values, box: Box, read: Read) -> None:
    """Multiplies whole tiles of a fixed grid, so that any box gets the same bits. BLAS's rounding depends on shapes."""
    (rows, inner), columns = left.shape, right.shape[1]
    width = min(columns, max(1, _FACTOR_AT_ONCE // max(inner, _FEWEST_ROWS)))
    height = max(_FEWEST_ROWS, _TILE // max(width, inner))
    for column in range(box.start[1] // width * width, box.stop[1], width):
        strip = read(right, right.box.along(1, column, min(column + width, columns)))
        for row in range(box.start[0] // height * height, box.stop[0], height):
            tile = _in_small_calls(read(left, left.box.along(0, row, min(row + height, rows))), strip)
            if part := box.intersect(Box((row, column), tile.shape)):
                out[part.relative_to(box.start).slices] = tile[part.relative_to((row, column)).slices]


def _in_small_calls(left: Values, right: Values) -> Values:
    tile, step = np.empty((len(left), right.shape[1]), np.float32), max(1, _ON_ONE_THREAD // max(left.size, 1))
    with np.errstate(all="ignore"):
        for at in range(0, right.shape[1], step):
            np.matmul(left, right[:, at : at + step], out=tile[:, at : at + step])
    return tile


def mean_repeated(array: Array, axis: int, count: int, dtype: DType) -> Array:
    """Returns the mean along an axis, `count` times over. It is summed once, in float64 and in a fixed order."""
    lock, means = threading.Lock(), list[Values]()
    shape = replaced(array.shape, axis, count)

    def fill(out: Values, box: Box, read: Read) -> None:
        with lock:
            if not means:
                total = np.zeros(replaced(shape, axis, 1))
                for band in bands(array.box, _FACTOR_AT_ONCE):
                    total[band.along(axis, 0, 1).slices] += read(array, band).astype(float).sum(axis, keepdims=True)
                means.append(total / array.shape[axis])
        cast_into(out, np.broadcast_to(means[0], shape)[box.slices].copy())

    return Generated(dtype, shape, fill, array)


class Repeated(Generated):
    __slots__ = ("block",)

    def __init__(self, grid: Array, block: Shape, shape: Shape) -> None:
        super().__init__(grid.dtype, shape, partial(_repeat, grid, block), grid)
        self.block = block

    def cells_of(self, box: Box) -> Box:
        """Returns the part of the grid that a box repeats."""
        first = tuple(start // step for start, step in zip(box.start, self.block, strict=True))
        return Box(first, tuple(map(sub, grid_of(box.stop, self.block), first)))


def repeated(grid: Array, block: Shape, shape: Shape) -> Repeated:
    """Fills one block of `shape` with each element of `grid`. The last block along an axis may be short."""
    if grid.shape != grid_of(shape, block):
        raise ValueError(f"{grid} has not one element for each {list(block)} of {list(shape)}")
    return Repeated(grid, block, shape)


def grid_of(shape: Shape, block: Shape) -> Shape:
    return tuple(-(-size // step) for size, step in zip(shape, block, strict=True))


def _repeat(grid: Array, block: Shape, out: Values, box: Box, read: Read) -> None:
    cells = [np.arange(start, stop) // step for start, stop, step in zip(box.start, box.stop, block, strict=True)]
    values = read(grid, Box(tuple(int(c[0]) for c in cells), tuple(int(c[-1] - c[0]) + 1 for c in cells)))
    for axis in reversed(range(len(cells))):
        values = values.take(cells[axis] - cells[axis][0], axis)
    out[...] = values

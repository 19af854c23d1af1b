"""Cuts a box of a fused formula into jobs that fit a slab, and says what each of them reads."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

import ml_dtypes

from ckpttool.core.arrays.boxes import Box, bands
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.formulas import Mean, Quantised, Updated
from ckpttool.core.arrays.fp4 import GROUP, Fp4Codes, source_of
from ckpttool.core.arrays.lazy import Array
from ckpttool.engine.cuda.passes import KINDS
from ckpttool.engine.cuda.slab import PART

_finfo: Any = ml_dtypes.finfo


class Recipe(NamedTuple):
    formula: str
    """Its field in `Passes`."""
    size: int
    inputs: Sequence[tuple[Array, Box, float]]
    """Each with its factor."""
    numbers: Sequence[float] = ()
    scales: Sequence[tuple[Array, Box, float]] = ()
    """Further inputs, of which the next job may need the same cells."""


def _unwidened(array: Array) -> Array:
    """Leaves a cast to float32 to the kernel, so that half as much goes up."""
    if isinstance(array, Cast) and array.dtype is FLOAT32 and array.inputs[0].dtype.numpy in KINDS:
        return array.inputs[0]
    return array


def _fitting(*arrays: Array) -> int:
    """Counts the elements of these arrays that are staged at once."""
    return PART // sum(array.dtype.itemsize for array in arrays)


def _mean(origin: Mean, box: Box) -> Iterator[Recipe]:
    for band in bands(box, _fitting(*origin.sources)):
        terms = [(array, band, share) for array, share in zip(origin.sources, origin.shares, strict=True)]
        yield Recipe("mean", band.size, terms, [sum(origin.shares)])


def _merge(origin: Updated, box: Box) -> Iterator[Recipe]:
    weight, update = _unwidened(origin.inputs[0]), origin.inputs[1]
    for band in bands(box, _fitting(weight, update)):
        yield Recipe("merge", band.size, [(weight, band, 1), (update, band, float(origin.scale))])


def _fp8(origin: Quantised, box: Box) -> Iterator[Recipe]:
    """A job is part of one matrix. Only the grid of its scales goes up, and the kernel finds each value's cell."""
    values, scales, info = _unwidened(origin.inputs[0]), origin.scales, _finfo(origin.dtype.numpy)
    of_the_type = origin.top, info.nmant, 1 - info.minexp, not origin.dtype.name.endswith("uz")
    for band in bands(box, min(_fitting(values, scales), prod(box.shape[-2:]))):
        cells = scales.cells_of(band)
        down, across = [(0, 1, 1), (0, 1, 1), *zip(band.start, band.shape, scales.block, strict=True)][-2:]
        numbers = across[1], (1, *cells.shape)[-1], *_blocks(*down), *_blocks(*across), *of_the_type
        yield Recipe("fp8", band.size, [(values, band, 1)], numbers, [(scales.sources[0], cells, 1)])


def _blocks(start: int, length: int, block: int) -> tuple[int, int]:
    """Returns a block's length, and how much of the first lies before a range. Both are cut so that they fit int32."""
    step = min(block, length)
    return step, step - min(block - start % block, step)


def _mxfp4(origin: Fp4Codes, box: Box) -> Iterator[Recipe]:
    """A job is whole groups of one expert."""
    groups, values = Box(box.start[:3], box.shape[:3]), origin.sources[0]
    for band in bands(groups, min(_fitting(values) // GROUP, prod(groups.shape[1:]))):
        yield Recipe("mxfp4", band.size * GROUP // 2, [(values, source_of(band), 1)], [band.shape[1]])


RECIPES: dict[type, Callable[[Any, Box], Iterator[Recipe]]] = {
    Mean: _mean,
    Updated: _merge,
    Quantised: _fp8,
    Fp4Codes: _mxfp4,
}

"""Lowers a box of a lazy array to reads into a slab, and to steps on the device that give the host's bits.

The host packs exactly the elements that are needed, in the order in which they are stored. The device permutes them
and does the arithmetic. The operands of a fused formula are the exception: the host lays them out in its order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import partial
from math import prod
from typing import Any

import torch

from ckpttool.core.arrays.boxes import Box, bands, flat_boxes, is_row_major
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.dtypes import DType, Values
from ckpttool.core.arrays.formulas import Dequantised, Mean, Quantised, Updated
from ckpttool.core.arrays.fp4 import Fp4Codes
from ckpttool.core.arrays.generated import Repeated
from ckpttool.core.arrays.lazy import Array, Computed, Piece
from ckpttool.engine.cuda.batch import SlabBatch
from ckpttool.engine.cuda.jobs import FP8, cast
from ckpttool.engine.cuda.recipes import RECIPES, Recipe
from ckpttool.engine.cuda.slab import PART, Later
from ckpttool.engine.gather import Gatherer

_FEWEST = 1 << 14
"""Elements that are worth steps of their own."""
_MOVED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_USUAL = ("float16", "bfloat16", "float32")
_WIDE = (*_USUAL, "float64")
_TAKES: dict[type, tuple[tuple[str, ...], tuple[str, ...]]] = {
    Cast: (_WIDE, _WIDE),
    Mean: (_WIDE, _WIDE),
    Updated: (_USUAL, _USUAL),
    Quantised: (_USUAL, FP8),
    Fp4Codes: (_USUAL, ("uint8",)),
    Dequantised: (_WIDE + FP8, _WIDE),
    Repeated: (_USUAL, _USUAL),
}
"""The types of each formula's inputs, and of its results."""
Claim = Callable[[Iterable[Piece]], None]


def as_bits(data: Any, dtype: DType) -> Any:
    """Views a tensor as a type of the same width that every release of torch can copy."""
    return data.view(_MOVED_AS[dtype.itemsize])


def has_formula(origin: object) -> bool:
    if type(origin) not in _TAKES or not isinstance(origin, Computed):
        return False
    inputs, results = _TAKES[type(origin)]
    return origin.dtype.name in results and all(array.dtype.name in inputs for array in origin.parents)


def stored_order(piece: Piece) -> list[int]:
    """Returns the axes from the slowest to the fastest. An axis that repeats one value keeps its place."""
    moving = [axis for axis, size in enumerate(piece.box.shape) if size > 1 and piece.strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -piece.strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(len(piece.strides))]


class Lowering:
    def __init__(self, gatherer: Gatherer, batch: SlabBatch, claim: Claim = lambda pieces: None) -> None:
        """`claim` is shown what is about to be staged, and may refuse it by raising."""
        self._gatherer, self._batch, self._slab, self._claim = gatherer, batch, batch.slab, claim
        self.finite: list[Later] = []
        """Whether each result was finite. If not, the host must do the work: it alone reports an overflow, and devices
        differ in the bits of a NaN."""

    def piece(self, piece: Piece, dtype: DType, to: DType) -> Later:
        """Returns a piece of at most `PART` bytes as bits of the type `to`, in the shape of its box."""
        order = stored_order(piece)
        shape, strides = (tuple(own[axis] for axis in order) for own in (piece.box.shape, piece.strides))
        found = self._in_order(Piece(Box.whole(shape), piece.origin, piece.offset, strides), dtype, to)
        back = [order.index(axis) for axis in range(len(order))]
        return self._slab.later(lambda bits: bits.reshape(shape).permute(back), found)

    def staged(self, piece: Piece, dtype: DType) -> Later:
        """Returns the same, with all the work left to the host."""
        shape = piece.box.shape
        self._claim([piece])
        with self._batch.memory(dtype, piece.box.size) as values:
            self._gatherer.fill_piece(piece, dtype, values.view(dtype.bits).reshape(shape))
            return self._slab.later(lambda data: as_bits(data, dtype).view(shape), self._slab.on_device(values))

    def _in_order(self, piece: Piece, dtype: DType, to: DType) -> Later:
        origin, shape = piece.origin, piece.box.shape
        if isinstance(origin, Computed) and has_formula(origin):
            if box := origin.box_of(piece):
                return self._computed(origin, box, to)
            if is_row_major(shape, piece.strides):
                boxes = flat_boxes(origin.shape, piece.offset, piece.offset + piece.box.size)
                return self._slab.later(_joined, *(self._computed(origin, box, to) for box in boxes))
            axis = next(axis for axis, size in enumerate(shape) if size > 1)
            if (row := prod(shape[axis + 1 :])) >= _FEWEST:
                rows = (self._in_order(piece.narrowed(band), dtype, to) for band in bands(piece.box, row))
                return self._slab.later(_joined, *rows)
        return self._bits(self.staged(piece, dtype), dtype, to)

    def _computed(self, origin: Computed, box: Box, to: DType) -> Later:
        if type(origin) not in RECIPES:
            return self._bits(_UNFUSED[type(origin)](self, origin, box), origin.dtype, to)
        dtype = to if to.name in _TAKES[type(origin)][1] else origin.dtype
        whole = box.along(3, 0, origin.shape[3]) if isinstance(origin, Fp4Codes) else box
        wanted = box.relative_to(whole.start).slices

        def joined(*parts: Any) -> Any:
            return as_bits(_joined(*parts), dtype).view(whole.shape)[wanted]

        jobs = (self._job(recipe, dtype) for recipe in RECIPES[type(origin)](origin, whole))
        return self._bits(self._slab.later(joined, *jobs), dtype, to)

    def _job(self, recipe: Recipe, dtype: DType) -> Later:
        self._claim(piece for array, box, _ in recipe.inputs for piece in array.pieces(box))
        operands = ((self._flat(array, box), factor) for array, box, factor in (*recipe.inputs, *recipe.scales))
        data, finite = self._batch.compute(recipe.formula, recipe.size, dtype, operands, recipe.numbers)
        self.finite.append(finite)
        return data

    def _flat(self, array: Array, box: Box) -> Values:
        with self._batch.memory(array.dtype, box.size) as values:
            self._gatherer.fill(array, box, values.reshape(box.shape))
            return values

    def _bits(self, found: Later, dtype: DType, to: DType) -> Later:
        if to is not dtype:
            old, new = getattr(torch, dtype.name), getattr(torch, to.name)
            found = self._checked(lambda values: cast(values.view(old), new), found)
        return self._slab.later(partial(as_bits, dtype=to), found)

    def _values(self, array: Array, box: Box, to: DType) -> Later:
        """Returns a box in its own shape, in the type `to`."""
        parts = [
            (band.relative_to(box.start).slices, self.piece(piece.narrowed(band), array.dtype, to))
            for piece in array.pieces(box)
            for band in bands(piece.box, PART // array.dtype.itemsize)
        ]
        places, dtype = [place for place, _ in parts], getattr(torch, to.name)

        def assembled(*found: Any) -> Any:
            if len(found) == 1:
                return found[0].view(dtype)
            whole = found[0].new_empty(box.shape)
            for place, bits in zip(places, found, strict=True):
                whole[place] = bits
            return whole.view(dtype)

        return self._slab.later(assembled, *(found for _, found in parts))

    def _checked(self, function: Callable[..., Any], *inputs: Later) -> Later:
        result = self._slab.later(function, *inputs)
        self.finite.append(self._slab.later(lambda values: values.isfinite().all(), result))
        return result

    def _cast(self, origin: Cast, box: Box) -> Later:
        """Leaves the rounding to a fused formula, if the values come from one."""
        (source,) = origin.inputs
        to = origin.dtype if any(type(piece.origin) in RECIPES for piece in source.pieces(box)) else source.dtype
        return self._bits(self._values(source, box, to), to, origin.dtype)

    def _dequantised(self, origin: Dequantised, box: Box) -> Later:
        inputs = (self._values(array, box, array.dtype) for array in origin.inputs)
        return self._checked(lambda codes, scales: codes.float() * scales, *inputs)

    def _repeated(self, origin: Repeated, box: Box) -> Later:
        cells = origin.cells_of(box)

        def blown_up(data: Any) -> Any:
            values = data.view(getattr(torch, origin.dtype.name)).view(cells.shape)
            for axis, step in enumerate(origin.block):
                at = torch.arange(box.start[axis], box.stop[axis], device=values.device)
                values = values.index_select(axis, at // step - cells.start[axis])
            return values

        return self._slab.later(blown_up, self._slab.on_device(self._flat(origin.sources[0], cells)))


def _joined(*parts: Any) -> Any:
    return parts[0].reshape(-1) if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])


_UNFUSED: dict[type, Callable[[Lowering, Any, Box], Later]] = {
    Cast: Lowering._cast,
    Dequantised: Lowering._dequantised,
    Repeated: Lowering._repeated,
}

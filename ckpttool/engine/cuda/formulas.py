"""Lowers a box of a lazy array to reads into a slab, and to steps on the device that give the host's bits.

The host packs exactly the elements that are needed, in the order in which they are stored. The device permutes them
and does the arithmetic, with one torch operation for each of NumPy's, so that nothing is rounded differently.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import torch

from ckpttool.core.arrays.boxes import Box, bands, flat_boxes, is_row_major
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.dtypes import DType, Values
from ckpttool.core.arrays.formulas import Compared, Dequantised, Mean, Quantised, Updated
from ckpttool.core.arrays.generated import Repeated
from ckpttool.core.arrays.lazy import Array, Computed, Piece
from ckpttool.engine.batches import Screened
from ckpttool.engine.cuda.batch import SlabBatch
from ckpttool.engine.cuda.slab import ALIGNMENT, HEADROOM, Later
from ckpttool.engine.gather import BAND, Gatherer

PART = HEADROOM // 2 - ALIGNMENT
"""Bytes of one array that are staged at once. Its counterpart may take as many."""
_FEWEST = 1 << 14
"""Elements that are worth steps of their own."""
_MOVED_AS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.complex128}
_WIDE = ("float16", "bfloat16", "float32", "float64")
FP8 = tuple(f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz") if hasattr(torch, f"float8_{name}"))


def as_bits(data: Any, dtype: DType) -> Any:
    """Views a tensor as a type of the same width that every release of torch can copy."""
    return data.view(_MOVED_AS[dtype.itemsize])


def has_formula(origin: object) -> bool:
    if type(origin) not in _FORMULAS or not isinstance(origin, Computed):
        return False
    names = _WIDE + FP8 if isinstance(origin, Quantised | Dequantised) else _WIDE
    return all(array.dtype.name in names for array in (origin, *origin.parents))


def stored_order(piece: Piece) -> list[int]:
    """Returns the axes from the slowest to the fastest. An axis that repeats one value keeps its place."""
    moving = [axis for axis, size in enumerate(piece.box.shape) if size > 1 and piece.strides[axis]]
    ordered = iter(sorted(moving, key=lambda axis: -piece.strides[axis]))
    return [next(ordered) if axis in moving else axis for axis in range(len(piece.strides))]


class Lowering:
    def __init__(self, gatherer: Gatherer, batch: SlabBatch) -> None:
        self._gatherer, self._batch, self._slab = gatherer, batch, batch.slab
        self.finite: list[Later] = []
        """Whether each result was finite. If not, the host must do the work: it alone reports an overflow, and devices
        differ in the bits of a NaN."""

    def piece(self, piece: Piece, dtype: DType) -> Later:
        """Returns a piece of at most `PART` bytes as bits, in the shape of its box."""
        order = stored_order(piece)
        shape, strides = (tuple(own[axis] for axis in order) for own in (piece.box.shape, piece.strides))
        found = self._in_order(Piece(Box.whole(shape), piece.origin, piece.offset, strides), dtype)
        back = [order.index(axis) for axis in range(len(order))]
        return self._slab.later(lambda bits: bits.reshape(shape).permute(back), found)

    def staged(self, piece: Piece, dtype: DType) -> Later:
        """Returns the same, with all the work left to the host."""
        shape = piece.box.shape
        with self._batch.memory(dtype, piece.box.size) as values:
            self._gatherer.fill_piece(piece, dtype, values.view(dtype.bits).reshape(shape))
            return self._slab.later(lambda data: as_bits(data, dtype).view(shape), self._slab.on_device(values))

    def copy_watched(self, piece: Piece, origin: Compared, out: Values) -> None:
        """Fills `out` on the host. Only the comparison needs the device, and no values come back from it."""
        for band in bands(piece.box, PART // max(array.dtype.itemsize for array in origin.inputs)):
            box = origin.box_of(piece.narrowed(band))
            assert box is not None  # a part of a box is a box
            values = self._compared(origin, box).view(out.dtype)
            out[band.relative_to(piece.box.start).slices] = values.reshape(band.shape)

    def _in_order(self, piece: Piece, dtype: DType) -> Later:
        origin, shape = piece.origin, piece.box.shape
        if isinstance(origin, Computed) and has_formula(origin):
            if box := origin.box_of(piece):
                return self._computed(origin, box)
            if is_row_major(shape, piece.strides):
                boxes = flat_boxes(origin.shape, piece.offset, piece.offset + piece.box.size)
                return self._slab.later(_joined, *(self._computed(origin, box) for box in boxes))
            axis = next(axis for axis, size in enumerate(shape) if size > 1)
            if (row := prod(shape[axis + 1 :])) >= _FEWEST:
                rows = (self._in_order(piece.narrowed(band), dtype) for band in bands(piece.box, row))
                return self._slab.later(_joined, *rows)
        return self.staged(piece, dtype)

    def _computed(self, origin: Computed, box: Box) -> Later:
        return self._slab.later(partial(as_bits, dtype=origin.dtype), _FORMULAS[type(origin)](self, origin, box))

    def _values(self, array: Array, box: Box) -> Later:
        """Returns a box in its own type and shape."""
        parts = [
            (band.relative_to(box.start).slices, self.piece(piece.narrowed(band), array.dtype))
            for piece in array.pieces(box)
            for band in bands(piece.box, PART // array.dtype.itemsize)
        ]
        places, dtype = [place for place, _ in parts], getattr(torch, array.dtype.name)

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

    def _inputs(self, origin: Computed, box: Box) -> list[Later]:
        return [self._values(array, box) for array in origin.inputs]

    def _cast(self, origin: Cast, box: Box) -> Later:
        dtype = getattr(torch, origin.dtype.name)
        by_way_of = torch.float64 if dtype is torch.float64 else torch.float32
        return self._checked(lambda values: values.to(by_way_of).to(dtype), *self._inputs(origin, box))

    def _mean(self, origin: Mean, box: Box) -> Later:
        total: list[Later] = []
        for array, share in zip(origin.sources, origin.shares, strict=True):
            total = [self._slab.later(partial(_add_share, share), self._values(array, box), *total)]
        # Given a Python number, CUDA would multiply by its reciprocal.
        return self._checked(lambda values: values / values.new_full((), sum(origin.shares)), *total)

    def _updated(self, origin: Updated, box: Box) -> Later:
        return self._checked(lambda weight, update: weight + update * float(origin.scale), *self._inputs(origin, box))

    def _quantised(self, origin: Quantised, box: Box) -> Later:
        def divided(values: Any, scales: Any) -> Any:
            return torch.where(scales != 0, values / scales, values).clamp(-origin.top, origin.top)

        found = self._checked(divided, *self._inputs(origin, box))
        return self._slab.later(lambda values: values.to(getattr(torch, origin.dtype.name)), found)

    def _dequantised(self, origin: Dequantised, box: Box) -> Later:
        return self._checked(lambda codes, scales: codes.float() * scales, *self._inputs(origin, box))

    def _repeated(self, origin: Repeated, box: Box) -> Later:
        first = tuple(start // step for start, step in zip(box.start, origin.block, strict=True))
        counts = ((stop - 1) // step - low + 1 for stop, step, low in zip(box.stop, origin.block, first, strict=True))

        def blown_up(values: Any) -> Any:
            for axis, step in enumerate(origin.block):
                at = torch.arange(box.start[axis], box.stop[axis], device=values.device)
                values = values.index_select(axis, at // step - first[axis])
            return values

        return self._slab.later(blown_up, self._values(origin.sources[0], Box(first, tuple(counts))))

    def _watched(self, origin: Compared, box: Box) -> Later:
        most = PART // max(array.dtype.itemsize for array in origin.inputs)
        parts = [self._slab.on_device(self._compared(origin, band)) for band in bands(box, most)]
        return self._slab.later(_joined, *parts)

    def _compared(self, origin: Compared, box: Box) -> Values:
        """Stages a box beside its counterpart, and returns its values. They are valid until the next loan."""

        def judge(values: Values, theirs: Values, found: Screened) -> None:
            origin.passed(len(values)) if found.agrees else origin.kernel(values, theirs)

        batch, (own, other) = self._batch, origin.inputs
        with batch.memory(own.dtype, box.size) as values, batch.memory(other.dtype, box.size) as theirs:
            self._gatherer.fill(own, box, values.reshape(box.shape))
            self._gatherer.fill(other, box, theirs.reshape(box.shape))
            for at in range(0, box.size, step := BAND // own.dtype.itemsize):
                a, b = values[at : at + step], theirs[at : at + step]
                batch.screen(a, (origin.counterpart, b), partial(judge, a, b))
            return values


def _joined(*parts: Any) -> Any:
    return parts[0].reshape(-1) if len(parts) == 1 else torch.cat([part.reshape(-1) for part in parts])


def _add_share(share: float, values: Any, total: Any = None) -> Any:
    return values.double() * share if total is None else total + values.double() * share


_FORMULAS: dict[type, Callable[[Lowering, Any, Box], Later]] = {
    Cast: Lowering._cast,
    Mean: Lowering._mean,
    Updated: Lowering._updated,
    Quantised: Lowering._quantised,
    Dequantised: Lowering._dequantised,
    Repeated: Lowering._repeated,
    Compared: Lowering._watched,
}

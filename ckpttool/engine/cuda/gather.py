"""Gathers on a device: raw runs go over as they lie in the file, and are strided, permuted and cast there."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch

from ckpttool.core.arrays.boxes import span
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType, Values
from ckpttool.core.arrays.lazy import Array, Piece
from ckpttool.engine.cuda.kernels import TorchKernels, as_bits
from ckpttool.engine.cuda.lane import Lanes
from ckpttool.engine.gather import WINDOW, Gatherer, Wanted
from ckpttool.engine.strided import readable_parts

_CAST_ON_DEVICE = (FLOAT32, FLOAT16, BFLOAT16)
_ALIGNMENT = 16


class TorchGatherer(Gatherer):
    def __init__(self, lanes: Lanes, summing: bool = True, shared_bytes: int = 0) -> None:
        super().__init__(summing)
        self._lanes, self.kernels = lanes, TorchKernels(lanes)
        # Kernels that exist only for NumPy, the check of a master among them, read their inputs on the host.
        self._host = Gatherer(summing, shared_bytes)
        self._host.ledger = self.ledger

    def fill_ranges(self, wanted: Sequence[Wanted]) -> None:
        lane, starts, size = self._lanes.mine, [], 0
        for _, _, out in wanted:
            starts.append(size)
            size += -(-out.nbytes // _ALIGNMENT) * _ALIGNMENT
        band = lane.empty(size)
        for (array, first, out), start in zip(wanted, starts, strict=True):
            self._queue_range(array, first, band[start : start + out.nbytes])
        landed = lane.download(band)
        for (_, _, out), start in zip(wanted, starts, strict=True):
            out.view("u1")[:] = landed[start : start + out.nbytes]

    def tensor(self, array: Array) -> Any:
        """Returns a whole array as a new tensor on the device. Host memory stays fixed."""
        lane = self._lanes.mine
        data = torch.empty(array.nbytes, dtype=torch.uint8, device=self._lanes.device)
        lane.streams.compute_after_caller()
        self._queue_range(array, 0, data)
        lane.finish()
        dtype = getattr(torch, array.dtype.name)
        return data.view(dtype).reshape(array.shape) if array.size else data.new_empty(array.shape, dtype=dtype)

    def _queue_range(self, array: Array, start: int, data: Any) -> None:
        itemsize, position = array.dtype.itemsize, 0
        for part, box in array.runs(start, start + len(data) // itemsize):
            out = as_bits(data[position : position + box.size * itemsize], itemsize).view(*box.shape, -1)
            for piece in part.pieces(box):
                for small in readable_parts(piece, itemsize, WINDOW):
                    self._queue(small, array.dtype, out[small.box.relative_to(box.start).slices])
            position += box.size * itemsize

    def _queue(self, piece: Piece, dtype: DType, out: Any) -> None:
        lane, origin = self._lanes.mine, piece.origin
        count = span(piece.box.shape, piece.strides)

        def scatter(data: Any) -> None:
            bits, words = as_bits(data, dtype.itemsize), out.shape[-1]
            out.copy_(bits.as_strided(out.shape, (*(stride * words for stride in piece.strides), 1)))

        if isinstance(origin, Cast) and (converted := self._cast(origin, piece.offset, count)) is not None:
            with lane.streams.on(lane.streams.compute):
                scatter(converted)
        else:
            lane.send(count * dtype.itemsize, partial(self._read_run, piece, dtype), scatter)

    def _read_run(self, piece: Piece, dtype: DType, host: Values) -> None:
        self._host.fill_span(piece, dtype, host.view(dtype.numpy))

    def _cast(self, origin: Cast, start: int, count: int) -> Any:
        """Returns None for what the host must do: it reports an overflow, and devices differ in a NaN's bits."""
        if not {origin.inputs[0].dtype, origin.dtype} <= set(_CAST_ON_DEVICE):
            return None
        source, lane = origin.inputs[0], self._lanes.mine
        data = lane.empty(count * source.dtype.itemsize)
        self._queue_range(source, start, data)
        lane.flush()
        with lane.streams.on(lane.streams.compute):
            values = data.view(getattr(torch, source.dtype.name)).float().to(getattr(torch, origin.dtype.name))
            return values.view(torch.uint8) if values.isfinite().all() else None

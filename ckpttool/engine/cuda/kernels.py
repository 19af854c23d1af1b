"""Runs the checks' passes over whole arrays, on a device."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from ckpttool.core.arrays.dtypes import Values, dtype_of
from ckpttool.engine.cuda.lane import Lanes
from ckpttool.engine.kernels import NOWHERE, Kernels, Sums

_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64, 16: torch.int64}


def as_bits(data: Any, itemsize: int) -> Any:
    """Views bytes as integers of an element's width, and each complex128 as two."""
    return data.view(_INTEGERS[itemsize])


class _Held(threading.local):
    address = 0
    data: Any = None


class TorchKernels(Kernels):
    def __init__(self, lanes: Lanes) -> None:
        self._lanes, self._held = lanes, _Held()

    @contextmanager
    def prefetched(self, window: Values) -> Iterator[None]:
        """Uploads a window, so that one transfer serves all the pieces in it."""
        self._held.address, self._held.data = window.ctypes.data, self._lanes.mine.upload(window)
        try:
            yield
        finally:
            self._held.data = None

    @contextmanager
    def _on_device(self, *arrays: Values) -> Iterator[list[Any]]:
        lane, held = self._lanes.mine, self._held
        with lane.streams.on(lane.streams.compute):
            found = []
            for array in arrays:
                start = array.ctypes.data - held.address
                if held.data is not None and 0 <= start <= len(held.data) - array.nbytes:
                    data = held.data[start : start + array.nbytes]
                    found.append(data.clone() if start % min(array.itemsize, 8) else data)
                else:
                    found.append(lane.upload(array.view(np.uint8)))
            yield found

    def _magnitudes(self, values: Values) -> tuple[int, int]:
        with self._on_device(values) as (data,):
            bits = as_bits(data, values.itemsize)
            sign = torch.iinfo(bits.dtype).min
            positive, negative = torch.stack([bits.max(), (bits ^ sign).max()]).tolist()
        return positive, negative

    def differing_bits(self, first: Values, second: Values) -> Values:
        if not len(first):
            return NOWHERE
        with self._on_device(first, second) as (a, b):
            return _positions((as_bits(a, first.itemsize) != as_bits(b, first.itemsize)).view(len(first), -1).any(1))

    def _doubtful(self, master: Values, weight: Values, scratch: Values) -> Values:
        if master.dtype != np.float32:
            return super()._doubtful(master, weight, scratch)
        with self._on_device(master, weight) as (masters, weights):
            rounded = masters.view(torch.float32).to(_torch_dtype(weight)).view(torch.uint8)
            return _positions(as_bits(rounded, weight.itemsize) != as_bits(weights, weight.itemsize))

    def sums(self, values: Values) -> Sums:
        if not dtype_of(values.dtype).is_float or values.itemsize == 1:
            return super().sums(values)
        with self._on_device(values) as (data,):
            wide = data.view(_torch_dtype(values)).double()
            squares, low, high, zeros = torch.stack(
                [wide.square().sum(), wide.min(), wide.max(), (wide == 0).sum()]
            ).tolist()
        return Sums(squares, low, high, int(zeros))


def _torch_dtype(values: Values) -> Any:
    return getattr(torch, dtype_of(values.dtype).name)


def _positions(mask: Any) -> Values:
    positions: Values = mask.nonzero().view(-1).cpu().numpy()
    return positions

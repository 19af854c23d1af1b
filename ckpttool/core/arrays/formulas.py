"""Defines the computed arrays whose arithmetic a device can repeat to the bit. It tells them by their classes."""

from __future__ import annotations

from collections.abc import Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.casting import cast_into
from ckpttool.core.arrays.dtypes import FLOAT32, FLOAT64, DType, Values
from ckpttool.core.arrays.generated import Repeated
from ckpttool.core.arrays.lazy import Array, Computed, Generated, Read


class Mean(Generated):
    """A weighted mean in float64, summed in the order of the sources."""

    __slots__ = ("shares",)

    def __init__(self, arrays: Sequence[Array], shares: Sequence[float]) -> None:
        super().__init__(FLOAT64, arrays[-1].shape, partial(_mean, arrays, shares), *arrays)
        self.shares = shares


def _mean(arrays: Sequence[Array], shares: Sequence[float], out: Values, box: Box, read: Read) -> None:
    """Reads one source at a time, so that memory does not grow with their number."""
    out[...] = -0.0
    with np.errstate(all="ignore"):
        for array, share in zip(arrays, shares, strict=True):
            out += share * read(array, box).astype(np.float64)
        out /= sum(shares)


class Updated(Computed):
    """`weight + update * scale`. The update is float32, and is rounded once it has been scaled."""

    __slots__ = ("scale",)

    def __init__(self, weight: Array, update: Array, scale: float) -> None:
        self.scale = np.float32(scale)
        super().__init__(weight.dtype, partial(_add_scaled, self.scale), weight, update)


def _add_scaled(scale: np.float32, out: Values, weight: Values, update: Values) -> None:
    with np.errstate(all="ignore"):
        np.add(weight, update * scale, out=out)


class Quantised(Computed):
    """The FP8 codes of float32 values under their scales. `top` is the type's largest value."""

    __slots__ = ("scales", "top")

    def __init__(self, dtype: DType, top: float, values: Array, scales: Repeated) -> None:
        super().__init__(dtype, partial(_divide, top), values, scales)
        self.top, self.scales = top, scales


def _divide(top: float, out: Values, values: Values, scales: Values) -> None:
    with np.errstate(all="ignore"):
        cast_into(out, np.clip(np.divide(values, scales, out=values.copy(), where=scales != 0), -top, top))


class Dequantised(Computed):
    """The float32 values of FP8 codes under their scales."""

    __slots__ = ()

    def __init__(self, codes: Array, scales: Array) -> None:
        table = np.arange(256, dtype=np.uint8).view(codes.dtype.numpy).astype(np.float32)
        super().__init__(FLOAT32, partial(_multiply, table), codes, scales)


def _multiply(table: Values, out: Values, codes: Values, scales: Values) -> None:
    with np.errstate(all="ignore"):
        np.multiply(table.take(codes.view(np.uint8)), scales, out=out)


class Relation(IntEnum):
    """What holds between each element of an array and that of its counterpart, in a healthy checkpoint."""

    NONE = 0
    SAME_BITS = 1
    ROUNDS_TO = 2
    BOUNDS = 3
    """The counterpart's magnitude is at most a limit times the root of the element."""


class Counterpart(NamedTuple):
    key: str
    array: Array
    relation: Relation
    limit: float = 0.0

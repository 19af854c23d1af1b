"""Implements the checks' array kernels on NumPy. All take flat arrays in host memory.

They work on bits where they can, since NumPy has no fast arithmetic for 16-bit floats.
"""

from __future__ import annotations

import math
import struct
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from ckpttool.core.arrays.casting import cast_into
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, Values, dtype_of

NOWHERE = np.empty(0, np.intp)
_UNSIGNED, _SIGNED = ({width: np.dtype(f"<{kind}{width}") for width in (2, 4, 8)} for kind in "ui")
_INFINITY, _MINUS_INFINITY, _SAMPLE = 0x7F80_0000, -0x80_0000, 256
_LEAST_GAP = 2.0**-25
"""A float32 is further than this share of itself from any other."""
_WIDENED_AT_ONCE = 1 << 17
LANES = 1024
"""Squares are summed down this many columns, row by row. A device can keep to that order, and so get the same bits."""
Tolerance = tuple[float, float] | None
"""(atol, rtol)"""


class Extremes(NamedTuple):
    largest: float
    """The largest magnitude; NaN if there is a NaN."""
    negative: bool
    """Whether any value is below zero."""

    @staticmethod
    def of(positive: int, negative: int, dtype: np.dtype[Any]) -> Extremes:
        """Takes the bits of the largest positive and of the largest negative magnitude."""
        return Extremes(_as_float(max(positive, negative, 0), dtype), negative > 0)

    @property
    def finite(self) -> bool:
        return math.isfinite(self.largest)


class Ratio(NamedTuple):
    largest: np.float32
    """The largest `mean ** 2 / square`, or 1 if that is more."""
    is_of_all: bool
    """None is negative or NaN."""
    ceiling: float | None = None
    """All squares lie between zero and this, if that has shown on the way."""


class Sums(NamedTuple):
    squares: float
    low: float
    high: float
    zeros: int

    @staticmethod
    def of(lanes: Values, low: float, high: float, zeros: float) -> Sums:
        """Adding zero drops the sign of -0.0, which would depend on the order of the comparisons."""
        return Sums(float(lanes.sum()), float(low) + 0.0, float(high) + 0.0, int(zeros))


class Deviation(NamedTuple):
    elements: int
    """How many differ by more than the tolerance."""
    largest: float
    relative: float
    """The largest difference relative to the second value."""

    def joined(self, other: Deviation) -> Deviation:
        return Deviation(self.elements + other.elements, *map(max, self[1:], other[1:]))


class Kernels:
    """These decide every finding. A device only tells where they need not look."""

    def extremes(self, values: Values) -> Extremes:
        """Measures a non-empty array. Floats order as their bits do, so two integer maxima tell everything."""
        if values.dtype.kind == "c":
            values = values.view(values.real.dtype)
        elif values.itemsize == 1:  # the float8 types each spell NaN in their own way
            values = values.astype(np.float32)
        return Extremes.of(*self._magnitudes(values), values.dtype)

    def _magnitudes(self, values: Values) -> tuple[int, int]:
        """Returns the bits of the largest positive and negative magnitude; below zero where there is none."""
        width = values.itemsize
        highest, sign = int(np.maximum.reduce(values.view(_UNSIGNED[width]))), 1 << (8 * width - 1)
        return highest if highest < sign else int(np.maximum.reduce(values.view(_SIGNED[width]))), highest - sign

    def differing_bits(self, first: Values, second: Values) -> Values:
        """Returns the positions at which two arrays of one dtype differ."""
        bits = dtype_of(first.dtype).bits
        unequal = first.view(bits) != second.view(bits)
        return np.flatnonzero(unequal) if unequal.any() else NOWHERE

    def not_rounding_to(self, master: Values, weight: Values, scratch: Values) -> Values:
        """Returns the positions where the master, rounded to nearest even, is not the weight. NaN rounds to any NaN.

        `scratch` has the master's dtype and length.
        """
        if not len(at := self._doubtful(master, weight, scratch)):
            return NOWHERE
        cast_into(rounded := np.empty(len(at), weight.dtype), master[at])
        if not len(at := at[NUMPY.differing_bits(rounded, weight[at])]):
            return NOWHERE
        with np.errstate(invalid="ignore"):
            wrong: Values = at[~(np.isnan(master[at].astype(np.float64)) & np.isnan(weight[at].astype(np.float64)))]
        return wrong

    def _doubtful(self, master: Values, weight: Values, scratch: Values) -> Values:
        """Returns a superset of those positions. In float32's bits, a master is within half a step of its weight."""
        if master.dtype != np.float32 or weight.dtype not in (BFLOAT16.numpy, FLOAT16.numpy):
            cast_into(rounded := scratch.view(weight.dtype)[: len(weight)], master)
            return self.differing_bits(rounded, weight)
        is_half = weight.dtype == np.float16
        dropped, rebias = (13, (127 - 15) << 23) if is_half else (16, 0)
        gap, half_step = scratch.view(np.uint32), 1 << (dropped - 1)
        np.copyto(gap.view(np.int32), weight.view(np.int16))
        gap <<= np.uint32(dropped)
        if is_half:
            gap &= np.uint32(0x8FFF_FFFF)
        np.subtract(master.view(np.uint32), gap, out=gap)
        gap += np.uint32((half_step - 1 - rebias) % (1 << 32))
        doubtful = gap >= np.uint32(2 * half_step - 1)
        if is_half:  # the argument holds for neither end of float16's range: subnormals, infinity and NaN
            exponent = np.add(weight.view(np.uint16), np.uint16(0x0400), out=gap.view(np.uint16)[: len(weight)])
            exponent &= np.uint16(0x7800)
            doubtful |= exponent == 0
        elif math.isnan(master.max(initial=0)):  # a NaN's bits may lie next to those of infinity, or of zero
            doubtful |= np.isnan(master)
        return doubtful.nonzero()[0]

    def large_ratios(self, means: Values, squares: Values, limit: float, scratch: Values) -> Values:
        """Returns the positions where a mean may exceed `limit` times the root of its square. `scratch` is float32."""
        with np.errstate(all="ignore"):
            np.divide(_squared(means, scratch), squares, out=scratch, dtype=np.float32)
            return np.flatnonzero(scratch > limit**2) if np.fmax.reduce(scratch) > limit**2 else NOWHERE

    def largest_ratio(self, means: Values, squares: Values, scratch: Values) -> Ratio:
        with np.errstate(all="ignore"):
            ratios = _squared(means, scratch)
            # After its first steps a run has few ratios above 1, and only those are worth a division.
            if (ratios[:_SAMPLE] <= squares[:_SAMPLE]).all():
                gaps = np.subtract(ratios, squares, out=ratios, dtype=np.float32)
                # As integers, negative floats come first, and in the order of their magnitudes.
                if (last := np.maximum.reduce(gaps.view(np.int32))) < _MINUS_INFINITY:
                    return Ratio(np.float32(1), True, ceiling=-float(last.view(np.float32)) / _LEAST_GAP)
                if last <= 0 and np.maximum.reduce(gaps) <= 0:
                    return Ratio(np.float32(1), True)
                at = np.flatnonzero(~(gaps <= 0))
                ratios, squares = _squared(means[at], scratch[: len(at)]), squares[at]
            np.divide(ratios, squares, out=ratios, dtype=np.float32)
            if (highest := np.maximum.reduce(ratios.view(np.uint32))) <= _INFINITY:
                return Ratio(max(highest.view(np.float32), np.float32(1)), True)
            return Ratio(np.fmax.reduce(ratios, initial=1), False)

    def sums(self, values: Values) -> Sums:
        """Sums up a non-empty array, or its magnitudes if it is complex."""
        with np.errstate(all="ignore"):
            wide = np.abs(_widened(values)) if values.dtype.kind == "c" else _widened(values)
            low, high, zeros = wide.min(), wide.max(), int(np.count_nonzero(wide == 0))
            squares, rest = np.square(wide, out=wide), len(wide) % LANES
            lanes = squares[: len(wide) - rest].reshape(-1, LANES).sum(axis=0)
            lanes[:rest] += squares[len(wide) - rest :]
            return Sums.of(lanes, low, high, zeros)

    def deviation(self, first: Values, second: Values, tolerance: Tolerance) -> Deviation:
        """Compares two arrays. With one dtype and no tolerance, bits count: 0.0 is not -0.0, and NaN can be NaN."""
        if first.dtype == second.dtype:
            at = self.differing_bits(first, second)
            first, second = first[at], second[at]
        parts = (slice(start, start + _WIDENED_AT_ONCE) for start in range(0, len(first), _WIDENED_AT_ONCE))
        found = (_deviation(first[part], second[part], tolerance) for part in parts)
        return reduce(Deviation.joined, found, Deviation(0, 0.0, 0.0))


def _squared(values: Values, out: Values) -> Values:
    """For float32, `square` takes half as long again as `multiply`. That would convert any other type twice."""
    if values.dtype == np.float32:
        np.multiply(values, values, out=out)
    else:
        np.square(values, out=out, dtype=np.float32)
    return out


def _as_float(bits: int, dtype: np.dtype[Any]) -> float:
    """Reads a float's bits. Unlike NumPy, `struct` does not warn of a signalling NaN."""
    code, below = ("f", bytes(2)) if dtype == BFLOAT16.numpy else (dtype.char, b"")
    return float(struct.unpack(f"<{code}", below + bits.to_bytes(dtype.itemsize, "little"))[0])


def _deviation(first: Values, second: Values, tolerance: Tolerance) -> Deviation:
    """Compares one part. If the arrays have one dtype, they are known to differ in every element."""
    same_type = first.dtype == second.dtype
    with np.errstate(all="ignore"):
        a, b = _widened(first), _widened(second)
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))
        if same_type and first.dtype.kind in "iu":  # float64 cannot tell large integers apart
            gap = np.maximum(gap, 1.0)
        gap[np.isnan(gap)] = np.inf
        relative = np.nan_to_num(np.where(gap > 0, gap / np.abs(b), 0.0), nan=np.inf, posinf=np.inf)
        atol, rtol = tolerance or (0.0, 0.0)
        beyond = np.isinf(gap) | (gap > atol + rtol * np.abs(b))
    elements = len(first) if same_type and tolerance is None else int(beyond.sum())
    return Deviation(elements, float(gap.max()), float(relative.max()))


def _widened(values: Values) -> Values:
    return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


NUMPY = Kernels()

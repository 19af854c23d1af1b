"""The array kernels of the checks. They work on bits where they can: NumPy has no fast arithmetic for 16-bit floats."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ckpttool.shards.casting import cast_into
from ckpttool.shards.dtypes import Values, dtype_of

_NONE = np.empty(0, np.intp)


class Extremes(NamedTuple):
    largest: float
    """The largest magnitude; NaN if there is a NaN."""
    negative: bool
    """Whether any value is below zero."""

    @property
    def finite(self) -> bool:
        return math.isfinite(self.largest)


def extremes(values: Values) -> Extremes:
    """Of a flat, non-empty array. Floats order as their bits do, so two integer maxima tell everything."""
    if values.dtype.kind == "c":
        values = values.view(values.real.dtype)
    elif values.itemsize == 1:  # the float8 types each spell NaN in their own way
        values = values.astype(np.float32)
    width = values.itemsize
    sign = 1 << (8 * width - 1)
    positive, negative = int(values.view(f"<i{width}").max()), int(values.view(f"<u{width}").max()) - sign
    largest = np.array(max(positive, negative, 0), f"<u{width}").view(values.dtype)
    with np.errstate(invalid="ignore"):
        return Extremes(float(largest), negative > 0)


def differing_bits(first: Values, second: Values) -> Values:
    """Positions at which two flat arrays of one dtype differ."""
    bits = dtype_of(first.dtype).bits
    unequal = first.view(bits) != second.view(bits)
    return np.flatnonzero(unequal) if unequal.any() else _NONE


def not_rounding_to(master: Values, weight: Values, scratch: Values) -> Values:
    """Positions at which the master, rounded to nearest even, is not the weight. NaN rounds to any NaN."""
    cast_into(scratch, master)
    at = differing_bits(scratch, weight)
    if not len(at):
        return at
    with np.errstate(invalid="ignore"):
        unequal: Values = at[~(np.isnan(master[at]) & np.isnan(weight[at].astype(np.float32)))]
    return unequal


def widened(values: Values) -> Values:
    with np.errstate(all="ignore"):
        return values.astype(np.complex128 if values.dtype.kind == "c" else np.float64)


class Deviation(NamedTuple):
    elements: int
    """Elements that differ by more than the tolerance."""
    largest: float
    relative: float
    """The largest difference relative to the second value."""


def deviation(first: Values, second: Values, tolerance: tuple[float, float] | None) -> Deviation:
    """With no (atol, rtol), arrays of one dtype must have the same bits; so 0.0 is not -0.0, and NaN can equal NaN."""
    same_type = first.dtype == second.dtype
    if same_type:
        at = differing_bits(first, second)
        first, second = first[at], second[at]
    if not len(first):
        return Deviation(0, 0.0, 0.0)
    a, b = widened(first), widened(second)
    with np.errstate(all="ignore"):
        gap = np.where((a == b) | (np.isnan(a) & np.isnan(b)), 0.0, np.abs(a - b))
        if same_type and first.dtype.kind in "iu":  # float64 cannot tell large integers apart
            gap = np.maximum(gap, 1.0)
        gap[np.isnan(gap)] = np.inf
        relative = np.nan_to_num(np.where(gap > 0, gap / np.abs(b), 0.0), nan=np.inf, posinf=np.inf)
        atol, rtol = tolerance or (0.0, 0.0)
        beyond = np.isinf(gap) | (gap > atol + rtol * np.abs(b))
    count = len(first) if same_type and tolerance is None else int(beyond.sum())
    return Deviation(count, float(gap.max()), float(relative.max()))

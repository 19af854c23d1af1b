"""Encodes `[experts, in, out]` in MXFP4, where 32 values of four bits share a power of two.

Values that MXFP4 can hold stay as they are. `key` names the weight in an error.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape, bands
from ckpttool.core.arrays.dtypes import UINT8, Values
from ckpttool.core.arrays.lazy import Array, Generated, Read
from ckpttool.core.errors import UsageError

GROUP, BIAS, _GROUPS_AT_ONCE = 32, 127, 4096
MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
MIDPOINTS = (MAGNITUDES[:-1] + MAGNITUDES[1:]) / 2


class Fp4Codes(Generated):
    """The bytes `[experts, out, in / 32, 16]`, with the earlier value in the low bits. A device can repeat them."""

    __slots__ = ()

    def __init__(self, weight: Array, key: str) -> None:
        super().__init__(UINT8, (*_grid(weight), GROUP // 2), partial(_encode, weight, key, _codes), weight)


def fp4_scales(weight: Array, key: str) -> Array:
    """Returns the biased exponents `[experts, out, in / 32]`."""
    return Generated(UINT8, _grid(weight), partial(_encode, weight, key, lambda v: _exponents(v) + BIAS), weight)


def source_of(groups: Box) -> Box:
    (expert, row, first), (experts, rows, count) = groups
    return Box((expert, first * GROUP, row), (experts, count * GROUP, rows))


def _grid(weight: Array) -> Shape:
    experts, length, rows = weight.shape
    return experts, rows, length // GROUP


def _encode(weight: Array, key: str, encode: Callable[[Values], Values], out: Values, box: Box, read: Read) -> None:
    groups = Box(box.start[:3], box.shape[:3])
    # The source is transposed, so it is read in large parts, and worked on in small ones.
    for part in bands(groups, 32 * _GROUPS_AT_ONCE):
        values = read(weight, source_of(part)).transpose(0, 2, 1).reshape(*part.shape, GROUP)
        for band in bands(part, _GROUPS_AT_ONCE):
            wide = values[band.relative_to(part.start).slices].astype(np.float32)
            if not np.isfinite(wide).all():
                raise UsageError(f"{key} has NaN or infinity, which MXFP4 cannot hold")
            out[band.relative_to(groups.start).slices] = encode(wide)[(slice(None),) * 3 + box.slices[3:]]


def _exponents(values: Values) -> Values:
    """Returns for each group the least exponent under which no value is above 6, which is 0.75 * 2**3."""
    fraction, exponent = np.frexp(np.abs(values).max(axis=-1))
    return np.clip(np.where(fraction == 0, -BIAS, exponent - 3 + (fraction > 0.75)), -BIAS, BIAS)


def _codes(values: Values) -> Values:
    """Rounds to the nearest value, and from a midpoint to the even code."""
    scaled = np.abs(values) * np.ldexp(np.float32(1), -_exponents(values))[..., None]
    codes = np.signbit(values).view(np.uint8) << 3
    for code, midpoint in enumerate(MIDPOINTS):
        codes += scaled >= midpoint if code % 2 else scaled > midpoint
    packed: Values = codes[..., 0::2] | codes[..., 1::2] << 4
    return packed

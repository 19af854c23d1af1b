"""Reads torchao's low-bit optimizer state: tensor subclasses that hold codes, and a scale for each block of them.

They are read as the values that they stand for. A DCP index describes them so too, with a float's dtype and shape.
"""

from __future__ import annotations

from functools import partial
from math import prod
from typing import Any

import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, DType, Values
from ckpttool.core.arrays.lazy import Array, Generated, Read
from ckpttool.core.arrays.reshaping import flatten, reshape

CODES_IN_A_BYTE = {"OptimState8bit": 1, "OptimStateFp8": 1, "OptimState4bit": 2}


class Dequantised(Generated):
    __slots__ = ()


def dequantised(kind: str, dtype: DType, shape: Shape, attributes: dict[str, Any]) -> Array | None:
    """Returns the values, or None unless the attributes are those that torchao's class of this name has."""
    codes, scale, table = (attributes.get(name) for name in ("codes", "scale", "qmap"))
    size, in_a_byte = prod(shape), CODES_IN_A_BYTE[kind]
    if not (isinstance(codes, Array) and isinstance(scale, Array) and dtype.is_float and scale.dtype.is_float):
        return None
    if not size or not scale.size or codes.size * in_a_byte != size or size % scale.size:
        return None
    is_lookup = isinstance(table, Array) and codes.dtype is UINT8 and table.shape == (2 ** (8 // in_a_byte),)
    if not (is_lookup or (table is None and codes.dtype.is_float and in_a_byte == 1)):
        return None
    sources = [flatten(codes), flatten(scale), *([table] if table else [])]
    values = Dequantised(FLOAT32, (size,), partial(_values, size, sources), *sources)
    return reshape(cast(values, dtype), shape)


def is_quantised(array: Array) -> bool:
    """Tells by the first element, so that one chunk is opened at most."""
    if not array.size:
        return False
    origin = next(array.pieces(Box.whole((1,) * len(array.shape)))).origin
    return any(isinstance(made, Dequantised) for made in (origin, *getattr(origin, "inputs", ())))


def _values(size: int, sources: list[Array], out: Values, box: Box, read: Read) -> None:
    codes, scale, *table = sources
    (start,), (stop,) = box.start, box.stop

    def covering(array: Array) -> tuple[Values, int]:
        """Returns the part of an array that stands for the box, and how many values lie before the box in it."""
        each = size // array.size
        return read(array, Box((start // each,), ((stop - 1) // each + 1 - start // each,))), start % each

    values, skipped = covering(codes)
    if codes.size < size:  # the high half of a byte comes first
        values = np.stack([values >> 4, values & 15], -1).ravel()
    values = values[skipped : skipped + len(out)]
    values = read(table[0], table[0].box).take(values) if table else values
    scales, skipped = covering(scale)
    factors = scales.take((np.arange(len(out)) + skipped) // (size // scale.size))
    with np.errstate(all="ignore"):
        np.multiply(values.astype(np.float32), factors.astype(np.float32), out=out)

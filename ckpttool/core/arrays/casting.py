"""Changes the dtype of arrays, and rounds as torch does."""

from __future__ import annotations

import numpy as np

from ckpttool.core.arrays.dtypes import DType, Values
from ckpttool.core.arrays.lazy import Array, Computed


class Cast(Computed):
    """This array's kernel gives what `cast_into` gives wherever that is finite, so a device may do that part."""

    __slots__ = ()


def cast_into(out: Values, values: Values) -> None:
    """Rounds to nearest even. Like torch, it reaches a type narrower than float32 by way of float32."""
    with np.errstate(all="ignore"):
        if out.itemsize < 4 and values.dtype != np.float32:
            values = values.astype(np.float32)
        np.copyto(out, values, casting="unsafe")


def cast(array: Array, dtype: DType) -> Array:
    return array if array.dtype is dtype else Cast(dtype, cast_into, array)

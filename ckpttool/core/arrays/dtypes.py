"""Defines the element types, under torch's names."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from ckpttool.core.errors import UnsupportedError

Values = NDArray[Any]


@dataclass(frozen=True, eq=False, repr=False)
class DType:
    """One instance exists for each type, so `is` and `==` agree."""

    name: str
    numpy: np.dtype[Any]
    itemsize: int
    is_float: bool

    @cached_property
    def bits(self) -> np.dtype[Any]:
        """Returns a type of the same width under which equality means the same bits."""
        return np.dtype(f"<u{self.itemsize}" if self.itemsize <= 8 else f"V{self.itemsize}")

    def __repr__(self) -> str:
        return self.name


def _define(name: str) -> DType:
    numpy = np.dtype(getattr(ml_dtypes, name, name))
    return DType(name, numpy, numpy.itemsize, "float" in name)


_NAMES = (
    "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64 complex64 complex128 "
    "float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu"
)
DTYPES = {name: _define(name) for name in _NAMES.split()}
_BY_NUMPY = {dtype.numpy: dtype for dtype in DTYPES.values()}

UINT8, INT16 = DTYPES["uint8"], DTYPES["int16"]
FLOAT16, BFLOAT16, FLOAT32, FLOAT64 = DTYPES["float16"], DTYPES["bfloat16"], DTYPES["float32"], DTYPES["float64"]

_SPELLINGS = {
    "bf16": "bfloat16",
    "bfloat": "bfloat16",
    "fp16": "float16",
    "f16": "float16",
    "half": "float16",
    "fp32": "float32",
    "f32": "float32",
    "float": "float32",
    "fp64": "float64",
    "f64": "float64",
    "double": "float64",
}


def dtype_named(name: str) -> DType:
    """Accepts `bfloat16`, `torch.bfloat16` and `bf16` alike."""
    plain = name.strip().lower().removeprefix("torch.")
    try:
        return DTYPES[_SPELLINGS.get(plain, plain)]
    except KeyError:
        raise UnsupportedError(f"unknown dtype {name!r}; the usual ones are bf16, fp16 and fp32") from None


def dtype_of(numpy: np.dtype[Any]) -> DType:
    try:
        return _BY_NUMPY[numpy]
    except KeyError:
        raise UnsupportedError(f"unknown dtype {numpy}") from None

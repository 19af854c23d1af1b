"""Reads NumPy's numbers from a pickle, which a job saves when it counts or schedules with NumPy."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ckpttool.containers.pickle.inert import Inert

_MAKER = re.compile(r"numpy\._?core\.multiarray\.(scalar|_reconstruct)")
_NUMERIC = re.compile(r"[iu][1248]|f[248]|b1")


def unboxed(value: Any) -> Any:
    """Turns a pickled NumPy scalar, or array of no axes, into a Python number. Anything else is returned as it is."""
    array = numpy_array(value) if isinstance(value, Inert) else None
    return value if array is None or array.shape else array.item()


def numpy_array(value: Any) -> np.ndarray[Any, Any] | None:
    """Returns the values of a pickled NumPy array or scalar of numbers, and None for anything else."""
    if not isinstance(value, Inert) or not (maker := _MAKER.fullmatch(repr(value.origin))):
        return None
    try:
        shape, dtype, by_column, data = (
            ((), value.args[0], False, value.args[1]) if maker[1] == "scalar" else value.state[1:]
        )
        if not _NUMERIC.fullmatch(dtype.args[0]):
            return None
        flat = np.frombuffer(data, (">" if dtype.state[1] == ">" else "<") + dtype.args[0])
        return flat.reshape(shape, order="F" if by_column else "C")
    except (LookupError, TypeError, ValueError, AttributeError):
        return None

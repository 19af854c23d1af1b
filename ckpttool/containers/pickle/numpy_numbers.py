"""NumPy's numbers in a pickle, which a job saves when it counts or schedules with NumPy."""

from __future__ import annotations

import re
from typing import Any

import numpy as np

from ckpttool.containers.pickle.inert import Inert

_MAKER = re.compile(r"numpy\._?core\.multiarray\.(scalar|_reconstruct)")
_NUMERIC = re.compile(r"[iu][1248]|f[248]|b1")


def unboxed(value: Any) -> Any:
    """A pickled NumPy scalar, or array of no axes, as a Python number. Anything else is returned as it is."""
    if not isinstance(value, Inert) or not (maker := _MAKER.fullmatch(repr(value.origin))):
        return value
    try:
        shape = () if maker[1] == "scalar" else value.state[1]
        dtype, data = value.args if maker[1] == "scalar" else (value.state[2], value.state[4])
        if shape != () or not _NUMERIC.fullmatch(dtype.args[0]):
            return value
        return np.frombuffer(data, (">" if dtype.state[1] == ">" else "<") + dtype.args[0]).item()
    except (LookupError, TypeError, ValueError, AttributeError):
        return value

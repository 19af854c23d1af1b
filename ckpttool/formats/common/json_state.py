"""Spells a scheduler's or a generator's state as JSON, and reads it back with its types.

A value that JSON lacks becomes an object with one key: `$tuple`, `$dict`, `$bytes` or `$array`.
"""

from __future__ import annotations

from base64 import b64decode, b64encode
from collections.abc import Mapping
from typing import Any

from ckpttool.containers.pickle.numpy_numbers import numpy_array, unboxed
from ckpttool.core.arrays.dtypes import DTYPES, dtype_of
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.core.errors import UnsupportedError
from ckpttool.engine.fetch import fetch


def to_json(value: Any) -> Any:
    """Raises `UnsupportedError` for a pickled object, which only its own code could rebuild."""
    value = unboxed(value)
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes):
        return {"$bytes": b64encode(value).decode()}
    if isinstance(value, list | tuple):
        members = [to_json(member) for member in value]
        return members if isinstance(value, list) else {"$tuple": members}
    if isinstance(value, Mapping):
        if all(isinstance(key, str) and not key.startswith("$") for key in value):
            return {key: to_json(member) for key, member in value.items()}
        return {"$dict": [[to_json(key), to_json(member)] for key, member in value.items()]}
    if (values := fetch(value) if isinstance(value, Array) else numpy_array(value)) is None:
        raise UnsupportedError(f"it holds a pickled object, {value!r:.60}")
    return {"$array": [dtype_of(values.dtype).name, list(values.shape), b64encode(values.tobytes()).decode()]}


def from_json(value: Any) -> Any:
    match value:
        case {"$bytes": text}:
            return b64decode(text, validate=True)
        case {"$tuple": members}:
            return tuple(map(from_json, members))
        case {"$dict": pairs}:
            return {from_json(key): from_json(member) for key, member in pairs}
        case {"$array": [dtype, shape, text]}:
            data = InMemory(b64decode(text, validate=True))
            return Stored(DTYPES[dtype], shape, Record(data, 0, data.size))
        case dict():
            return {key: from_json(member) for key, member in value.items()}
        case list():
            return list(map(from_json, value))
    return value

"""Turns what was unpickled inertly into the objects that a job expects. Only those of one short table are made."""

from __future__ import annotations

import collections
import io
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from ckpttool.containers.pickle.inert import Global, Inert, Size
from ckpttool.containers.pickle.numpy_numbers import numpy_array
from ckpttool.containers.pickle.read import Builder
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UnsupportedError, unless_malformed
from ckpttool.engine.fetch import fetch


def _stream(saved: Inert) -> io.BytesIO:
    stream = io.BytesIO(saved.state[0])
    stream.seek(saved.state[1])
    return stream


_MAKERS: dict[str, Callable[[Inert], Any]] = {
    "_io.BytesIO": _stream,
    "builtins.bytearray": lambda saved: bytearray(*(data + b"" for data in saved.args)),  # never a length
    "builtins.complex": lambda saved: complex(*saved.args),
    "collections.Counter": lambda saved: collections.Counter(dict(*_alive(saved.args))),
    "collections.deque": lambda saved: collections.deque(_alive(saved.items), *saved.args[1:]),
    "torch.device": lambda saved: torch.device(*saved.args),
}


class _Unmade(Exception):
    """It has the name of a class or a function that is not in the table."""


def alive(key: str, value: Any) -> Any:
    try:
        with unless_malformed(f"{key} has a value that cannot be rebuilt"):
            return _alive(value)
    except _Unmade as error:
        raise UnsupportedError(
            f"{key} holds a pickled {error}, and no code of a checkpoint is run; take that key out of the state dict"
        ) from None


def _alive(value: Any) -> Any:
    if isinstance(value, Array):
        data = torch.tensor(np.ascontiguousarray(fetch(value)).reshape(-1).view(np.uint8))
        dtype = getattr(torch, value.dtype.name)
        return data.view(dtype).reshape(value.shape) if value.size else torch.empty(value.shape, dtype=dtype)
    if isinstance(value, Inert):
        return _made(value)
    if isinstance(value, Global | Builder):
        if isinstance(value, Global) and value.module == "torch" and type(vars(torch).get(value.name)) is torch.dtype:
            return getattr(torch, value.name)
        raise _Unmade(value if isinstance(value, Global) else ".".join(value.name))
    if isinstance(value, Size):
        return torch.Size(value)
    if isinstance(value, Mapping):
        kind = collections.OrderedDict if isinstance(value, collections.OrderedDict) else dict
        return kind((_alive(key), _alive(inner)) for key, inner in value.items())
    plain = next((kind for kind in (list, tuple, set, frozenset) if isinstance(value, kind)), None)
    return plain(map(_alive, value)) if plain else value


def _made(saved: Inert) -> Any:
    name = repr(saved.origin).replace("__builtin__", "builtins")
    if (array := numpy_array(saved)) is not None:
        return array[()] if name.endswith("scalar") else array.copy()
    if name not in _MAKERS:
        raise _Unmade(name)
    return _MAKERS[name](saved)

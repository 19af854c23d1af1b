"""Makes the values of Python, NumPy and torch that any job may get back. Each is built from data, by our own code."""

from __future__ import annotations

import argparse
import collections
import datetime
import decimal
import io
import pathlib
import random
import re
import types
import uuid
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class Unmade(Exception):
    """It has the name of a class or a function, and why that is refused."""


class Parts(NamedTuple):
    """What a pickle has for one object, already made."""

    args: tuple[Any, ...]
    state: Any
    items: list[Any]
    entries: list[tuple[Any, Any]]


Maker = Callable[[Parts], Any]
_FLAT_DTYPE = re.compile(r"[biufcSU]\d+|O8")
_BIT_GENERATORS = {name: getattr(np.random, name) for name in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64")}
_LARGEST_POOL = 1 << 10


def _called(kind: Callable[..., Any]) -> Maker:
    return lambda saved: kind(*saved.args)


def _namespace(kind: type) -> Maker:
    def make(saved: Parts) -> Any:
        vars(made := kind()).update(saved.state or {})
        return made

    return make


def _stream(saved: Parts) -> io.BytesIO:
    stream = io.BytesIO(saved.state[0])
    stream.seek(saved.state[1])
    return stream


def _default_dict(saved: Parts) -> Any:
    """A missing key calls the factory, so a checkpoint may not choose it freely."""
    (factory,) = saved.args or (None,)
    if factory not in (None, *_BUILTINS):
        raise Unmade("collections.defaultdict", "whose factory is no built-in type")
    return collections.defaultdict(factory, saved.entries)


def _python_generator(saved: Parts) -> random.Random:
    (made := random.Random(0)).setstate(saved.state)
    return made


def _torch_generator(saved: Parts) -> Any:
    made, (seed, offset, state) = torch.Generator(*saved.args), saved.state
    made.manual_seed(seed)
    if offset is not None:
        made.set_offset(offset)
    return made.set_state(state)


def _dtype(saved: Parts) -> Any:
    if not _FLAT_DTYPE.fullmatch(saved.args[0]):
        raise Unmade("numpy.dtype", "of dates or records")
    return np.dtype((">" if saved.state[1] == ">" else "<") + saved.args[0].replace("O8", "O"))


def _array(saved: Parts) -> Any:
    _, shape, dtype, by_column, data = saved.state
    if isinstance(data, list):
        return np.fromiter(data, object, len(data)).reshape(shape)
    return np.frombuffer(data, dtype).reshape(shape, order="F" if by_column else "C").copy("K")


def _scalar(saved: Parts) -> Any:
    dtype, data = saved.args
    return np.frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type()


def _seeds(saved: Parts) -> np.random.SeedSequence:
    entropy, spawned, _, size, key = saved.state
    if size > _LARGEST_POOL:
        raise ValueError(f"a pool of {size} seeds")
    return np.random.SeedSequence(entropy, spawn_key=key, pool_size=size, n_children_spawned=spawned)


def _bit_generator(saved: Parts) -> Any:
    state, seeds = saved.state if isinstance(saved.state, tuple) else (saved.state, None)
    made = _BIT_GENERATORS[state["bit_generator"]](seeds or 0)
    # NumPy trusts these positions, and would read beyond its buffers.
    if not (0 <= state["state"].get("pos", 0) <= 624 and 0 <= state.get("buffer_pos", 0) <= 4):
        raise ValueError("a generator's position lies outside its state")
    made.state = state
    return made


def _generator(saved: Parts) -> np.random.Generator:
    """NumPy 1 has the bit generator's state here, and NumPy 2 the bit generator itself."""
    return np.random.Generator(_bit_generator(saved) if saved.state else saved.args[0])


def _random_state(saved: Parts) -> np.random.RandomState:
    (made := np.random.RandomState(_bit_generator(saved))).set_state(saved.state)
    return made


_BUILTINS: tuple[type, ...] = (bool, int, float, str, list, tuple, dict, set)
_PATHS = (pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath)
_TIMES = (datetime.date, datetime.time, datetime.datetime, datetime.timedelta, datetime.timezone)

MAKERS: dict[str, Maker] = {
    "_io.BytesIO": _stream,
    "argparse.Namespace": _namespace(argparse.Namespace),
    "builtins.bytearray": lambda saved: bytearray(*(data + b"" for data in saved.args)),  # never a length
    "builtins.complex": _called(complex),
    "builtins.range": _called(range),
    "builtins.slice": _called(slice),
    "builtins.xrange": _called(range),
    "collections.Counter": lambda saved: collections.Counter(dict(*saved.args)),
    "collections.defaultdict": _default_dict,
    "collections.deque": lambda saved: collections.deque(saved.items, *saved.args[1:]),
    **{f"datetime.{kind.__name__}": _called(kind) for kind in _TIMES},
    "decimal.Decimal": _called(decimal.Decimal),
    "numpy.core.multiarray._reconstruct": _array,
    "numpy.core.multiarray.scalar": _scalar,
    "numpy.dtype": _dtype,
    "numpy.random._pickle.__bit_generator_ctor": _bit_generator,
    "numpy.random._pickle.__generator_ctor": _generator,
    "numpy.random._pickle.__randomstate_ctor": _random_state,
    "numpy.random.bit_generator.__pyx_unpickle_SeedSequence": _seeds,
    **{f"pathlib.{kind.__name__}": _called(kind) for kind in _PATHS},
    "random.Random": _python_generator,
    "torch._C.Generator": _torch_generator,
    "torch.device": _called(torch.device),
    "torch.torch_version.TorchVersion": _called(type(torch.__version__)),
    "types.SimpleNamespace": _namespace(types.SimpleNamespace),
    "uuid.UUID": lambda saved: uuid.UUID(int=saved.state["int"]),
}

MENTIONS: dict[str, Any] = {
    **{f"builtins.{kind.__name__}": kind for kind in _BUILTINS},
    "builtins.long": int,
    "builtins.unicode": str,
    **{f"numpy.{kind.__name__}": kind for kind in np.sctypeDict.values()},
    **{f"{kind.__module__}.{kind.__name__}": kind for kind in (*_BIT_GENERATORS.values(), np.random.SeedSequence)},
    "numpy.ndarray": np.ndarray,
    "numpy.random._pickle.__bit_generator_ctor": None,  # an argument in NumPy 1, which `_bit_generator` does not need
    **{f"torch.{name}": own for name, own in vars(torch).items() if type(own) is torch.dtype},
}
"""What a pickle may name as a value. Nothing calls these."""

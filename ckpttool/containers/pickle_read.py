"""Unpickling that imports nothing and runs nothing.

A name resolves to one of a few builders of plain data, or else to an inert stand-in.
"""

from __future__ import annotations

import gc
import io
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.inert import Global, Size, named
from ckpttool.containers.pickle_scan import pickle_end
from ckpttool.shards.errors import CkpttoolError, damaged
from ckpttool.shards.findings import Code

Name = tuple[str, str]


@dataclass(frozen=True)
class Builder:
    """One of our functions in place of a pickled name, which it keeps in case it is only mentioned."""

    name: Name
    build: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.build(*args)

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a pickle tried to change a function")


def _encode(text: str, encoding: str = "utf-8") -> Any:
    """How protocol 2 spells bytes."""
    return text.encode("latin1") if encoding == "latin1" else named("_codecs", "encode")(text, encoding)


def _bytes(*args: Any) -> Any:
    return named("__builtin__", "bytes")(*args) if args else b""


def _nested(owner: Any, name: Any, *default: Any) -> Any:
    """How protocol 2 names a class inside a class."""
    if isinstance(owner, Global) and isinstance(name, str) and not default:
        return named(owner.module, f"{owner.name}.{name}")
    return named("__builtin__", "getattr")(owner, name, *default)


_PLAIN: dict[Name, Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): Size,
    ("_codecs", "encode"): _encode,
    **{
        (module, name): build
        for module in ("__builtin__", "builtins")
        for name, build in (("set", set), ("frozenset", frozenset), ("bytes", _bytes), ("getattr", _nested))
    },
}


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, known: Mapping[Name, Any], persistent: Callable[[Any], Any] | None) -> None:
        super().__init__(io.BytesIO(data), encoding="utf-8")
        self._known, self._persistent = known, persistent

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) in self._known:
            return self._known[module, name]
        build = _PLAIN.get((module, name))
        return Builder((module, name), build) if build else named(module, name)

    def persistent_load(self, key: Any) -> Any:
        if self._persistent is None:
            raise pickle.UnpicklingError("a persistent id outside a torch file")
        return self._persistent(key)


def unpickle(
    data: bytes, path: str, known: Mapping[Name, Any] | None = None, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """`known` gives a caller's own harmless classes for some names. `path` is named if the data is no pickle."""
    try:
        pickle_end(data)
        with collector_paused():
            return _Unpickler(data, known or {}, persistent).load()
    except CkpttoolError:
        raise
    except EOFError as error:
        raise damaged(Code.FILE_SHORT, f"its pickle ends early, after {len(data)} bytes", path) from error
    except Exception as error:  # a broken stream can make the unpickler raise nearly anything
        raise damaged(Code.FILE_CORRUPT, f"is not a valid pickle: {error}", path) from error


@contextmanager
def collector_paused() -> Iterator[None]:
    """Millions of new objects would trigger one full garbage collection after another. Also a decorator."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()

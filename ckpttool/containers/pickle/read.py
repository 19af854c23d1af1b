"""Unpickles without importing or running anything.

A name resolves to one of a few builders of plain data, or else to an inert stand-in.
"""

from __future__ import annotations

import collections
import gc
import pickle
from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import lru_cache, partial
from typing import Any

from ckpttool.containers.nesting import check_nesting
from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.pickle.inert import Global, LargeTuple, Size, named
from ckpttool.containers.pickle.scan import FrameFile, guarded_frames
from ckpttool.core import limits
from ckpttool.core.errors import CkpttoolError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import Allowance

Name = tuple[str, str]
Witness = Callable[[str, set[Name], Any], None]

WITNESS: ContextVar[Witness | None] = ContextVar("witness", default=None)
"""Is told of each pickle that is read: its file, the names in it, and its value, or None if it is broken."""

_SMALL_PICKLE = 512
_SMALL_TUPLE = 64
_TUPLES = frozenset((tuple, LargeTuple, Size))


@dataclass(frozen=True)
class Builder:
    """A builder is our function in place of a pickled name. It keeps the name, in case that is only mentioned."""

    name: Name
    build: Callable[..., Any]

    def __call__(self, *args: Any) -> Any:
        return self.build(*args)

    def __setstate__(self, state: Any) -> None:
        raise TypeError("a pickle tried to change a function")


class OrderedDict(collections.OrderedDict[Any, Any]):
    """This dict takes a few attributes, such as a state dict's `_metadata`, and none that would hide a method."""

    def __setstate__(self, state: dict[str, Any]) -> None:
        limits.ARGUMENTS.check(len(state), "a pickle")
        if any(hasattr(OrderedDict, name) for name in state):
            raise TypeError("a pickle tried to change a method")
        vars(self).update(state)


def _bytes(*args: Any) -> Any:
    return named("__builtin__", "bytes")(*args) if args else b""


def _encode(text: str, encoding: str = "utf-8") -> Any:
    """Builds bytes as protocol 2 spells them."""
    return text.encode("latin1") if encoding == "latin1" else named("_codecs", "encode")(text, encoding)


def integers(values: Any) -> tuple[int, ...]:
    """Returns a pickled shape, offsets or strides as a tuple, after a check."""
    limits.DIMENSIONS.check(len(values), "a pickled shape")
    if not all(type(value) is int for value in values):
        raise TypeError("a shape holds something other than integers")
    return tuple(values)


_BUILTINS = ("__builtin__", "builtins")
_COPYING: dict[Name, Callable[..., Any]] = {
    ("collections", "OrderedDict"): OrderedDict,
    ("torch", "Size"): lambda values=(): Size(integers(values)),
    ("_codecs", "encode"): _encode,
    **{(module, build.__name__): build for module in _BUILTINS for build in (set, frozenset)},
    **{(module, "bytes"): _bytes for module in _BUILTINS},
}


class _Names:
    """This resolves the names in one pickle."""

    def __init__(self, path: str, size: int, known: Mapping[Name, Any]) -> None:
        self.seen: set[Name] = set()
        self._path, self._known = path, known
        self._copies = Allowance(limits.REPEATED_VALUES, path, extra=size)

    def resolve(self, module: str, name: str) -> Any:
        if (module, name) in self._known:
            self.seen.add((module, name))
            return self._known[module, name]
        if build := _COPYING.get((module, name)):
            self.seen.add((module, name))
            return Builder((module, name), partial(self._copy, build))
        if name == "getattr" and module in _BUILTINS:
            return Builder((module, name), self._nested)
        return self._stand_in(module, name)

    def _stand_in(self, module: str, name: str) -> Global:
        limits.NAME_LENGTH.check(len(module) + len(name), self._path)
        limits.NESTING.check(name.count("."), self._path)
        if "\n" in module or "\n" in name:  # written back, the rest of the name would be read as opcodes
            raise pickle.UnpicklingError("a name with a line break")
        self.seen.add((module, name))
        limits.PICKLED_NAMES.check(len(self.seen), self._path)
        return named(module, name)

    def _copy(self, build: Callable[..., Any], *args: Any) -> Any:
        """Counts a copy against the limit, since a few bytes of pickle can ask for another copy of a large value."""
        if args and isinstance(args[0], Sized):
            self._copies.spend(len(args[0]))
        return build(*args)

    def _nested(self, owner: Any, name: Any, *default: Any) -> Any:
        """Resolves a class inside a class, as protocol 2 names it."""
        if isinstance(owner, Global) and isinstance(name, str) and not default:
            return self._stand_in(owner.module, f"{owner.name}.{name}")
        return self._stand_in("__builtin__", "getattr")(owner, name, *default)


class _Unpickler(pickle.Unpickler):
    def __init__(
        self, frames: Iterator[bytes], path: str, names: _Names, persistent: Callable[[Any], Any] | None
    ) -> None:
        super().__init__(FrameFile(frames), encoding="utf-8")
        self._path, self._names, self._persistent = path, names, persistent

    def find_class(self, module: str, name: str) -> Any:
        return self._names.resolve(module, name)

    def persistent_load(self, key: Any) -> Any:
        if type(key) is tuple and len(key) == 2 and key[1] is None and type(key[0]) is tuple:
            return _safe_to_hash(key[0], self._path)
        if self._persistent is None:
            raise pickle.UnpicklingError("a persistent id outside a torch file")
        return self._persistent(key)


def _safe_to_hash(values: tuple[Any, ...], path: str) -> tuple[Any, ...]:
    """Wraps a large tuple. A hash visits all values in it, at any depth, with no guard for the stack or the time."""
    reached, count = [values], 0
    for inner in reached:
        count += len(inner)
        if count > _SMALL_TUPLE or type(inner) is LargeTuple:
            large = LargeTuple(values)
            depth = max((value.depth for value in values if type(value) is LargeTuple), default=0)
            large.depth = limits.NESTING.check(depth + 1, path)
            large.reach = len(values) + sum(_reach(value) for value in values if type(value) in _TUPLES)
            return large
        reached += [value for value in inner if type(value) in _TUPLES]
    return values


def _reach(values: tuple[Any, ...]) -> int:
    return values.reach if type(values) is LargeTuple else _SMALL_TUPLE


@lru_cache(maxsize=1024)
def _small_frames(data: bytes) -> tuple[bytes, ...]:
    """Caches the frames of small pickles. DCP has one for each chunk, and those of one shape are the same."""
    return tuple(guarded_frames(data))


def unpickle(
    data: bytes, path: str, known: Mapping[Name, Any] | None = None, persistent: Callable[[Any], Any] | None = None
) -> Any:
    """Returns a pickle's value. `known` gives the caller's harmless classes for some names, and errors name `path`.

    The value may contain itself. Short of that, a walk over it is bounded: see `check_nesting`.
    """
    note_parsed(path)
    names, witness, value = _Names(path, len(data), known or {}), WITNESS.get(), None
    try:
        with collector_paused():
            frames = iter(_small_frames(data)) if len(data) <= _SMALL_PICKLE else guarded_frames(data)
            value = check_nesting(_Unpickler(frames, path, names, persistent).load(), len(data), path)
            return value
    except UnsupportedError as error:
        raise (error if str(error).startswith(path) else UnsupportedError(f"{path}: {error}")) from None
    except CkpttoolError:
        raise
    except MemoryError:
        raise UnsupportedError(f"{path} has a pickle that does not fit in the memory available") from None
    except EOFError as error:
        raise damaged(Code.FILE_SHORT, f"its pickle ends early, after {len(data)} bytes", path) from error
    except Exception as error:  # a broken stream can make the unpickler raise nearly anything
        raise damaged(Code.FILE_CORRUPT, f"is not a valid pickle: {error!s:.300}", path) from error
    finally:
        if witness:
            witness(path, names.seen, value)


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

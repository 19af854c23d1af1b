"""Writes plain data and inert stand-ins as a protocol 2 pickle, without importing what they name."""

from __future__ import annotations

import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.inert import CALL, Global, Inert, LargeTuple, Size, named
from ckpttool.containers.pickle.read import Builder

_SMALL_TUPLES = (pickle.EMPTY_TUPLE, pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)


@dataclass(frozen=True)
class Persistent:
    """This refers to something outside the pickle, such as a torch storage."""

    key: Any


@dataclass(frozen=True)
class Opcodes:
    """This holds a value that `Fragments` has already pickled."""

    data: bytes


def pickled(value: Any, describe: Callable[[Any], Any] | None = None, shared: Sequence[Any] = ()) -> bytes:
    """Pickles a value. `describe` turns an object of any other type into something that can be written.

    `shared` must be that of any `Fragments` that made parts of the value.
    """
    pickler = _Pickler(describe, shared)
    pickler.save(value)
    return b"".join((pickle.PROTO, b"\x02", pickler.out, pickle.STOP))


class Fragments:
    """This pickles small values one by one, for a caller that joins millions of them as bytes.

    They refer to the `shared` strings and names, and to nothing else, so they can stand anywhere and in any order.
    """

    def __init__(self, shared: Sequence[Any]) -> None:
        self._pickler = _Pickler(None, shared)
        self._pickler.remembers = False

    def of(self, value: Any) -> bytes:
        self._pickler.out.clear()
        self._pickler.save(value)
        return bytes(self._pickler.out)

    def around(self, value: Any) -> list[bytes]:
        """Returns the bytes before, between and after each `HOLE` in a value."""
        return self.of(value).split(HOLE.data)


HOLE = Opcodes(b"\xff<hole>\xff")


def joined_list(items: Iterable[bytes]) -> Opcodes:
    return Opcodes(b"".join((pickle.EMPTY_LIST, pickle.MARK, *items, pickle.APPENDS)))


def joined_dict(keys_and_values: Iterable[bytes]) -> Opcodes:
    return Opcodes(b"".join((pickle.EMPTY_DICT, pickle.MARK, *keys_and_values, pickle.SETITEMS)))


def pickled_integer(value: int) -> bytes:
    if 0 <= value < 1 << 8:
        return pickle.BININT1 + struct.pack("<B", value)
    if 0 <= value < 1 << 16:
        return pickle.BININT2 + struct.pack("<H", value)
    if -(1 << 31) <= value < 1 << 31:
        return pickle.BININT + struct.pack("<i", value)
    data = value.to_bytes(value.bit_length() // 8 + 1, "little", signed=True)
    return _indexed(pickle.LONG1, pickle.LONG4, len(data)) + data


def _indexed(short: bytes, long: bytes, number: int) -> bytes:
    return short + struct.pack("<B", number) if number < 256 else long + struct.pack("<I", number)


class _Pickler:
    def __init__(self, describe: Callable[[Any], Any] | None, shared: Sequence[Any]) -> None:
        self.out, self.remembers = bytearray(), True
        self._describe = describe
        # Strings by value and all else by identity. Each object is held, so that its id is not used again.
        self._memo: dict[str | int, tuple[int, Any]] = {}
        for value in shared:
            self.save(value)
            self.out += pickle.POP

    def save(self, value: Any) -> None:
        if isinstance(value, str):  # first, since a large index is mostly names
            self._string(value)
        elif isinstance(value, Opcodes):
            self.out += value.data
        elif type(value) is tuple:
            self._tuple(value)
        elif value is None:
            self.out += pickle.NONE
        elif isinstance(value, bool):
            self.out += pickle.NEWTRUE if value else pickle.NEWFALSE
        elif isinstance(value, int):
            self.out += pickled_integer(value)
        elif isinstance(value, float):
            self.out += pickle.BINFLOAT + struct.pack(">d", value)
        elif seen := self._memo.get(id(value)):
            self.out += _indexed(pickle.BINGET, pickle.LONG_BINGET, seen[0])
        else:
            self._first(value)

    def _string(self, value: str) -> None:
        if seen := self._memo.get(value):
            self.out += _indexed(pickle.BINGET, pickle.LONG_BINGET, seen[0])
        else:
            data = value.encode("utf-8", "surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
            self._remember(value)

    def _first(self, value: Any) -> None:
        if isinstance(value, Global) and "." in value.name:
            owner, _, name = value.name.rpartition(".")
            self._object(named("__builtin__", "getattr")(named(value.module, owner), name), value)
        elif isinstance(value, Global):
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
            self._remember(value)
        elif isinstance(value, Inert):
            self._object(value, value)
        elif type(value) is LargeTuple:
            self._tuple(value)
            self._remember(value)
        elif type(value) is list:
            self.out += pickle.EMPTY_LIST
            self._remember(value)
            self._batch(value, pickle.APPENDS)
        elif type(value) is dict:
            self.out += pickle.EMPTY_DICT
            self._remember(value)
            self._entries(value.items())
        elif isinstance(value, Builder):
            self.save(named(*value.name))
        elif isinstance(value, Persistent):
            self.save(value.key)
            self.out += pickle.BINPERSID
        else:
            self._object(self._as_call(value), value)

    def _as_call(self, value: Any) -> Any:
        call: Any
        if isinstance(value, OrderedDict):
            call = named("collections", "OrderedDict")()
            call.entries, call.state = list(value.items()), vars(value) or None
        elif isinstance(value, Size):
            call = named("torch", "Size")(tuple(value))
        elif isinstance(value, bytes):
            call = named("_codecs", "encode")(value.decode("latin1"), "latin1")
        elif isinstance(value, bytearray):
            call = named("__builtin__", "bytearray")(bytes(value))
        elif isinstance(value, set | frozenset):
            call = named("__builtin__", type(value).__name__)(sorted(value, key=repr))
        elif self._describe:
            call = self._describe(value)
        else:
            raise TypeError(f"cannot pickle a {type(value).__name__}")
        return call

    def _object(self, made: Inert, original: Any) -> None:
        if made.kwargs:  # protocol 2 has no NEWOBJ_EX
            self.save(named("copyreg", "__newobj_ex__")(made.origin, made.args, made.kwargs))
        elif made.origin is CALL:
            self.save(made.args[0])
            self._tuple(made.args[1:])
            self.out += pickle.REDUCE
        else:
            self.save(made.origin)
            self._tuple(made.args)
            self.out += pickle.REDUCE if made.called else pickle.NEWOBJ
        self._remember(original)
        self._batch(made.items, pickle.APPENDS)
        self._entries(made.entries)
        if made.state is not None:
            self.save(made.state)
            self.out += pickle.BUILD

    def _tuple(self, values: tuple[Any, ...]) -> None:
        if len(values) < len(_SMALL_TUPLES):
            for value in values:
                self.save(value)
            self.out += _SMALL_TUPLES[len(values)]
        else:
            self._batch(values, pickle.TUPLE)

    def _entries(self, entries: Iterable[tuple[Any, Any]]) -> None:
        self._batch([part for entry in entries for part in entry], pickle.SETITEMS)

    def _batch(self, values: list[Any] | tuple[Any, ...], closing: bytes) -> None:
        if values:
            self.out += pickle.MARK
            for value in values:
                self.save(value)
            self.out += closing

    def _remember(self, value: Any) -> None:
        if self.remembers:
            index, _ = self._memo.setdefault(value if isinstance(value, str) else id(value), (len(self._memo), value))
            self.out += _indexed(pickle.BINPUT, pickle.LONG_BINPUT, index)

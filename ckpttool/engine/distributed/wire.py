"""Encodes what ranks send each other as JSON in frames. A message can name no code, only the types listed here."""

from __future__ import annotations

import json
import socket
import struct
from collections import Counter
from collections.abc import Callable
from dataclasses import fields, is_dataclass
from typing import Any

import numpy as np

from ckpttool.containers.seal import SealedFile
from ckpttool.core.errors import CkpttoolError
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.checksums.ledger import Sum
from ckpttool.engine.kernels import Deviation
from ckpttool.storage.backends.local import LocalFile, LocalFolder, _Inode
from ckpttool.storage.commit.journal import Job, Receipt
from ckpttool.storage.files import DeniedError, UnreachableError

_LENGTH = struct.Struct("!Q")
_PIECE = 1 << 20
_SIMPLE: tuple[type, ...] = (tuple, set, frozenset, dict, Code)
_RECORDS: tuple[type, ...] = (Deviation, Finding, Job, LocalFile, LocalFolder, Receipt, SealedFile, Sum, _Inode)
_ERRORS: tuple[type, ...] = (CkpttoolError, *CkpttoolError.__subclasses__(), DeniedError, UnreachableError)


def _by_fields(kind: type) -> Callable[[Any], object]:
    return lambda named: kind(**dict(named))


def _by_arguments(kind: type) -> Callable[[Any], object]:
    return lambda arguments: kind(*arguments)


_BUILDERS: dict[str, Callable[[Any], object]] = {
    **{kind.__name__: kind for kind in _SIMPLE},
    **{kind.__name__: _by_fields(kind) for kind in _RECORDS},
    **{kind.__name__: _by_arguments(kind) for kind in _ERRORS},
    "Counter": lambda pairs: Counter(dict(pairs)),
    "bytes": bytes.fromhex,
}


def encoded(value: object) -> bytes:
    """Returns one line of JSON, in which each object is {type: contents}."""
    return json.dumps(_plain(value), separators=(",", ":")).encode()


def decoded(data: bytes) -> Any:
    """Raises `ValueError` for anything that `encoded` would not have made."""
    try:
        return json.loads(data, object_pairs_hook=_built)
    except (LookupError, TypeError, RecursionError) as error:
        raise ValueError(f"not a rank's message: {error!r:.100}") from error


def _built(pairs: list[tuple[str, Any]]) -> object:
    ((name, contents),) = pairs
    return _BUILDERS[name](contents)


def _plain(value: Any) -> Any:
    kind = type(value)
    if value is None or kind in (str, int, float, bool):
        return value
    if kind is list:
        return [_plain(inner) for inner in value]
    if kind in (tuple, set, frozenset):
        return {kind.__name__: [_plain(inner) for inner in value]}
    if kind in (dict, Counter):
        return {kind.__name__: [[_plain(key), _plain(inner)] for key, inner in value.items()]}
    if kind in _RECORDS:
        names = [field.name for field in fields(value)] if is_dataclass(value) else value._fields
        return {kind.__name__: [[name, _plain(getattr(value, name))] for name in names]}
    if isinstance(value, CkpttoolError):
        return {next(base for base in kind.__mro__ if base in _ERRORS).__name__: _plain(list(value.args))}
    if isinstance(value, np.generic):
        return value.item()
    if kind is Code:
        return {"Code": value.value}
    if kind is bytes:
        return {"bytes": value.hex()}
    raise TypeError(f"a {kind.__name__} cannot travel between ranks")


def send(link: socket.socket, data: bytes) -> None:
    """Sends in pieces, so that the link's timeout is one for silence, and not for the whole."""
    link.sendall(_LENGTH.pack(len(data)) + data[:_PIECE])
    for start in range(_PIECE, len(data), _PIECE):
        link.sendall(data[start : start + _PIECE])


def receive(link: socket.socket, most: int | None = None) -> bytes:
    (length,) = _LENGTH.unpack(_exactly(link, _LENGTH.size))
    if most is not None and length > most:
        raise ValueError("not a rank's message: too long")
    return _exactly(link, length)


def _exactly(link: socket.socket, length: int) -> bytes:
    pieces = []
    while length:
        if not (piece := link.recv(min(length, _PIECE))):
            raise ConnectionError("the connection was closed")
        pieces.append(piece)
        length -= len(piece)
    return b"".join(pieces)

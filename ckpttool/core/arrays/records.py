"""Defines sources and records, which say where bytes lie."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple, Protocol

_WINDOW = 1 << 20


class Source(Protocol):
    """A source is a file, or stands for one. It can be read at any position, from any thread."""

    @property
    def path(self) -> str:
        """Returns the file to name in a finding."""

    @property
    def size(self) -> int: ...

    def read_into(self, offset: int, buffer: memoryview) -> None:
        """Fills the whole buffer, or raises."""


class Remains:
    """Marks a damaged source of which `--salvage` takes what is left. What is lost seems to lie beyond its end."""

    is_borrowed: bool
    """These are the bytes of another rank's file, which lends its structure and none of its tensors."""


class Record(NamedTuple):
    """A record is a run of bytes, with the CRC-32 that its container stores for it, if any."""

    source: Source
    offset: int
    length: int
    crc: int | None = None


@dataclass(frozen=True, eq=False)
class InMemory:
    data: bytes
    path: str = "(memory)"

    @property
    def size(self) -> int:
        return len(self.data)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        buffer[:] = memoryview(self.data)[offset : offset + len(buffer)]


def read_windows(source: Source, start: int, stop: int) -> Iterator[bytes]:
    """Reads a range of any length in fixed memory."""
    return (read_bytes(source, at, min(_WINDOW, stop - at)) for at in range(start, stop, _WINDOW))


def read_bytes(source: Source, offset: int = 0, length: int | None = None) -> bytes:
    buffer = bytearray(source.size - offset if length is None else length)
    source.read_into(offset, memoryview(buffer))
    return bytes(buffer)

"""Reads compressed records at any position, in fixed memory.

A stream cannot seek. Each thread keeps its last few streams open, so reading forwards costs one pass; a step
backwards starts the stream again.
"""

from __future__ import annotations

import threading
from abc import ABC, abstractmethod
from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from zlib_ng import zlib_ng

from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import INFLATED_BYTES, INFLATED_SURPLUS

_CHUNK, _KEPT = 256 << 10, 2 << 20
_STREAMS_PER_THREAD, _CHUNKS_PER_THREAD = 8, 256

Codec = Callable[[Record], Iterator[bytes]]
IN_ONE_PASS = ContextVar("in one pass", default=False)


@contextmanager
def in_one_pass() -> Iterator[None]:
    """Inside the block, a chunk that must be decoded is located as a stream of its values, with no read.

    Such a stream makes its checks at its end, so whoever relies on its values must read it to there.
    """
    token = IN_ONE_PASS.set(True)
    try:
        yield
    finally:
        IN_ONE_PASS.reset(token)


class _Packed:
    """This presents a record as a file object."""

    def __init__(self, record: Record) -> None:
        self._record, self._position = record, 0

    def read(self, length: int = -1, /) -> bytes:
        left = self._record.length - self._position
        length = left if length < 0 else min(length, left)
        self._position += length
        return read_bytes(self._record.source, self._record.offset + self._position - length, length)


def _fault(record: Record, cause: object) -> DamagedError:
    where = (record.offset, record.offset + record.length)
    return DamagedError(Finding(Code.FILE_CORRUPT, f"does not decompress: {cause}", record.source.path, (), where))


def unzstd(record: Record) -> Iterator[bytes]:
    from zstandard import ZstdDecompressor, ZstdError

    try:
        yield from ZstdDecompressor().read_to_iter(_Packed(record), _CHUNK, _CHUNK)
    except ZstdError as error:
        raise _fault(record, error) from error


def inflate(record: Record) -> Iterator[bytes]:
    packed, stream = _Packed(record), zlib_ng.decompressobj(-zlib_ng.MAX_WBITS)
    try:
        while not stream.eof and (data := stream.unconsumed_tail or packed.read(_CHUNK)):
            yield stream.decompress(data, _CHUNK)
        yield stream.flush()
    except zlib_ng.error as error:  # type: ignore[misc, unused-ignore]  # its stub declares an instance
        raise _fault(record, error) from error


@dataclass
class _Cursor:
    chunks: Iterator[bytes]
    start: int = 0
    chunk: bytes = b""


class _Cursors(threading.local):
    def __init__(self) -> None:
        self.open: OrderedDict[Inflated, _Cursor] = OrderedDict()
        self.ends: tuple[Inflated | None, Sequence[tuple[int, bytes]]] = None, ()
        """The start and the end of the stream that was measured last, each with its offset."""


class Inflated:
    _cursors, _most_open = _Cursors(), _STREAMS_PER_THREAD

    def __init__(self, packed: Record, codec: Codec, size: int) -> None:
        self.packed, self.codec, self.size = packed, codec, size
        self.path = packed.source.path

    def read_into(self, offset: int, buffer: memoryview) -> None:
        owner, ends = self._cursors.ends
        for start, kept in ends if owner is self else ():
            if start <= offset and offset + len(buffer) <= start + len(kept):
                buffer[:] = memoryview(kept)[offset - start :][: len(buffer)]
                return
        cursor = self._cursors.open.pop(self, None)
        if cursor is None or cursor.start > offset:
            cursor = _Cursor(self.codec(self.packed))
        while len(buffer):
            part = memoryview(cursor.chunk)[offset - cursor.start :][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)
            if len(buffer):
                following = next(cursor.chunks, None)
                if following is None:
                    raise _fault(self.packed, "the stream ends early")
                cursor.start, cursor.chunk = cursor.start + len(cursor.chunk), following
        if offset == self.size:
            next(cursor.chunks, None)  # a frame's checksum may come only with a further read
        self._cursors.open[self] = cursor
        if len(self._cursors.open) > self._most_open:
            self._cursors.open.popitem(last=False)

    def close(self) -> None:
        """Frees what this thread holds of the stream."""
        self._cursors.open.pop(self, None)


class Previewed(Inflated, ABC):
    """This stream of a chunk's values can tell something of them from the ends of its stored bytes."""

    @property
    @abstractmethod
    def is_plain(self) -> bool:
        """True only if the chunk holds its values as they are, and no codes for them."""

    @property
    @abstractmethod
    def mark(self) -> object | None:
        """Stands for a stored CRC: streams with equal marks are equal, unless one is damaged."""


def preview_of(origin: object) -> Previewed | None:
    return origin.source if isinstance(origin, Record) and isinstance(origin.source, Previewed) else None


@contextmanager
def closing_streams() -> Iterator[None]:
    """Frees what this thread holds of any stream at the end of the block. It is also a decorator."""
    try:
        yield
    finally:
        Inflated._cursors.ends = None, ()
        Inflated._cursors.open.clear()
        SideBySide._cursors.open.clear()


class SideBySide(Inflated):
    """This is one of many chunks that each row of a tensor runs through, so each stays open until its end is read."""

    _cursors, _most_open = _Cursors(), _CHUNKS_PER_THREAD

    def read_into(self, offset: int, buffer: memoryview) -> None:
        super().read_into(offset, buffer)
        if offset + len(buffer) == self.size:
            self.close()


class Measuring:
    """This passes once over a stream that does not state its size, and refuses one that far outgrows `expected`."""

    def __init__(self, packed: Record, codec: Codec, expected: int) -> None:
        self._packed, self._codec, self._expected = packed, codec, expected
        self.kept = _KEPT
        """Bytes of the start that stay in memory, as the end does. A zip is parsed from both."""
        self._chunks, self._size = codec(packed), 0
        self._first, self._last = list[bytes](), deque[bytes](maxlen=2)

    def __iter__(self) -> Measuring:
        return self

    def __next__(self) -> bytes:
        chunk, path = next(self._chunks), self._packed.source.path
        (self._first if self._size < self.kept else self._last).append(chunk)
        self._size = INFLATED_BYTES.check(self._size + len(chunk), path)
        INFLATED_SURPLUS.check(self._size - self._expected, path)
        return chunk

    def whole(self) -> Record:
        """Ends the pass, and returns all of the stream."""
        Inflated._cursors.ends = None, ()
        deque(self, 0)
        first, last, size = self._first, self._last, self._size
        head, tail = b"".join(first), b"".join(last if len(last) > 1 else [*first[-1:], *last])
        first.clear()
        stream = Inflated(self._packed, self._codec, size)
        Inflated._cursors.ends = stream, ((0, head), (size - len(tail), tail))
        return Record(stream, 0, size)


def stored_record(record: Record) -> Record:
    """Returns the bytes of the file itself: for a record inside a compressed stream, that whole stream."""
    return stored_record(record.source.packed) if isinstance(record.source, Inflated) else record

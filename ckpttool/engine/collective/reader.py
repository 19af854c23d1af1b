"""Does one rank's reads. Streams, and files that are hashed on the way, are read forwards by a thread of their own."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

from ckpttool.containers.compressed import Inflated
from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.arrays.records import Record, Source
from ckpttool.engine.checksums.running_digests import RunningDigests
from ckpttool.engine.collective.windows import Place
from ckpttool.engine.gather import Gatherer


class Read(NamedTuple):
    place: Place
    start: int
    memory: memoryview


@dataclass(frozen=True)
class _Hashed:
    """This source is a file whose reads the digests see."""

    file: Source
    digests: RunningDigests

    @property
    def path(self) -> str:
        return self.file.path

    @property
    def size(self) -> int:
        return self.file.size

    def read_into(self, offset: int, buffer: memoryview) -> None:
        self.file.read_into(offset, buffer)
        self.digests.note(self.file, offset, buffer)


@dataclass
class _Stream:
    place: Place
    source: Inflated
    position: int = 0

    @property
    def record(self) -> Record:
        return Record(self.source, 0, self.source.size, self.place.crc)


class Reader:
    def __init__(self, files: Sequence[Source], gatherer: Gatherer, digests: RunningDigests, threads: int) -> None:
        """`files` must be the same list on every rank."""
        self.files, self.gatherer, self._digests, self._threads = files, gatherer, digests, threads
        self.hashed = {
            number: max(hashing.block_size for hashing in digests.hashings[file])
            for number, file in enumerate(files)
            if file in digests.hashings
        }
        """The bytes that go into one digest, by the number of the file."""
        self._pool, self._in_order = ThreadPoolExecutor(threads), ThreadPoolExecutor(1)
        self._stream: _Stream | None = None

    def start(self, reads: Iterable[Read]) -> list[Future[None]]:
        """A stream's reads must follow those of earlier calls."""
        ordered, free = list[Read](), list[Read]()
        for read in reads:
            (ordered if read.place.packing or read.place.file in self.hashed else free).append(read)
        ordered.sort(key=lambda read: (read.place[:3], read.start))
        parts = (free[slice(*even_split(len(free), self._threads, part))] for part in range(self._threads))
        started = [self._pool.submit(self._read, part) for part in parts if part]
        return [*started, self._in_order.submit(self._read, ordered)] if ordered else started

    def finish(self) -> None:
        if self._stream:
            self._in_order.submit(self._end_stream).result()

    def close(self) -> None:
        self._pool.shutdown()
        self._in_order.shutdown()

    def _read(self, reads: Sequence[Read]) -> None:
        for place, start, memory in reads:
            if place.packing:
                self._read_stream(place, start, memory)
                continue
            file = self.files[place.file]
            self.gatherer.read(Record(file, place.offset, place.length, place.crc), start, memory)
            self._digests.note(file, place.offset + start, memory)

    def _read_stream(self, place: Place, start: int, memory: memoryview) -> None:
        if self._stream is None or self._stream.place != place:
            self._end_stream()
            assert place.packing is not None
            packed = Record(_Hashed(self.files[place.file], self._digests), place.offset, place.length)
            self._stream = _Stream(place, Inflated(packed, *place.packing))
        self.gatherer.skip(self._stream.record, self._stream.position, start)
        self.gatherer.read(self._stream.record, start, memory)
        self._stream.position = start + len(memory)

    def _end_stream(self) -> None:
        """A stream is judged at its end, also if no one wants that."""
        if stream := self._stream:
            self._stream = None
            self.gatherer.skip(stream.record, stream.position, stream.source.size)
            stream.source.close()

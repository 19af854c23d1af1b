"""Produces output files, each from start to end.

A file is cut into bands of a few MiB. Workers gather bands and sum them side by side; then each waits for its turn to
fill in CRCs, hash and write. Several files advance together, so that workers seldom wait for one another.
"""

from __future__ import annotations

import heapq
import itertools
import threading
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial
from operator import mul
from typing import NamedTuple

from zlib_ng import zlib_ng

from ckpttool.core.arrays.boxes import row_major_strides
from ckpttool.core.arrays.dtypes import UINT8, Values
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.output_files import CrcOf, OutputFile, Segment, Summed, segment_size
from ckpttool.engine.background_sync import in_background
from ckpttool.engine.checksums.digests import BlockHasher, Hashing
from ckpttool.engine.checksums.file_crcs import OutputCrc
from ckpttool.engine.gather import BAND, Gatherer
from ckpttool.engine.workers import Task, Workers
from ckpttool.storage.commit.journal import Receipt
from ckpttool.storage.commit.sinks import Sink, Staging

_WIDEST_ELEMENT = 16
_SYNCS_AT_ONCE = 16
_Take = Callable[["_FileWriter", memoryview, bool], None]
"""Given each band of a file in turn, and whether it is the last."""


class _Cut(NamedTuple):
    """A cut is `length` bytes of a segment from `start` on, which go to `position` in a band."""

    segment: Segment
    start: int
    length: int
    position: int


def write_files(
    files: Sequence[OutputFile],
    staging: Staging,
    gatherer: Gatherer,
    workers: Workers,
    held: Collection[str] = (),
    journaled: bool = False,
) -> dict[str, Receipt]:
    """Writes the files, and returns their receipts. Each has the file's block digests, under `Hashing.for_size`.

    Markers and `held` files show only at the commit. If `journaled`, the others leave their receipts as they finish.
    """
    sinks: dict[str, Sink] = {}
    receipts: dict[str, Receipt] = {}

    def take(writer: _FileWriter, data: memoryview, last: bool) -> None:
        path, waits = writer.file.path, writer.file.commits or writer.file.path in held
        if path not in sinks:
            sinks[path] = staging.create(path, writer.file.size, waits)
        sinks[path].write(data)
        if last:
            start(partial(finish, writer, journaled and bool(path) and not waits))

    def finish(writer: _FileWriter, leaves_receipt: bool) -> None:
        sinks[path := writer.file.path].finish()
        receipts[path] = Receipt(path, sinks[path].version, writer.hasher.digests(), writer.crc.value)
        if leaves_receipt:
            staging.leave(receipts[path])

    if len({file.path for file in files}) < len(files):
        raise ValueError("two output files were planned under one name")
    # In a store each unfinished file holds a part in memory, and there are workers enough to wait.
    with in_background(_SYNCS_AT_ONCE if workers.count > 1 and not workers.uses_store else 0) as start:
        _produce(files, take, gatherer, workers)
    return receipts


def digests_of(files: Sequence[OutputFile], gatherer: Gatherer, workers: Workers) -> dict[str, list[str]]:
    """Returns what `write_files` would find, without writing."""
    writers = _produce(files, lambda writer, data, last: None, gatherer, workers)
    return {writer.file.path: writer.hasher.digests() for writer in writers}


def _produce(files: Sequence[OutputFile], take: _Take, gatherer: Gatherer, workers: Workers) -> list[_FileWriter]:
    writers = [_FileWriter(file, take, gatherer, workers) for file in files]
    # Each band of a column split spans `abreast` times its size in the source, and that must stay in shared blocks.
    band_size = min(gatherer.band, max(gatherer.band, 4 * BAND) // workers.abreast)
    width = max(min(workers.count, workers.most_files or workers.count), workers.abreast)
    with gatherer.sharing(workers.shared_bytes) if workers.most_files else nullcontext():
        workers.run(_abreast((writer.tasks(band_size) for writer in writers), width))
    return writers


def _abreast(streams: Iterable[Iterator[tuple[int, Task]]], width: int) -> Iterator[Task]:
    """Takes from `width` streams of sized tasks at a time, always from the one that is furthest behind."""
    waiting = enumerate(streams)
    active = [(0, number, stream) for number, stream in itertools.islice(waiting, width)]
    while active:
        done, number, stream = heapq.heappop(active)
        if sized := next(stream, None):
            heapq.heappush(active, (done + sized[0], number, stream))
            yield sized[1]
        elif following := next(waiting, None):
            heapq.heappush(active, (done, *following))


def _bands(segments: Iterable[Segment], most: int) -> Iterator[list[_Cut]]:
    """Cuts segments into bands, always between elements. The last band may be empty."""
    band: list[_Cut] = []
    position = 0
    for segment in segments:
        start, size = 0, segment_size(segment)
        if 0 < size <= most - position - _WIDEST_ELEMENT:  # the usual case, in short
            band.append(_Cut(segment, 0, size, position))
            position += size
            continue
        while start < size:
            length = min(size - start, (most - position) // _WIDEST_ELEMENT * _WIDEST_ELEMENT)
            if length < size - start and isinstance(segment, Array | Summed):
                array = segment.array if isinstance(segment, Summed) else segment
                length -= _past_border(array, start + length, min(length, position + length - most // 2))
            if length:
                band.append(_Cut(segment, start, length, position))
                start, position = start + length, position + length
            if start < size:
                yield band
                band, position = [], 0
    yield band


def _past_border(array: Array, byte: int, most: int) -> int:
    """Counts the bytes since the last row began, or better the last block of rows, if they are at most `most`.

    A cut within a row turns one box into three, in every view below it.
    """
    itemsize = array.dtype.itemsize
    part, element = next(array.runs(byte // itemsize, byte // itemsize + 1))
    behind = itertools.accumulate(map(mul, element.start[::-1], row_major_strides(part.shape)[::-1]), initial=0)
    return max(count * itemsize for count in behind if count * itemsize <= most)


class _FileWriter:
    def __init__(self, file: OutputFile, take: _Take, gatherer: Gatherer, workers: Workers) -> None:
        self.file, self.hasher = file, BlockHasher(Hashing.for_size(file.size))
        self.crc = OutputCrc(file.size)
        self._take, self._gatherer, self._progress = take, gatherer, workers.progress
        self._crcs: dict[Summed, int] = {}
        self._turn, self._next_band, self._abandoned = threading.Condition(), 0, False

    def tasks(self, band_size: int) -> Iterator[tuple[int, Task]]:
        planned = 0
        for number, cuts in enumerate(_bands(self.file.segments(), band_size)):
            planned += (size := sum(cut.length for cut in cuts))
            yield size, partial(self._produce, number, cuts, size, last=planned == self.file.size)
        if planned != self.file.size:
            raise ValueError(f"{self.file.path} was planned with {self.file.size} bytes, and laid out with {planned}")

    def _produce(self, number: int, cuts: list[_Cut], size: int, last: bool) -> None:
        try:
            with self._gatherer.scratch(UINT8, size) as band:
                gathered = self._gather(cuts, band)
                with self._turn:
                    self._turn.wait_for(lambda: self._abandoned or self._next_band == number)
                    if not self._abandoned:
                        self._append(band, gathered, last)
                        self._next_band += 1
                        self._turn.notify_all()
        except BaseException:
            with self._turn:
                self._abandoned = True
                self._turn.notify_all()
            raise
        self._progress.advance(size)

    def _gather(self, cuts: list[_Cut], band: Values) -> list[tuple[_Cut, int]]:
        """Returns the cuts that are not plain bytes, each with its CRC."""
        data, wanted, others = band.data, [], []
        for cut in cuts:
            segment, start, length, position = cut
            if isinstance(segment, bytes):
                data[position : position + length] = segment[start : start + length]
                continue
            others.append(cut)
            if not isinstance(segment, CrcOf):
                array = segment.array if isinstance(segment, Summed) else segment
                out = band[position : position + length].view(array.dtype.numpy)
                wanted.append((array, start // out.itemsize, out))
        self._gatherer.fill_ranges(wanted)
        return [(cut, zlib_ng.crc32(data[cut.position :][: cut.length])) for cut in others]

    def _append(self, band: Values, gathered: list[tuple[_Cut, int]], last: bool) -> None:
        data, counted = band.data, 0
        for (segment, start, length, position), crc in gathered:
            if isinstance(segment, CrcOf):
                total = self._crcs[segment.segment] if segment.segment.array.size else 0
                data[position : position + length] = total.to_bytes(4, "little")
                continue
            self.crc.add_bytes(data[counted:position])
            counted = position + length
            if isinstance(segment, Summed):
                self._crcs[segment] = zlib_ng.crc32_combine(self._crcs[segment], crc, length) if start else crc
            self.crc.add_summed(crc, length)
        self.crc.add_bytes(data[counted:])
        self.hasher.update(data)
        self._take(self, data, last)
        if last:
            self._crcs.clear()

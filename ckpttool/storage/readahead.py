"""Turns many small reads of a distant file into few large ones, in bounded memory.

A read fetches little more than it asks for, unless it continues an earlier fetch: then it may take twice what was used
of that one. So a stream soon moves in large requests, while a walk over headers leaves the data between them alone.
"""

from __future__ import annotations

import threading
from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Callable, Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

Fetch = Callable[[int, int], bytes]
"""The bytes from a start to a stop."""

_SMALLEST, _LARGEST = 16 << 10, 4 << 20
_STILL_CONTINUES = 64 << 10
_WHOLE = 384 << 10
"""A file of this size arrives in less time than a second request takes."""


@dataclass(eq=False)
class _Extent:
    start: int
    stop: int
    used: int = 0
    data: Future[bytes] = field(default_factory=Future)


class ReadAhead:
    def __init__(self, capacity: int) -> None:
        self.capacity, self._held, self._lock = capacity, 0, threading.Lock()
        self._by_file: dict[Hashable, list[_Extent]] = {}
        self._by_age: OrderedDict[_Extent, Hashable] = OrderedDict()

    def read_into(self, file: Hashable, size: int, fetch: Fetch, offset: int, buffer: memoryview) -> None:
        """Fills the buffer. Threads fetch side by side, and one that wants bytes which are on their way waits."""
        while len(buffer):
            with self._lock:
                extent, is_new = self._extent_at(file, size, offset, len(buffer))
                count = min(len(buffer), extent.stop - offset)
                extent.used += count
            if is_new:
                self._fill(extent, fetch)
            at = offset - extent.start
            buffer[:count] = memoryview(extent.data.result())[at : at + count]
            buffer, offset = buffer[count:], offset + count

    def clear(self) -> None:
        with self._lock:
            self._shrink(0)

    def _extent_at(self, file: Hashable, size: int, offset: int, length: int) -> tuple[_Extent, bool]:
        extents = self._by_file.setdefault(file, [])
        index = bisect_right(extents, offset, key=lambda extent: extent.start)
        before = extents[index - 1] if index else _Extent(0, 0)
        if offset < before.stop:
            self._by_age.move_to_end(before)
            return before, False
        continues = offset - before.stop <= _STILL_CONTINUES
        ahead = 2 * min(before.used, before.stop - before.start) if continues else 0
        # Headers lie just before a position as often as just after it.
        start = max(before.stop, offset - _SMALLEST // 2)
        border = (offset // _LARGEST + 1) * _LARGEST  # where another worker's share may begin
        stop = max(offset + min(length, _LARGEST), min(offset + max(ahead, _SMALLEST // 2), border))
        if size <= _WHOLE:
            start, stop = before.stop, size
        # To fetch a few kB again costs less than a request for each gap between them.
        while index < len(extents) and extents[index].stop < min(stop, extents[index].start + _STILL_CONTINUES):
            self._drop(extents[index])
        self._by_file[file] = extents
        extent = _Extent(start, min(stop, extents[index].start if index < len(extents) else size))
        extents.insert(index, extent)
        self._by_age[extent] = file
        self._held += extent.stop - extent.start
        self._shrink(self.capacity)
        return extent, True

    def _fill(self, extent: _Extent, fetch: Fetch) -> None:
        try:
            extent.data.set_result(fetch(extent.start, extent.stop))
        except BaseException as error:
            with self._lock:
                if extent in self._by_age:
                    self._drop(extent)
            extent.data.set_exception(error)

    def _shrink(self, capacity: int) -> None:
        while self._held > capacity:
            self._drop(next(iter(self._by_age)))

    def _drop(self, extent: _Extent) -> None:
        file = self._by_age.pop(extent)
        self._held -= extent.stop - extent.start
        self._by_file[file].remove(extent)
        if not self._by_file[file]:
            del self._by_file[file]


READ_AHEAD = ReadAhead(capacity=48 << 20)

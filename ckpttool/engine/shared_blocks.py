"""Keeps recently read blocks, so that the files of a column split can share them.

Each file of a tensor-parallel target wants a few columns of the same source rows. The files advance together, so
keeping the last blocks for a moment lets them share one read.
"""

from __future__ import annotations

import threading
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field

from ckpttool.core.arrays.records import Record
from ckpttool.engine.buffers import page_aligned

BLOCK = 1 << 20


@dataclass
class _Block:
    lock: threading.Lock = field(default_factory=threading.Lock)
    data: memoryview | None = None


class SharedBlocks:
    def __init__(self, capacity: int, read: Callable[[Record, int, memoryview], None]) -> None:
        self._most, self._read = max(1, capacity // BLOCK), read
        self._blocks: OrderedDict[tuple[Record, int], _Block] = OrderedDict()
        self._lock = threading.Lock()

    def read(self, record: Record, start: int, buffer: memoryview) -> None:
        while len(buffer):
            part = self.bytes_from(record, start)[: len(buffer)]
            buffer[: len(part)] = part
            buffer, start = buffer[len(part) :], start + len(part)

    def bytes_from(self, record: Record, position: int) -> memoryview:
        """Returns the bytes from `position` to the end of its block, without a copy."""
        start = position - position % BLOCK
        with self._lock:
            block = self._blocks.setdefault((record, start), _Block())
            self._blocks.move_to_end((record, start))
            if len(self._blocks) > self._most:
                self._blocks.popitem(last=False)
        with block.lock:
            if block.data is None:
                self._read(record, start, data := page_aligned(min(BLOCK, record.length - start)).data)
                block.data = data
            return block.data[position - start :]

"""Presents computed arrays as files, so that their blocks are dealt too and one rank computes each for all."""

from __future__ import annotations

import threading
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.lazy import Array, Computed
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.engine.checksums.ledger import Ledger
from ckpttool.engine.gather import Gatherer


class Computer(Gatherer):
    """Reads the stored bytes that go into computed values, and tells a ledger of them."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        self.ledger, self._lock = ledger, threading.Lock()
        self.surplus = 0
        """The bytes that it has read, less those that it has computed."""

    def read(self, record: Record, start: int, buffer: memoryview) -> None:
        super().read(record, start, buffer)
        self._count(0 if isinstance(record.source, InMemory) else len(buffer))

    def compute(self, array: Array, offset: int, buffer: memoryview) -> None:
        self.fill_range(array, offset // array.dtype.itemsize, np.frombuffer(buffer, np.uint8).view(array.dtype.numpy))
        self._count(-len(buffer))

    def _count(self, size: int) -> None:
        with self._lock:
            self.surplus += size


@dataclass(frozen=True)
class Computation:
    """This source has the row-major bytes of an array. One without a computer serves to look that up."""

    array: Computed
    computer: Computer | None = field(default=None, compare=False)
    path: str = "(computed)"

    @property
    def size(self) -> int:
        return self.array.nbytes

    def read_into(self, offset: int, buffer: memoryview) -> None:
        assert self.computer is not None
        self.computer.compute(self.array, offset, buffer)


def computations(contents: Iterable[object], computer: Computer) -> list[Computation]:
    """Lists the computed arrays that these are made of. It goes by the index alone, so all ranks get one list."""
    seen, waiting = dict[Array, None](), [content for content in contents if isinstance(content, Array)]
    while waiting:
        if (array := waiting.pop()) not in seen:
            seen[array] = None
            # What lies under a cast may be wanted in its place.
            waiting += array.parents if isinstance(array, Cast) or not isinstance(array, Computed) else ()
    return [Computation(array, computer) for array in seen if isinstance(array, Computed)]

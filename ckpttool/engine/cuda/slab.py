"""Collects one worker's reads in pinned memory, and the work on them. A full slab goes up, and is waited for once."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from ckpttool.core.arrays.dtypes import Values
from ckpttool.engine.cuda.streams import Stream

SLAB = 32 << 20
"""Bytes after which a slab is sent."""
HEADROOM = 16 << 20
"""For the loans that are open when it fills up."""
_TABLES = 256 << 10
"""Kept free for the tables of the passes."""
ALIGNMENT = 16
PART = HEADROOM // 2 - ALIGNMENT
"""Bytes of one array, or of one job, that are staged at once. A counterpart may take as many."""
_WORTH_SKIPPING = 256 << 10
"""A gap that takes longer to send than one more transfer does."""


class Later:
    """This holds a tensor that will be computed on the device, once its slab is there."""

    __slots__ = ("value",)
    value: Any


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Slab:
    def __init__(self, device: Any) -> None:
        self.stream = Stream(device)
        self._pinned = self.stream.pinned(SLAB + HEADROOM + _TABLES)
        self._host: Values = self._pinned.numpy()
        self._address, self._landing = self._host.ctypes.data, self.stream.pinned(0)
        self._loans = 0
        self.before_sending: Callable[[], object] | None = None
        """Queues whatever is done once for a whole slab."""
        self.clear()

    def clear(self) -> None:
        self._filled = 0
        self._mirror: Any = None
        self._wanted: list[tuple[int, int]] = []
        self._steps: deque[tuple[Later, Callable[..., Any], tuple[Later, ...]]] = deque()
        self._results: list[tuple[Later, int, Callable[[Values], object]]] = []

    @contextmanager
    def loan(self, size: int, position: int = 0) -> Iterator[Values]:
        """Lends bytes, which stay valid until the slab has been sent. That is put off while a loan is open."""
        if not self._loans and self._filled >= SLAB:
            self.send()
        start = aligned(self._filled) + position % ALIGNMENT
        fits = start + size <= SLAB + HEADROOM
        self._filled, self._loans = start + size if fits else self._filled, self._loans + 1
        try:
            yield self._host[start : start + size] if fits else np.empty(size, np.uint8)
        finally:
            self._loans -= 1

    def appended(self, table: Values) -> Values:
        """Copies a small table to the slab's end, just before that is sent."""
        start = aligned(self._filled)
        self._filled = start + table.nbytes
        (copy := self._host[start : self._filled].view(table.dtype))[:] = table
        return copy

    def offset_of(self, values: Values) -> int | None:
        """Returns None unless the values lie in the slab, at a multiple of their size."""
        start = values.ctypes.data - self._address
        is_inside = 0 <= start <= self._filled - values.nbytes and values.flags.c_contiguous
        return start if is_inside and not start % values.itemsize else None

    @property
    def mirror(self) -> Any:
        """Returns the slab's memory on the device. Each slab has its own, so a view of it outlasts the next one."""
        if self._mirror is None:
            self._mirror = self.stream.empty(len(self._host))
        return self._mirror

    def want(self, values: Values) -> int:
        """Has values that lie in the slab sent along, and returns their offset. Other bytes need not travel."""
        start = self.offset_of(values)
        assert start is not None
        self._wanted.append((start, start + values.nbytes))
        return start

    def on_device(self, values: Values) -> Later:
        """Returns the bytes of values that lie in the slab."""
        start, found = self.want(values), Later()
        found.value = self.mirror[start : start + values.nbytes]
        return found

    def later(self, function: Callable[..., Any], *inputs: Later) -> Later:
        """Queues work for the device. `function` gets tensors, and must not wait for their values."""
        self._steps.append((result := Later(), function, inputs))
        return result

    def fetch(self, data: Later, size: int, then: Callable[[Values], object]) -> None:
        """Has a flat tensor of `size` bytes brought back. They are valid only inside `then`."""
        self._results.append((data, size, then))

    def send(self) -> None:
        self._loans += 1
        try:
            if self.before_sending:
                self.before_sending()
            if self._steps or self._wanted or self._results:
                for data, then in self._run():
                    then(data)
        finally:
            self._loans -= 1
            self.clear()

    def _run(self) -> list[tuple[Values, Callable[[Values], object]]]:
        stream, landed, at = self.stream, [], 0
        if len(self._landing) < (needed := sum(aligned(size) for _, size, _ in self._results)):
            self._landing = stream.pinned(needed)
        try:
            for start, stop in _joined(self._wanted):
                stream.upload(self.mirror[start:stop], self._pinned[start:stop])
            with stream.current():
                while self._steps:  # a step that is dropped frees its inputs
                    result, function, inputs = self._steps.popleft()
                    result.value = function(*(each.value for each in inputs))
            for data, size, then in self._results:
                stream.download(landing := self._landing[at : at + size], data.value)
                landed.append((landing.numpy(), then))
                at += aligned(size)
        finally:
            stream.wait()  # also after an error, since the pinned memory is used again
        return landed


def _joined(ranges: Iterable[tuple[int, int]]) -> list[tuple[int, int]]:
    joined: list[tuple[int, int]] = []
    for start, stop in sorted(ranges):
        if joined and start <= joined[-1][1] + _WORTH_SKIPPING:
            joined[-1] = joined[-1][0], max(stop, joined[-1][1])
        else:
            joined.append((start, stop))
    return joined

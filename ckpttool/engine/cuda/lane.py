"""Moves one worker's bytes to the device, through two pinned buffers that take turns.

While one is being copied and scattered on the device, the worker reads into the other. Small pieces share a buffer,
and so a transfer. A lane's device memory is its two buffers, and the band that it is filling.
"""

from __future__ import annotations

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import torch

from ckpttool.core.arrays.dtypes import Values
from ckpttool.engine.cuda.streams import Streams, select
from ckpttool.engine.gather import WINDOW

_ALIGNMENT = 16
_BUFFER = WINDOW + _ALIGNMENT


@dataclass
class _Slot:
    host: Any
    device: Any
    filled: int = 0
    uses: list[tuple[int, int, Callable[[Any], object]]] = field(default_factory=list)
    free_after: Any = None


class Lane:
    def __init__(self, device: Any) -> None:
        self.streams = Streams(device)
        self._slots = [_Slot(self.streams.pinned(_BUFFER), self.empty(_BUFFER)) for _ in range(2)]
        self._landing = self.streams.pinned(0)
        self.streams.wait(self.streams.mark())

    def empty(self, size: int) -> Any:
        with self.streams.on(self.streams.compute):
            return torch.empty(size, dtype=torch.uint8, device=self.streams.device)

    def send(self, size: int, fill: Callable[[Values], object], use: Callable[[Any], object]) -> None:
        """Queues `size` bytes. `fill` writes them now, and `use` gets them on the device by the next `flush`."""
        if self._slots[0].filled + size > _BUFFER:
            self.flush()
        slot = self._slots[0]
        self.streams.wait(slot.free_after)
        start, slot.free_after = slot.filled, None
        fill(slot.host[start : start + size].numpy())
        slot.uses.append((start, start + size, use))
        slot.filled = -(-(start + size) // _ALIGNMENT) * _ALIGNMENT

    def flush(self) -> None:
        """Queues the transfer and its uses, and does not wait for them."""
        slot, streams = self._slots[0], self.streams
        if not slot.uses:
            return
        uses, filled, slot.uses, slot.filled = slot.uses, slot.filled, [], 0
        with streams.on(streams.copy):
            slot.device[:filled].copy_(slot.host[:filled], non_blocking=True)
        streams.compute_after_copy()
        with streams.on(streams.compute):
            for start, stop, use in uses:
                use(slot.device[start:stop])
        slot.free_after = streams.mark()
        self._slots.reverse()

    def finish(self) -> None:
        self.flush()
        self.streams.wait(self.streams.mark())

    def upload(self, data: Values) -> Any:
        """Copies bytes into a device tensor, for work on the compute stream."""
        target = self.empty(len(data))
        for at in range(0, len(data), WINDOW):
            part = data[at : at + WINDOW]
            self.send(len(part), partial(np.copyto, src=part), target[at : at + WINDOW].copy_)
        self.flush()
        return target

    def download(self, data: Any) -> Values:
        """Copies a device tensor to the host. The result is valid until the next download."""
        self.flush()
        if len(self._landing) < len(data):
            self._landing = self.streams.pinned(len(data))
        with self.streams.on(self.streams.compute):
            self._landing[: len(data)].copy_(data, non_blocking=True)
        self.finish()
        landed: Values = self._landing[: len(data)].numpy()
        return landed


class Lanes(threading.local):
    """This gives each thread a lane. `caller` is the one thread that is not ours, and so keeps its current device."""

    def __init__(self, device: Any, caller: threading.Thread) -> None:
        """Runs again on each thread, at its first use."""
        if threading.current_thread() is not caller:
            select(device)
        self.device = device
        self._lane: Lane | None = None

    @property
    def mine(self) -> Lane:
        self._lane = self._lane or Lane(self.device)
        return self._lane

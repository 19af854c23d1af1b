"""Wraps one worker's copy and compute streams. On a CPU both are the calling thread, and nothing has to wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ckpttool.core.errors import UsageError


def require_device(name: str) -> Any:
    device = torch.device(name)
    if device.type == "cuda":
        count = torch.cuda.device_count() if torch.cuda.is_available() else 0
        if (device.index or 0) >= count:
            raise UsageError(f"--device {name}: torch {torch.__version__} sees {count or 'no'} GPUs; use --device cpu")
        return torch.device("cuda", torch.cuda.current_device() if device.index is None else device.index)
    return device


def select(device: Any) -> None:
    """Sets this thread's device for good. Every thread starts on GPU 0, where any call would open a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class Streams:
    """These streams also work on a thread whose current device is another, and leave that as it is."""

    def __init__(self, device: Any) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        with self._selected():
            self.copy: Any = torch.cuda.Stream(device) if self._is_cuda else None
            self.compute: Any = torch.cuda.Stream(device) if self._is_cuda else None

    def _selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self._is_cuda else nullcontext()

    def pinned(self, size: int) -> Any:
        with self._selected():
            return torch.empty(size, dtype=torch.uint8, pin_memory=self._is_cuda)

    @contextmanager
    def on(self, stream: Any) -> Iterator[None]:
        with self._selected(), torch.cuda.stream(stream) if self._is_cuda else nullcontext():
            yield

    def compute_after_copy(self) -> None:
        if self._is_cuda:
            self.compute.wait_stream(self.copy)

    def compute_after_caller(self) -> None:
        """Waits for the caller's stream, whose earlier work may still use the memory that the caller allocated."""
        if self._is_cuda:
            self.compute.wait_stream(torch.cuda.current_stream(self.device))

    def mark(self) -> Any:
        """Returns a point in the compute stream, for `wait`."""
        return self.compute.record_event() if self._is_cuda else None

    def wait(self, mark: Any) -> None:
        if mark is not None:
            with self._selected():
                mark.synchronize()

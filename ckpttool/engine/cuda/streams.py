"""Wraps one worker's stream. Every transfer and every wait goes through it. On a CPU, nothing has to wait."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch

from ckpttool.core.errors import UsageError


def require_device(name: str) -> Any:
    kind, _, number = name.partition(":")  # torch would take 256 for 0
    if kind != "cuda":
        return torch.device(kind)
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if int(number or 0) >= count:
        raise UsageError(f"--device {name}: torch {torch.__version__} sees {count or 'no'} GPUs; use --device cpu")
    return torch.device(kind, int(number) if number else torch.cuda.current_device())


def select(device: Any) -> None:
    """Sets this thread's device for good. Every thread starts on GPU 0, where any call would open a context."""
    if device.type == "cuda":
        torch.cuda.set_device(device)


class Stream:
    """A worker's copies and kernels all run on this one stream, so none can overtake another. Workers overlap.

    It also works on a thread whose current device is another, and leaves that as it is.
    """

    def __init__(self, device: Any) -> None:
        self.device, self._is_cuda = device, device.type == "cuda"
        with self._selected():
            self._stream: Any = torch.cuda.Stream(device) if self._is_cuda else None

    def _selected(self) -> AbstractContextManager[Any]:
        return torch.cuda.device(self.device) if self._is_cuda else nullcontext()

    @contextmanager
    def current(self) -> Iterator[None]:
        with self._selected(), torch.cuda.stream(self._stream) if self._is_cuda else nullcontext():
            yield

    def pinned(self, size: int) -> Any:
        with self._selected():
            return torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=self._is_cuda)

    def empty(self, size: int) -> Any:
        with self.current():
            return torch.empty(size, dtype=torch.uint8, device=self.device)

    def empty_for_caller(self, size: int) -> Any:
        """Allocates memory that outlives the stream. The caller's earlier work may still be using it."""
        with self._selected():
            data = torch.empty(size, dtype=torch.uint8, device=self.device)
            if self._is_cuda:
                self._stream.wait_stream(torch.cuda.current_stream(self.device))
        return data

    def upload(self, target: Any, pinned: Any) -> None:
        with self.current():
            target.copy_(pinned, non_blocking=True)

    def download(self, pinned: Any, source: Any) -> None:
        with self.current():
            pinned.copy_(source, non_blocking=True)

    def wait(self) -> None:
        if self._is_cuda:
            with self._selected():
                self._stream.synchronize()

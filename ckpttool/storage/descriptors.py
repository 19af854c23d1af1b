"""Keeps a bounded pool of open files, so that thousands of rank files can be read under a small `ulimit -n`."""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Hashable
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice


@dataclass
class _Open:
    descriptor: int
    users: int = 0


class DescriptorPool:
    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._lock = threading.Lock()
        self._open: OrderedDict[Hashable, _Open] = OrderedDict()

    def acquire(self, key: Hashable, path: str) -> int:
        """Returns a descriptor that stays open until `release(key)`."""
        with self._lock:
            entry = self._open.get(key)
            if entry is None:
                self._close_idle(keep=self._capacity - 1)
                entry = self._open[key] = _Open(os.open(path, os.O_RDONLY))
            self._open.move_to_end(key)
            entry.users += 1
            return entry.descriptor

    def release(self, key: Hashable) -> None:
        with self._lock:
            self._open[key].users -= 1

    def close_idle(self) -> None:
        """Closes the descriptors that are not in use, since one keeps a deleted checkpoint's disk space taken."""
        with self._lock:
            self._close_idle(keep=0)

    def _close_idle(self, keep: int) -> None:
        excess = max(0, len(self._open) - keep)
        for key in list(islice((key for key, entry in self._open.items() if not entry.users), excess)):
            with suppress(OSError):  # it was only read
                os.close(self._open.pop(key).descriptor)


POOL = DescriptorPool(capacity=64)

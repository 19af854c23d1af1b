"""Hides the round trips of a loop over distant files. Threads read into the read-ahead what the loop will soon want."""

from __future__ import annotations

import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from typing import TypeVar

T = TypeVar("T")

AT_ONCE = 100
_NAME = "ckpttool look-ahead"


def looking_ahead(items: Sequence[T], read: Callable[[T], object]) -> Iterator[T]:
    """Yields the items, each once `read` has run on it. Its errors are left for the caller's own read to meet."""
    from concurrent.futures import ThreadPoolExecutor

    if threading.current_thread().name.startswith(_NAME):  # there are threads enough already
        yield from items
        return
    with ThreadPoolExecutor(AT_ONCE, _NAME) as threads:
        started = (threads.submit(read, item) for item in items)
        running = deque(islice(started, AT_ONCE))
        for item in items:
            running.popleft().exception()
            running.extend(islice(started, 1))
            yield item

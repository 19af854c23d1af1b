"""A pool of threads that take tasks in order. Reads, writes, CRCs and NumPy all release the GIL."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import Protocol

from ckpttool.engine.devices import AUTO, GathererFactory, back_end
from ckpttool.shards.errors import UsageError

Task = Callable[[], None]

DEFAULT_MEMORY = 256 << 20
_INTERPRETER, _MOST_SHARED = 52 << 20, 48 << 20
_PER_WORKER = 12 << 20  # one output band, and the scratch windows of the deepest stack of computed arrays
_MOST_WORKERS = 8


class Progress(Protocol):
    def begin(self, label: str, total_bytes: int) -> None: ...

    def advance(self, count: int) -> None:
        """Called from any thread."""


class Silent:
    def begin(self, label: str, total_bytes: int) -> None:
        pass

    def advance(self, count: int) -> None:
        pass


@dataclass(frozen=True)
class Workers:
    count: int
    progress: Progress
    gatherer: GathererFactory
    """Makes a gatherer of the chosen back end."""
    memory: int
    """Bytes that a run needs besides the checkpoint's index."""

    @staticmethod
    def within(
        max_memory: int | None = None, wanted: int | None = None, progress: Progress | None = None, device: str = AUTO
    ) -> Workers:
        """As many workers as are wanted, or as there are cores, and as the memory allows."""
        budget = DEFAULT_MEMORY if max_memory is None else max_memory
        room = (budget - _INTERPRETER) // _PER_WORKER
        if room < 1:
            raise UsageError(f"--max-memory must be at least {(_INTERPRETER + _PER_WORKER) >> 20}MiB")
        if wanted is not None and wanted < 1:
            raise UsageError("--workers must be at least 1")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        count = wanted if wanted and max_memory is None else min(room, wanted or min(cores, _MOST_WORKERS))
        needed = _INTERPRETER + count * _PER_WORKER
        shared = max(0, min(_MOST_SHARED, (budget - needed) // 2))
        return Workers(count, progress or Silent(), partial(back_end(device), shared_bytes=shared), needed + shared)

    def run(self, tasks: Iterable[Task]) -> None:
        """Tasks start in order, and each that was taken runs, so one may wait for an earlier one.

        The first error stops new tasks from starting, and is raised when the running ones have ended.
        """
        remaining, lock = iter(tasks), threading.Lock()
        errors: list[BaseException] = []

        def work() -> None:
            try:
                while not errors:
                    with lock:
                        task = next(remaining, None)
                    if task is None:
                        return
                    task()
            except BaseException as error:
                errors.append(error)

        def work_and_report() -> None:
            work()
            finished.release()

        # Not `Thread.join`: interrupted by Ctrl-C, it can mark a running thread as ended.
        finished, running = threading.Semaphore(0), 0
        try:
            for _ in range(self.count):
                threading.Thread(target=work_and_report, daemon=True).start()
                running += 1
            while running:
                finished.acquire()
                running -= 1
        except BaseException as interrupt:
            errors.insert(0, interrupt)
            for _ in range(running):
                finished.acquire()
        if errors:
            raise errors[0]

"""Runs tasks in order on a pool of threads. Reads, writes, CRCs and NumPy all release the GIL."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Protocol

from ckpttool.core.errors import UsageError
from ckpttool.engine.devices import AUTO, GathererFactory, back_end
from ckpttool.engine.distributed.team import ALONE, Team
from ckpttool.engine.gather import Gatherer
from ckpttool.storage.urls import is_url

Task = Callable[[], None]

_INTERPRETER, _MOST_SHARED = 52 << 20, 48 << 20
_PER_WORKER = 12 << 20  # one output band, and the scratch windows of the deepest stack of computed arrays
_DEVICE_PER_WORKER = 180 << 20  # an output band, a slab and its results; torch pins memory in powers of two
_MOST_WORKERS = 8
_AROUND_A_SPAN = 3 << 20  # it begins and ends within a block, and so do its scales
_STORE = 128 << 20  # its libraries, the bytes read ahead, and the parts on their way
_STORE_PER_WORKER = 8 << 20  # the part that is being filled


class Progress(Protocol):
    def begin(self, label: str, total_bytes: int) -> None: ...

    def advance(self, count: int) -> None:
        """Counts bytes as done. Any thread may call it."""


class Silent:
    def begin(self, label: str, total_bytes: int) -> None:
        pass

    def advance(self, count: int) -> None:
        pass


def _memory(uses_store: bool, has_device: bool) -> tuple[int, int]:
    """Returns what a run takes in any case, and what each worker adds."""
    each = _PER_WORKER + _STORE_PER_WORKER * uses_store + _DEVICE_PER_WORKER * has_device
    return _INTERPRETER + _STORE * uses_store, each


@dataclass(frozen=True)
class Workers:
    count: int
    progress: Progress
    gatherer: GathererFactory
    """Makes a gatherer of the chosen back end."""
    team: Team = ALONE
    """The ranks that share the work, each with workers of its own."""
    uses_store: bool = False
    shared_bytes: int = 0
    abreast: int = 1
    """Output files that should advance together, as they take columns of the same source rows."""
    has_device: bool = False
    most_files: int | None = None
    """How many output files may advance at once, if fewer than there are workers."""

    @staticmethod
    def within(
        max_memory: int | None = None,
        wanted: int | None = None,
        progress: Progress | None = None,
        device: str = AUTO,
        team: Team = ALONE,
        paths: Iterable[object] = (),
    ) -> Workers:
        """Makes as many workers as are wanted, or as there are cores, and as the memory allows.

        If one of `paths` is a URL, workers mostly wait for answers, and the number of cores is no limit.
        """
        uses_store = any(is_url(str(path)) for path in paths)
        gatherer = back_end(device, team.local_rank if team.size > 1 else None)
        fixed, each = _memory(uses_store, has_device := gatherer is not Gatherer)
        room = _MOST_WORKERS if max_memory is None else (max_memory - fixed) // each
        if room < 1:
            raise UsageError(f"--max-memory must be at least {(fixed + each) >> 20}MiB" + " with a URL" * uses_store)
        if wanted is not None and wanted < 1:
            raise UsageError("--workers must be at least 1")
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
        usual = _MOST_WORKERS if uses_store else min(cores, _MOST_WORKERS)
        count = wanted if wanted and max_memory is None else min(room, wanted or usual)
        spare = 2 * _MOST_SHARED if max_memory is None else max_memory - fixed - count * each
        shared = 0 if uses_store else min(_MOST_SHARED, spare // 2)  # a store's read-ahead does that job
        shown = progress if progress and team.leads else Silent()
        return Workers(
            count, shown, partial(gatherer, shared_bytes=shared), team, uses_store, shared, has_device=has_device
        )

    def revisiting(self, span: int) -> Workers:
        """Serves a write in which each file passes over `span` bytes of the source many times, as a transpose does.

        Those must stay in shared blocks. So fewer files advance at once, and workers give up their memory if need be.
        """
        each, needed = _memory(self.uses_store, self.has_device)[1], span + _AROUND_A_SPAN
        # With several workers, one is still in a span as another begins the next.
        fitting = (
            n for n in range(self.count, 0, -1) if self.shared_bytes + (self.count - n) * each >= min(n, 2) * needed
        )
        if not span or (count := next(fitting, None)) is None:
            return self
        shared = self.shared_bytes + (self.count - count) * each
        return replace(self, count=count, shared_bytes=shared, most_files=max(1, shared // (2 * needed)))

    @property
    def memory(self) -> int:
        """Returns the bytes that a run needs besides the checkpoint's index."""
        fixed, each = _memory(self.uses_store, self.has_device)
        return fixed + self.count * each + self.shared_bytes

    def run(self, tasks: Iterable[Task]) -> None:
        """Starts the tasks in order. Each that was taken runs, so one may wait for an earlier one.

        The first error stops new tasks from starting, and is raised when the running ones have ended.
        """
        pending, lock = iter(tasks), threading.Lock()
        errors: list[BaseException] = []

        def work() -> None:
            try:
                while not errors:
                    with lock:
                        task = next(pending, None)
                    if task is None:
                        return
                    task()
                    self.team.check()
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

"""Runs `fsync` on separate threads, so that workers can go on writing."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

from ckpttool.engine.workers import Task


@contextmanager
def in_background(most: int) -> Iterator[Callable[[Task], None]]:
    """Gives a function that starts a task, once fewer than `most` are running. With 0, it runs the task itself.

    All have ended when the block is left. The first error is raised by the next start, or else at the end.
    """
    if not most:
        yield lambda task: task()
        return
    room = threading.Semaphore(most)
    errors: list[BaseException] = []

    def run(task: Task) -> None:
        try:
            task()
        except BaseException as error:
            errors.append(error)
        finally:
            room.release()

    def start(task: Task) -> None:
        if errors:
            raise errors[0]
        room.acquire()
        threads.submit(run, task)

    with ThreadPoolExecutor(most) as threads:
        yield start
    if errors:
        raise errors[0]

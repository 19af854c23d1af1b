"""Opens many containers, of which some may be broken."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Container
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.engine.workers import Workers

T = TypeVar("T")


def open_each(openers: Iterable[Callable[[], T]], workers: Workers) -> tuple[list[T], list[Finding]]:
    """Returns the results and the faults. It uses threads only in a store, where each costs a round trip."""
    opened: dict[int, T] = {}
    faults: dict[int, Sequence[Finding]] = {}

    def open_one(number: int, opener: Callable[[], T]) -> None:
        try:
            opened[number] = opener()
        except DamagedError as error:
            faults[number] = error.findings

    tasks = (partial(open_one, *numbered) for numbered in enumerate(openers))
    if workers.uses_store:
        workers.run(tasks)
    else:
        for task in tasks:
            task()
    return [opened[n] for n in sorted(opened)], [fault for n in sorted(faults) for fault in faults[n]]


def open_containers(containers: Iterable[Container], workers: Workers) -> tuple[list[Record], list[Finding]]:
    opened, faults = open_each(containers, workers)
    return [record for records in opened for record in records], faults

"""Defines a team: the ranks that share one command. This class is the team of one, and `tree.py` has the real one.

Every rank runs the same code on the same index, takes its `share` of each list of work, and pools the results. So all
must reach the same exchanges in the same order.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar, cast

import numpy as np

from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import CkpttoolError, UsageError
from ckpttool.storage.files import File, Folder, folder_at

T = TypeVar("T")
Holders = Sequence[int] | None
"""The ranks that may take a piece of work; None for all."""


def deal(sizes: Sequence[int], ranks: int, holders: Sequence[Holders] | None = None) -> list[int]:
    """Chooses an owner for each piece of work: the largest first, each to the rank that has least so far."""
    loads, owners = np.zeros(ranks, np.int64), [0] * len(sizes)
    allowed = holders or [None] * len(sizes)
    for index in sorted(range(len(sizes)), key=lambda index: (allowed[index] is None, -sizes[index])):
        among = allowed[index]
        owners[index] = int(loads.argmin()) if among is None else min(among, key=lambda rank: loads[rank])
        loads[owners[index]] += max(1, sizes[index])
    return owners


def bytes_by_rank(sizes: Sequence[int], owners: Sequence[int], ranks: int) -> tuple[int, ...]:
    loads = [0] * ranks
    for size, owner in zip(sizes, owners, strict=True):
        loads[owner] += size
    return tuple(loads)


class Team:
    rank, size, local_rank = 0, 1, 0
    failure: CkpttoolError | None = None
    """The error that all ranks have raised."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def exchange(self, topic: str, value: T) -> list[T]:
        """Returns every rank's value, once all have one."""
        return [value]

    def check(self) -> None:
        """Raises if another rank has failed. Called from any thread."""

    @contextmanager
    def together(self) -> Iterator[None]:
        """Keeps every rank in the block until all leave it, and raises an error of one on all."""
        yield

    def read_from(self, rank: int, file: File, start: int, stop: int) -> bytes:
        """Reads from a file on a rank's node."""
        return read_bytes(file, start, stop - start)

    def list_from(self, rank: int, path: str) -> dict[str, File | Folder]:
        return dict(folder_at(path).listing())

    def share(
        self, items: Iterable[T], size: Callable[[T], int], holders: Callable[[T], Holders] = lambda item: None
    ) -> list[T]:
        """This rank's items, in their order."""
        items = list(items)
        if self.size == 1:
            return items
        owners = deal(list(map(size, items)), self.size, list(map(holders, items)))
        return [item for item, owner in zip(items, owners, strict=True) if owner == self.rank]

    def pooled(self, topic: str, items: Iterable[T]) -> list[T]:
        return [item for theirs in self.exchange(topic, list(items)) for item in theirs]

    def told(self, topic: str, work: Callable[[], T]) -> T:
        """Returns what `work` returns on rank 0, which alone runs it."""
        return cast(T, self.exchange(topic, work() if self.leads else None)[0])

    def agree(self, what: str, value: object) -> None:
        first, *others = self.exchange(what, value)
        for rank in (rank for rank, other in enumerate(others, 1) if other != first):
            raise UsageError(
                f"ranks 0 and {rank} disagree on {what}; give all the same command, and a checkpoint that is at rest"
            )


ALONE = Team()
CURRENT = ContextVar("team", default=ALONE)
"""Set by the command line alone. A Python caller may well be a rank of a job of its own."""

"""What the engine writes to, on a disk or in an object store."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

from ckpttool.core.errors import UsageError
from ckpttool.storage.commit.journal import Job, Receipt
from ckpttool.storage.files import UnreachableError


class Sink(Protocol):
    """One file, written from start to end."""

    version: str
    """What the storage knows the finished file by."""

    def write(self, data: memoryview) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Give the file up, unless it is finished."""


class Staging(ABC):
    """Output that is not yet a checkpoint."""

    in_place = False
    """Files go straight to their names, so that only those which are held keep the output from seeming whole."""

    def __init__(self, destination: str) -> None:
        self.destination = destination
        self.claim = ""
        """Tells this command's output from another's at the same destination. Other ranks attach by it."""
        self.kept: Mapping[str, Receipt] = {}
        """The files that an interrupted run of the same job finished, and that nothing has touched since."""
        self.finished: Mapping[str, Receipt] = {}
        """The files that the commit relies on, whichever rank or run wrote them."""
        self._sinks: list[Sink] = []

    def create(self, relative: str, size: int = 0, held: bool = False) -> Sink:
        """An empty path makes the destination itself a file. A `held` file must not show before the commit."""
        if relative.startswith("/") or ".." in relative.split("/"):
            raise UsageError(f"the output file {relative!r} would lie outside {self.destination}")
        self._sinks.append(sink := self._sink(relative, size, held))
        return sink

    def close(self) -> None:
        for sink in self._sinks:
            with suppress(OSError):
                sink.close()

    @abstractmethod
    def _sink(self, relative: str, size: int, held: bool) -> Sink: ...

    @abstractmethod
    def leave(self, receipt: Receipt) -> None: ...

    @abstractmethod
    def supersede(self, path: str) -> None:
        """A file beside the destination that must be gone by the time that the output appears."""

    @abstractmethod
    def job(self) -> Job | None:
        """The job that the journal names."""


def leaves_work(error: BaseException) -> bool:
    """Whether the same command may well succeed next time: after SIGTERM, or the loss of a rank or a store."""
    return isinstance(error, SystemExit | UnreachableError)

"""Defines what the engine writes to, and the steps that every kind of staging takes."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from typing import Protocol

from ckpttool.core.errors import StorageError, UsageError
from ckpttool.storage.backends.base import File, FileSystem, UnreachableError, storage_errors
from ckpttool.storage.commit.journal import JOB, JOURNAL, Job, Receipt, decoded, encoded


class Sink(Protocol):
    """A sink takes the bytes of one file, from start to end."""

    version: str
    """What the storage knows the finished file by."""

    def write(self, data: memoryview) -> None: ...

    def finish(self) -> None: ...

    def close(self) -> None:
        """Gives the file up, unless it is finished."""


class Staging(ABC):
    """A staging holds output that is not yet a checkpoint, and a journal of the files that are finished."""

    in_place = False
    """Files go straight to their names, so that only those which are held keep the output from seeming whole."""

    def __init__(self, system: FileSystem, destination: str, output: str, journal: str, claim: str) -> None:
        self.destination, self.output, self._journal, self._system = destination, output, journal, system
        self.claim = claim
        """Tells this command's output from another's at the same destination. Other ranks attach by it."""
        self.kept: Mapping[str, Receipt] = {}
        """The files that an interrupted run of the same job finished, and that nothing has touched since."""
        self.finished: Mapping[str, Receipt] = {}
        """The files that the commit relies on, whichever rank or run wrote them."""
        self.superseded: list[str] = []
        """Files beside the destination that must be gone by the time that the output appears."""
        self._sinks: list[Sink] = []

    @contextmanager
    def transaction(self, job: Job) -> Iterator[Staging]:
        """Commits when the block ends, and gives the output up if it raises."""
        try:
            with closing(self):
                with storage_errors("write", self.destination):
                    self._begin(job)
                yield self
                self._commit(job)
        except BaseException as error:
            with suppress(OSError, StorageError):
                # After SIGTERM, or the loss of a rank or a store, the same command may well succeed next time.
                self._abort(job, keep_work=isinstance(error, SystemExit | UnreachableError))
            raise
        with suppress(OSError, StorageError):  # the output is whole, also where deleting is not allowed
            self._clean_up()

    def create(self, relative: str, size: int = 0, held: bool = False) -> Sink:
        """Begins a file; with an empty path, the destination itself. A `held` file shows only at the commit."""
        if relative.startswith("/") or ".." in relative.split("/"):
            raise UsageError(f"the output file {relative!r} would lie outside {self.destination}")
        self._sinks.append(sink := self._sink(relative, size, held or not relative))
        return sink

    def leave(self, receipt: Receipt) -> None:
        with storage_errors("write", self.destination):
            self._system.write(self._in_journal(receipt.name), encoded(receipt))

    def job(self) -> Job | None:
        """Returns the job that the journal names."""
        with storage_errors("read", self.destination):
            file = self._system.entry(self._in_journal(JOB))
            return decoded(self._system.read(file), Job) if isinstance(file, File) else None

    def close(self) -> None:
        for sink in self._sinks:
            with suppress(OSError):
                sink.close()

    @abstractmethod
    def _begin(self, job: Job) -> None:
        """Clears all that an earlier command left, except the files of this job that it finished."""

    @abstractmethod
    def _sink(self, relative: str, size: int, held: bool) -> Sink: ...

    @abstractmethod
    def _commit(self, job: Job) -> None: ...

    @abstractmethod
    def _abort(self, job: Job, keep_work: bool) -> None: ...

    @abstractmethod
    def _clean_up(self) -> None: ...

    def _versions(self) -> dict[str, str]:
        found = self._system.versions(self.output)
        return {path: version for path, version in found.items() if not path.startswith(f"{JOURNAL}/")}

    def _untouched(self) -> dict[str, Receipt]:
        """Returns the journal's receipts for the files that are still as they were left."""
        versions, files = self._versions(), self._system.folder(self._journal).files
        receipts = (decoded(self._system.read(files[name]), Receipt) for name in files if name.endswith(".receipt"))
        return {r.path: r for r in receipts if r and versions.get(r.path) == r.version}

    def _ensure_as_written(self, versions: Mapping[str, str]) -> None:
        """Stands in for a lock where there is none: raises if someone else has written here in the meantime."""
        for path, receipt in self.finished.items():
            if versions.get(path) != receipt.version:
                raise overwritten(below(self.destination, path))

    def _remove_files(self, job: Job | None) -> None:
        """Removes what a job wrote and is not kept, beginning with the markers."""
        there = self._versions().keys() - self.kept.keys()
        self._system.remove(below(self.output, path) for path in reversed(job.paths if job else ()) if path in there)

    def _in_journal(self, name: str) -> str:
        return below(self._journal, name)


def below(folder: str, relative: str) -> str:
    return f"{folder.rstrip('/')}/{relative}" if relative else folder


def overwritten(path: str) -> StorageError:
    return StorageError(f"{path} changed after it was written; is another ckpttool writing there?")


def taken_over(destination: str) -> StorageError:
    return StorageError(f"another ckpttool has taken over writing {destination}")

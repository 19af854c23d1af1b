"""Stages output on a mounted bucket (gcsfuse, Mountpoint), where a folder cannot be renamed.

As in an object store, files go straight to their names, and those that make the output a checkpoint are held back. A
mount publishes what a killed process has written so far, so a held file waits under a hidden name. Where not even a
file can be renamed, a small one waits in memory, and a large one without its end.

Each file is written once and in order, and none is locked. Its time may move after it is closed, so its size stands
for its version.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpttool.core.errors import UsageError
from ckpttool.storage.backends import disk
from ckpttool.storage.backends.base import storage_errors
from ckpttool.storage.backends.local import MOUNT
from ckpttool.storage.commit.claims import fresh_name
from ckpttool.storage.commit.journal import JOB, JOURNAL, Job, Receipt, encoded
from ckpttool.storage.commit.renaming import work_folder
from ckpttool.storage.commit.sinks import Sink, Staging, below, taken_over
from ckpttool.storage.descriptors import POOL

CLAIM = "claim-"
_LAST_SIZE = "last-size-"
_HELD_END = 8 << 20


class _MountSink:
    """This sink does not make its file before it has something to show. A `held` one keeps its end in memory."""

    def __init__(self, staging: MountStaging, relative: str, path: str, held: bool = False) -> None:
        self._staging, self._relative, self.path, self._held = staging, relative, path, held
        self.file: disk.NewFile | None = None
        self._end, self.version = bytearray(), ""

    def write(self, data: memoryview) -> None:
        if not self._held:
            self._append(data)
            return
        self._end += data
        if (excess := len(self._end) - _HELD_END) > 0:
            self._append(memoryview(self._end[:excess]))
            del self._end[:excess]

    def _append(self, data: memoryview) -> disk.NewFile:
        with self._staging.errors(self._relative):
            if self.file is None:
                self._staging.ensure_ours()
                disk.make_parents(self.path)  # each time, as a folder in a bucket may go with its last file
                self.file = disk.NewFile(self.path)
            self.file.write(data)
        return self.file

    def finish(self) -> None:
        if not self._held:
            self.complete()

    def complete(self) -> None:
        file = self._append(memoryview(self._end))
        with self._staging.errors(self._relative):
            self._staging.ensure_ours()
            self.version = MOUNT.version(file.sync())
            file.close()

    def close(self) -> None:
        if self.file:
            self.file.close()


class MountStaging(Staging):
    in_place = True

    def __init__(self, destination: str, target: str, is_file: bool, claim: str = "", replaces: bool = False) -> None:
        """`replaces` says that `target` is taken. Only a file can replace a file, and only where it can be renamed."""
        if replaces and (not is_file or disk.is_folder(target)):
            raise _cannot_replace(destination)
        super().__init__(MOUNT, destination, target, work_folder(target) if is_file else below(target, JOURNAL), claim)
        self._held: dict[str, _MountSink] = {}
        self._replaces, self._renames_files = replaces, False
        self._last: str | None = None
        """The path of the job's last file, once the job has begun."""

    @contextmanager
    def errors(self, relative: str = "") -> Iterator[None]:
        with storage_errors("write", below(self.destination, relative)):
            try:
                yield
            except (FileNotFoundError, FileExistsError):
                self.ensure_ours()  # the likelier cause
                raise

    def ensure_ours(self) -> None:
        """Stops the earlier of two commands, once the later has removed its claim. A mount has no lock."""
        if not (self.claim and disk.status(self._in_journal(self.claim))):
            raise taken_over(self.destination)

    def is_unfinished(self) -> bool:
        """Tells whether all that is there is what an interrupted command left."""
        if not disk.is_folder(self._journal):
            return False
        sizes, job = self._versions(), self.job()
        if not (sizes and job and job.paths):
            return not sizes
        if (last := sizes.get(job.paths[-1])) is not None:
            planned = [name.removeprefix(_LAST_SIZE) for name in self._noted(_LAST_SIZE)]
            if not any(int(last) < int(size) for size in planned if size.isdecimal()):
                return False
        return sizes.keys() <= set(job.paths)

    def _begin(self, job: Job) -> None:
        if disk.status(self.output) and disk.is_folder(self.output) == job.is_one_file:
            disk.remove_singly(self.output)  # it is empty, or was left by a job of the other kind
        if not job.is_one_file:
            disk.remove_singly(work_folder(self.output))
        self._take_over()
        earlier, self._last = self.job(), job.paths[-1]
        if not self._replaces:
            self.kept = dict(filter(self._is_older, self._untouched().items())) if earlier == job else {}
            self._remove_files(earlier)
        wanted = {self.claim, *(receipt.name for receipt in self.kept.values()), *([JOB] if earlier == job else [])}
        for name in set(self._noted()) - wanted:
            disk.remove_singly(self._in_journal(name))
        if earlier != job:
            MOUNT.write(self._in_journal(JOB), encoded(job))

    def _take_over(self) -> None:
        """Makes this command's claim, which also shows whether files can be renamed, and removes all others."""
        self.claim = CLAIM + fresh_name()
        MOUNT.write(self._in_journal(self.claim), b"")
        if disk.try_rename(self._in_journal(self.claim), self._in_journal(renamed := CLAIM + fresh_name())):
            self.claim, self._renames_files = renamed, True
        if self._replaces and not self._renames_files:
            raise _cannot_replace(self.destination)
        if not self._replaces and not self.is_unfinished():
            raise self._taken()
        MOUNT.remove(self._in_journal(name) for name in self._noted(CLAIM) if name != self.claim)

    def _is_older(self, kept: tuple[str, Receipt]) -> bool:
        """Tells whether a file is no newer than its receipt, since its size alone says little."""
        file, receipt = os.lstat(below(self.output, kept[0])), os.lstat(self._in_journal(kept[1].name))
        return file.st_mtime_ns <= receipt.st_mtime_ns

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        path = below(self.output, relative)
        if relative in self.kept:
            with self.errors(relative):
                self.ensure_ours()
                disk.unlink(path)
        if not held:
            return _MountSink(self, relative, path)
        if self._renames_files:
            self._held[relative] = _MountSink(self, relative, self._in_journal(fresh_name()))
        else:
            if relative == self._last:  # by this a rerun tells it from a whole one, should a kill cut it short
                with self.errors():
                    MOUNT.write(self._in_journal(f"{_LAST_SIZE}{size}"), b"")
            self._held[relative] = _MountSink(self, relative, path, held=True)
        return self._held[relative]

    def leave(self, receipt: Receipt) -> None:
        with self.errors():
            self.ensure_ours()
            if receipt.path in self.kept:
                disk.unlink(self._in_journal(receipt.name))
            MOUNT.write(self._in_journal(receipt.name), encoded(receipt))

    def _commit(self, job: Job) -> None:
        with self.errors():
            sizes = self._versions()
            self.ensure_ours()
            self._ensure_as_written(sizes)
            if "" in sizes and self._renames_files and not self._replaces:
                raise self._taken()
            MOUNT.remove(self.superseded)
            for relative in filter(self._held.__contains__, job.paths):
                if self._renames_files:
                    self.ensure_ours()
                    disk.make_parents(path := below(self.output, relative))
                    disk.rename(self._held[relative].path, path)
                else:
                    self._held[relative].complete()

    def _abort(self, job: Job, keep_work: bool) -> None:
        if keep_work and not job.is_one_file:
            return
        self.ensure_ours()
        if self._last is None:
            disk.unlink(self._in_journal(self.claim))
            disk.remove_if_empty(self._journal)
            return
        self.kept = {}
        if not job.is_one_file or ("" in self._held and self._held[""].file and not self._renames_files):
            self._remove_files(self.job())
        self._clean_up()
        if not job.is_one_file:
            disk.remove_if_empty(self.output)

    def _clean_up(self) -> None:
        self.ensure_ours()
        disk.remove_singly(self._journal)

    def _remove_files(self, job: Job | None) -> None:
        super()._remove_files(job)
        for folder in disk.folders_below(self.output):
            disk.remove_if_empty(folder)

    def _taken(self) -> UsageError:
        return UsageError(f"{self.destination} already exists; it was made while this command ran")

    def _noted(self, kind: str = "") -> list[str]:
        return [name for name in os.listdir(self._journal) if name.startswith(kind)]


def _cannot_replace(destination: str) -> UsageError:
    return UsageError(
        f"--force cannot replace {destination} in one step, as its file system cannot rename it; "
        "delete it, or name another place"
    )


def holds_unfinished_work(target: str) -> bool:
    return bool(disk.status(target)) and MountStaging(target, target, not disk.is_folder(target)).is_unfinished()


def amend_in_place(target: str, data: bytes) -> None:
    """Replaces a small file. It is never deleted first, as a job that finds no pointer starts from scratch."""
    try:
        MOUNT.write(draft := os.path.join(work_folder(target), fresh_name()), data)
        if disk.try_rename(draft, target):
            return
    finally:
        with suppress(OSError):
            disk.remove_singly(work_folder(target))
    POOL.close_idle()  # Mountpoint does not overwrite a file that is open
    is_new = not disk.status(target)
    try:
        MOUNT.write(target, data, overwrite=True)
    except BaseException as error:
        if is_new:
            with suppress(OSError):
                disk.unlink(target)
        elif isinstance(error, PermissionError):
            raise PermissionError(error.errno, f"{error.strerror}; Mountpoint needs --allow-overwrite") from error
        raise

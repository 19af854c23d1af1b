"""Output on a mounted bucket (gcsfuse, Mountpoint), where a folder cannot be renamed.

As in an object store, files go straight to their names, and those that make the output a checkpoint are held back. A
mount publishes what a killed process has written so far, so a held file waits under a hidden name. Where not even a
file can be renamed, a small one waits in memory, and a large one without its end.

Each file is written once and in order, and none is locked. Its time may move after it is closed, so its size stands
for its version.
"""

from __future__ import annotations

import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress

from ckpttool.core.errors import StorageError, UsageError
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.claims import fresh_name
from ckpttool.storage.commit.journal import JOB, JOURNAL, Job, Receipt
from ckpttool.storage.commit.renaming import work_folder
from ckpttool.storage.commit.sinks import Sink, Staging, leaves_work
from ckpttool.storage.descriptors import POOL
from ckpttool.storage.files import storage_errors

CLAIM = "claim-"
_LAST_SIZE = "last-size-"
_HELD_END = 8 << 20


class _MountSink:
    """Writes all but the last `held_end` bytes at once. The file is not made before it has something to show."""

    def __init__(self, staging: MountStaging, relative: str, path: str, held_end: int, held: bool) -> None:
        self._staging, self._relative, self.path, self._held_end, self._held = staging, relative, path, held_end, held
        self._file: disk.NewFile | None = None
        self._end, self.version = bytearray(), ""

    def write(self, data: memoryview) -> None:
        if not self._held_end:
            self._append(data)
            return
        self._end += data
        if (excess := len(self._end) - self._held_end) > 0:
            self._append(memoryview(self._end[:excess]))
            del self._end[:excess]

    @property
    def is_made(self) -> bool:
        return self._file is not None

    def _append(self, data: memoryview) -> None:
        with self._staging.errors(self._relative):
            if self._file is None:
                self._staging.ensure_ours()
                self._file = _new_file(self.path)
            self._file.write(data)

    def finish(self) -> None:
        if not self._held:
            self.complete()

    def complete(self) -> None:
        self._append(memoryview(self._end))
        assert self._file is not None
        with self._staging.errors(self._relative):
            self._staging.ensure_ours()
            self.version = str(self._file.sync().st_size)
            self._file.close()

    def close(self) -> None:
        if self._file:
            self._file.close()


class MountStaging(Staging):
    in_place = True

    def __init__(self, destination: str, target: str, is_file: bool, claim: str = "") -> None:
        super().__init__(destination)
        self.claim, self._target = claim, target
        self._journal = work_folder(target) if is_file else os.path.join(target, JOURNAL)
        self._held: dict[str, _MountSink] = {}
        self._superseded: list[str] = []
        self._last, self._renames_files, self._replaces = "", False, False
        self._has_begun = False

    @contextmanager
    def errors(self, relative: str = "") -> Iterator[None]:
        with storage_errors("write", os.path.join(self.destination, relative) if relative else self.destination):
            try:
                yield
            except (FileNotFoundError, FileExistsError):
                self.ensure_ours()  # the likelier cause
                raise

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        path, waits = self._path(relative), held or not relative
        if relative in self.kept:
            with self.errors(relative):
                self.ensure_ours()
                disk.unlink(path)
        if not waits:
            return _MountSink(self, relative, path, 0, held=False)
        if self._renames_files:
            sink = _MountSink(self, relative, self._in_journal(fresh_name()), 0, held=False)
        else:
            if relative == self._last:  # by this a rerun tells it from a whole one, should a kill cut it short
                with self.errors():
                    _put(self._in_journal(f"{_LAST_SIZE}{size}"), b"")
            sink = _MountSink(self, relative, path, _HELD_END, held=True)
        self._held[relative] = sink
        return sink

    def ensure_ours(self) -> None:
        """There is no lock. The later of two commands removes the claim of the earlier, which then stops."""
        if not disk.status(self._in_journal(self.claim)):
            raise StorageError(f"another ckpttool has taken over writing {self.destination}")

    def leave(self, receipt: Receipt) -> None:
        with self.errors():
            self.ensure_ours()
            if receipt.path in self.kept:
                disk.unlink(self._in_journal(receipt.name))
            _put(self._in_journal(receipt.name), receipt.to_bytes())

    def supersede(self, path: str) -> None:
        self._superseded.append(path)

    def job(self) -> Job | None:
        with storage_errors("read", self.destination):
            return Job.parse(_content(self._in_journal(JOB)))

    def is_unfinished(self) -> bool:
        """Whether all that is there is what an interrupted command left."""
        if not disk.is_folder(self._journal):
            return False
        there, job = self._there(), self.job()
        if not (there and job and job.paths):
            return not there
        if (last := there.get(job.paths[-1])) is not None:
            planned = [name.removeprefix(_LAST_SIZE) for name in self._noted(_LAST_SIZE)]
            if not any(last.st_size < int(size) for size in planned if size.isdecimal()):
                return False
        return there.keys() <= set(job.paths)

    def take_over(self, replaces: bool) -> None:
        """Making the claim also shows whether files can be renamed."""
        self.claim, self._replaces = CLAIM + fresh_name(), replaces
        _put(self._in_journal(self.claim), b"")
        if disk.try_rename(self._in_journal(self.claim), self._in_journal(renamed := CLAIM + fresh_name())):
            self.claim, self._renames_files = renamed, True
        if replaces and not self._renames_files:
            raise cannot_replace(self.destination)
        if not replaces and not self.is_unfinished():
            raise self._taken()
        for name in self._noted(CLAIM):
            if name != self.claim:
                disk.unlink(self._in_journal(name))

    def begin(self, job: Job) -> None:
        """Clear all that an earlier command left, except the files of this job that it finished."""
        self._last, earlier, self._has_begun = job.paths[-1], self.job(), True
        if not self._replaces:
            self.kept = self._finished() if earlier == job else {}
            self._remove_files(earlier)
        wanted = {self.claim, *(receipt.name for receipt in self.kept.values()), *([JOB] if earlier == job else [])}
        for name in set(self._noted()) - wanted:
            disk.remove_singly(self._in_journal(name))
        if earlier != job:
            _put(self._in_journal(JOB), job.to_bytes())

    def _finished(self) -> dict[str, Receipt]:
        """Those that have their size, and are no newer than their receipts."""
        there, finished = self._there(), {}
        for name in self._noted():
            receipt = Receipt.parse(_content(self._in_journal(name))) if name.endswith(".receipt") else None
            if receipt and (found := there.get(receipt.path)):
                is_older = found.st_mtime_ns <= os.lstat(self._in_journal(name)).st_mtime_ns
                if is_older and str(found.st_size) == receipt.version:
                    finished[receipt.path] = receipt
        return finished

    def commit(self, job: Job) -> None:
        with self.errors():
            there = {path: str(found.st_size) for path, found in self._there().items()}
            self.ensure_ours()
            if meddled := [path for path, receipt in self.finished.items() if there.get(path) != receipt.version]:
                what = os.path.join(self.destination, meddled[0])
                raise StorageError(f"{what} changed after it was written; is another ckpttool writing there?")
            if "" in there and self._renames_files and not self._replaces:
                raise self._taken()
            for path in self._superseded:
                disk.unlink(path)
            for relative in (path for path in job.paths if path in self._held):
                if self._renames_files:
                    self.ensure_ours()
                    _make_folders(os.path.dirname(self._path(relative)))
                    disk.rename(self._held[relative].path, self._path(relative))
                else:
                    self._held[relative].complete()

    def give_up(self) -> None:
        """Remove what this command wrote, unless another has taken over."""
        self.ensure_ours()
        if not self._has_begun:
            disk.unlink(self._in_journal(self.claim))
            disk.remove_if_empty(self._journal)
            return
        self.kept = {}
        if self._last or ("" in self._held and self._held[""].is_made and not self._renames_files):
            self._remove_files(self.job())
        self.release()
        if self._last:
            disk.remove_if_empty(self._target)

    def release(self) -> None:
        self.ensure_ours()
        disk.remove_singly(self._journal)

    def _remove_files(self, job: Job | None) -> None:
        """Markers go first."""
        there = self._there()
        for relative in reversed(job.paths if job else ()):
            if relative in there and relative not in self.kept:
                disk.unlink(self._path(relative))
        for path, found in disk.tree(self._target):
            if stat.S_ISDIR(found.st_mode):
                disk.remove_if_empty(path)

    def _taken(self) -> UsageError:
        return UsageError(f"{self.destination} already exists; it was made while this command ran")

    def _there(self) -> dict[str, os.stat_result]:
        files = ((path, found) for path, found in disk.tree(self._target) if not stat.S_ISDIR(found.st_mode))
        inside = os.path.join(self._journal, "")
        return {path[len(self._target) + 1 :]: found for path, found in files if not path.startswith(inside)}

    def _noted(self, kind: str = "") -> list[str]:
        return [name for name in os.listdir(self._journal) if name.startswith(kind)]

    def _path(self, relative: str) -> str:
        return os.path.join(self._target, relative) if relative else self._target

    def _in_journal(self, name: str) -> str:
        return os.path.join(self._journal, name)


def cannot_replace(destination: str) -> UsageError:
    return UsageError(
        f"--force cannot replace {destination} in one step, as its file system cannot rename it; "
        "delete it, or name another place"
    )


def holds_unfinished_work(target: str) -> bool:
    found = disk.status(target)
    return found is not None and MountStaging(target, target, not stat.S_ISDIR(found.st_mode)).is_unfinished()


@contextmanager
def staged_in_place(target: str, shown: str, job: Job, replaces: bool) -> Iterator[MountStaging]:
    """`replaces` says that `target` is taken. Only a file can replace a file, and only where it can be renamed."""
    is_file = job.is_one_file
    if replaces and (not is_file or disk.is_folder(target)):
        raise cannot_replace(shown)
    staging = MountStaging(shown, target, is_file)
    with storage_errors("write", shown):
        if disk.status(target) and disk.is_folder(target) == is_file:  # empty, or left by a job of the other kind
            disk.remove_singly(target)
        if not is_file:
            disk.remove_singly(work_folder(target))
    try:
        with closing(staging):
            with storage_errors("write", shown):
                staging.take_over(replaces)
                staging.begin(job)
            yield staging
            staging.commit(job)
    except BaseException as error:
        with suppress(OSError, StorageError):
            if is_file or not leaves_work(error):
                staging.give_up()
        raise
    with suppress(OSError, StorageError):  # the output is whole, also where deleting is not allowed
        staging.release()


def amend_in_place(target: str, data: bytes) -> None:
    """Replace a small file. It is never deleted first, as a job that finds no pointer starts from scratch."""
    try:
        _put(draft := os.path.join(work_folder(target), fresh_name()), data)
        if disk.try_rename(draft, target):
            return
    finally:
        with suppress(OSError):
            disk.remove_singly(work_folder(target))
    POOL.close_idle()  # Mountpoint does not overwrite a file that is open
    is_new = not disk.status(target)
    try:
        _put(target, data, overwrite=True)
    except BaseException as error:
        if is_new:
            with suppress(OSError):
                disk.unlink(target)
        elif isinstance(error, PermissionError):
            raise PermissionError(error.errno, f"{error.strerror}; Mountpoint needs --allow-overwrite") from error
        raise


def _make_folders(path: str) -> None:
    """Each time, as a folder in a bucket may go with its last file."""
    if not disk.status(path):
        _make_folders(os.path.dirname(path))
        disk.make_folder(path)


def _new_file(path: str, overwrite: bool = False) -> disk.NewFile:
    _make_folders(os.path.dirname(path))
    return disk.NewFile(path, overwrite=overwrite)


def _put(path: str, data: bytes, overwrite: bool = False) -> None:
    with closing(_new_file(path, overwrite)) as file:
        file.write(memoryview(data))
        file.sync()


def _content(path: str) -> bytes:
    """Not through `File`, which would take a time that moves for a change."""
    try:
        with open(path, "rb") as file:
            return file.read()
    except (FileNotFoundError, NotADirectoryError):
        return b""

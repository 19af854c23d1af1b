"""Output that appears whole or not at all.

Everything is written under a hidden name beside the destination, synced, and then renamed. The hidden name is fixed,
so a rerun finds what a killed run left. A URL is handed on to `object_staging`, and a place where a folder cannot be
renamed to `mount_staging`.
"""

from __future__ import annotations

import logging
import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from ckpttool.core.errors import UsageError
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.claims import claimed, renames_folders
from ckpttool.storage.commit.journal import JOB, Job, Receipt, read_receipts
from ckpttool.storage.commit.mount_staging import (
    CLAIM,
    MountStaging,
    amend_in_place,
    holds_unfinished_work,
    staged_in_place,
)
from ckpttool.storage.commit.renaming import commit, settle_replaced, work_folder
from ckpttool.storage.commit.sinks import Sink, Staging, leaves_work
from ckpttool.storage.files import File, Folder, ancestry, ensure_all_unchanged, entry_at, storage_errors
from ckpttool.storage.mounts import is_bucket
from ckpttool.storage.urls import is_url


class _FileSink:
    def __init__(self, file: disk.NewFile, shown: str) -> None:
        self._file, self._shown, self.version = file, shown, ""

    def write(self, data: memoryview) -> None:
        with storage_errors("write", self._shown):
            self._file.write(data)

    def finish(self) -> None:
        with storage_errors("write", self._shown):
            self.version = _version(self._file.sync())
            self.close()

    def close(self) -> None:
        self._file.close()


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


class _LocalStaging(Staging):
    def __init__(self, destination: str, folder: str) -> None:
        super().__init__(destination)
        self.claim, self._folder = os.path.basename(folder), folder
        self.output, self._journal = os.path.join(folder, "output"), os.path.join(folder, "journal")
        self.superseded: list[str] = []
        self._made: set[str] = set()

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        path, shown = (os.path.join(top, relative) if relative else top for top in (self.output, self.destination))
        with storage_errors("create", shown):
            self._make_folder(os.path.dirname(path))
            if relative in self.kept:
                disk.unlink(path)
            return _FileSink(disk.NewFile(path, size), shown)

    def _make_folder(self, path: str) -> None:
        """Never the claimed folder itself: if that is gone, another command has taken over."""
        if path != self._folder and path not in self._made:
            self._make_folder(os.path.dirname(path))
            disk.make_folder(path)
            self._made.add(path)

    def leave(self, receipt: Receipt) -> None:
        """Not synced: the file was, and losing a receipt only costs writing it again."""
        with storage_errors("write", self.destination):
            disk.write_unsynced(os.path.join(self._journal, receipt.name), receipt.to_bytes())

    def supersede(self, path: str) -> None:
        self.superseded.append(path)

    def job(self) -> Job | None:
        file = entry_at(os.path.join(self._journal, JOB))
        return Job.read(file if isinstance(file, File) else None)

    def begin(self, job: Job) -> None:
        """Clear all that an earlier run of the job left, except the files that it finished."""
        if not disk.status(self._journal):
            disk.make_folder(self._journal)
            disk.write_unsynced(os.path.join(self._journal, JOB), job.to_bytes())
            return
        receipts, kept = read_receipts(Folder(self._journal).files.values()), {}
        for path, found in disk.tree(self.output):
            receipt = receipts.get(os.path.relpath(path, self.output))
            if stat.S_ISDIR(found.st_mode):
                if not os.listdir(path):
                    disk.remove(path)
            elif receipt and receipt.version == _version(found):
                kept[receipt.path] = receipt
            else:
                disk.unlink(path)
        self.kept = kept

    def holds_work(self) -> bool:
        return os.path.isdir(self.output) and os.path.isdir(self._journal) and len(os.listdir(self._journal)) > 1


def ensure_vacant(destination: str, force: bool) -> None:
    if is_url(destination):
        from ckpttool.storage.commit.object_staging import ensure_vacant_url

        ensure_vacant_url(destination, force)
    else:
        _ensure_vacant(os.path.realpath(destination), destination, force)


def _ensure_vacant(target: str, shown: str, force: bool) -> bool:
    """Returns whether there is something for `force` to replace."""
    with storage_errors("replace", shown):
        if (found := disk.status(target)) is None:
            return False
        is_folder = stat.S_ISDIR(found.st_mode)
        if not (is_folder or stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            raise UsageError(f"{shown} is neither a file nor a folder; name another place")
        is_taken = (not is_folder or bool(os.listdir(target))) and not holds_unfinished_work(target)
        if is_taken and not force:
            raise UsageError(f"{shown} already exists; --force replaces it once the new output is whole")
        if is_folder and os.path.ismount(target):
            raise UsageError(f"{shown} is a mount point, which cannot be replaced; name a folder inside it")
        if is_taken and _holds_current_folder(target):
            raise UsageError(f"replacing {shown} would delete the current folder; name a new folder inside it")
        disk.ensure_removable(target)
        return is_taken


def _holds_current_folder(target: str) -> bool:
    with suppress(FileNotFoundError):
        return target in ancestry(os.getcwd())
    return False


def free_space(destination: str) -> int | None:
    """With what an interrupted run holds, which is kept or cleared. An object store does not tell, nor every mount."""
    if is_url(destination):
        return None
    target, held = os.path.realpath(destination), 0
    with storage_errors("write", destination):
        with suppress(FileNotFoundError):  # a command that is running moves its files
            held = sum(found.st_size for _, found in disk.tree(work_folder(target)))
        usage = shutil.disk_usage(next(filter(disk.status, ancestry(os.path.dirname(target)))))
        return held + usage.free if usage.total else None


def staged(destination: str, force: bool = False, job: Job | None = None) -> AbstractContextManager[Staging]:
    """Commit when the block ends. If it raises, leave nothing behind, not even new parent folders.

    Only a `job` that is interrupted leaves its finished files, for the next run of it.
    """
    if not is_url(destination):
        return _staged_at(os.path.realpath(destination), destination, force, job)
    from ckpttool.storage.commit.object_staging import staged_objects

    return staged_objects(destination, force, job)


def attached(destination: str, job: Job, claim: str) -> AbstractContextManager[Staging]:
    """Write into output that another rank has staged, and will commit."""
    from ckpttool.storage.commit.object_staging import ObjectStaging

    staging: Staging
    if is_url(destination):
        staging = ObjectStaging(destination, claim)
    elif claim.startswith(CLAIM):
        staging = MountStaging(destination, os.path.realpath(destination), job.is_one_file, claim)
    else:
        staging = _LocalStaging(destination, os.path.join(work_folder(os.path.realpath(destination)), claim))
    if staging.job() != job:
        raise UsageError(f"not every rank sees the same {destination}; name a shared file system or a URL")
    return closing(staging)


@contextmanager
def _staged_at(target: str, shown: str, force: bool, job: Job | None) -> Iterator[Staging]:
    with _in_new_parents(target, shown), ExitStack() as stack:
        renames = renames_folders(work_folder(target), shown)
        with storage_errors("write", shown):
            # Only a rename can replace a folder, so that is left to a bucket which offers one.
            prefers_not = is_bucket(os.path.dirname(target)) and not (force and disk.is_folder(target))
            in_place = not renames or prefers_not or holds_unfinished_work(target)
        if in_place:
            replaces = _ensure_vacant(target, shown, force)
            yield stack.enter_context(staged_in_place(target, shown, job or Job("", [""]), replaces))
        else:
            yield stack.enter_context(_staged_locally(target, shown, force, job))


@contextmanager
def _in_new_parents(target: str, shown: str) -> Iterator[None]:
    """Those that are missing are made, and go again if they stay empty."""
    with ExitStack() as cleanup:
        with storage_errors("create", shown):
            for folder in reversed([path for path in ancestry(os.path.dirname(target)) if not disk.status(path)]):
                cleanup.callback(disk.remove_if_empty, folder)
                disk.make_folder(folder)
                disk.sync_folder(os.path.dirname(folder))
        yield


@contextmanager
def _staged_locally(target: str, shown: str, force: bool, job: Job | None) -> Iterator[_LocalStaging]:
    def is_this_job(folder: str) -> bool:
        return job is not None and disk.is_folder(folder) and _LocalStaging(shown, folder).job() == job

    with ExitStack() as cleanup:
        with storage_errors("create", shown):
            claim = cleanup.enter_context(claimed(work_folder(target), shown, is_this_job))
            settle_replaced(target, claim)
            staging = _LocalStaging(shown, claim.folder)
            if job:
                staging.begin(job)
        _ensure_vacant(target, shown, force)
        try:
            with closing(staging):
                yield staging
        except BaseException as error:
            claim.keep = leaves_work(error) and staging.holds_work()
            raise
        _ensure_vacant(target, shown, force)
        if _holds_current_folder(target):
            logging.getLogger("ckpttool").warning("%s is a new folder now; `cd .` shows it in your shell", target)
        with storage_errors("commit", shown):
            if disk.is_folder(staging.output) and disk.is_folder(target) and not os.listdir(target):
                disk.take_rights(staging.output, os.stat(target))
            commit(staging.output, target, force, staging.superseded)
        with suppress(OSError):  # the output is whole, and the next command clears up
            settle_replaced(target, claim)


def remove_file(path: str) -> None:
    if is_url(path):
        from ckpttool.storage.backends.object_store import store_at

        store_at(path).remove([path])
        return
    with storage_errors("remove", path):
        disk.unlink(path)
        with suppress(FileNotFoundError):  # in a mounted bucket, a folder goes with its last file
            disk.sync_folder(os.path.dirname(path) or os.curdir)


def replace_file(path: str, data: bytes) -> None:
    """At a path that the user named: where that is a link, in the place that it leads to."""
    amend(path if is_url(path) else os.path.realpath(path), data)


def amend(path: str, data: bytes, relying_on: Collection[File] = ()) -> None:
    """Put a seal or a pointer into a checkpoint, if the files that it speaks of are still as they were.

    A link in its place is replaced, and not followed: it may lead into another checkpoint, or anywhere.
    """
    if is_url(path):
        from ckpttool.storage.backends.object_store import store_at

        store_at(path).put(path, data)
        return
    target = os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))
    with storage_errors("write", path), _in_new_parents(target, path):
        if disk.is_folder(target):
            raise UsageError(f"{path} is a folder, where a file should be")
        if not renames_folders(work_folder(target), path):
            _ensure_vacant(target, path, force=True)
            ensure_all_unchanged(relying_on)
            amend_in_place(target, data)
            return
        with _staged_locally(target, path, True, None) as staging:
            with closing(disk.NewFile(staging.output)) as file:
                if (old := disk.status(target)) and stat.S_ISREG(old.st_mode):  # the job may run as another user
                    file.take_mode(old.st_mode)
                file.write(memoryview(data))
                file.sync()
            ensure_all_unchanged(relying_on)

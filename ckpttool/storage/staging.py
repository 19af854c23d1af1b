"""Output that appears whole or not at all.

Everything is written under a hidden name beside the destination, synced, and then renamed. The hidden name is fixed
and locked: a rerun finds what a killed run left, and two commands cannot mix their output. A URL is handed on to
`object_staging`.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from ckpttool.shards.errors import StorageError, UsageError
from ckpttool.storage.files import Folder, ancestry, storage_errors
from ckpttool.storage.journal import JOB, Job, Receipt, read_receipts
from ckpttool.storage.sinks import Sink, Staging, leaves_work
from ckpttool.storage.urls import is_url

_WRITE_BEHIND = 16 << 20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)


class _FileSink:
    def __init__(self, path: str, shown: str) -> None:
        self._shown, self._written, self._flushed = shown, 0, 0
        self.version = ""
        with storage_errors("create", shown):
            os.makedirs(os.path.dirname(path), exist_ok=True)
            self._descriptor: int | None = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)

    def write(self, data: memoryview) -> None:
        assert self._descriptor is not None
        with storage_errors("write", self._shown):
            self._written += len(data)
            while len(data):
                data = data[os.write(self._descriptor, data) :]
        if self._written - self._flushed >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
            # This starts the write to disk now, so that it overlaps our work and the final sync has little to wait for.
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, self._flushed, self._written - self._flushed, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def finish(self) -> None:
        assert self._descriptor is not None
        with storage_errors("write", self._shown):
            os.fsync(self._descriptor)
            self.version = _version(os.fstat(self._descriptor))
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


def _version(status: os.stat_result) -> str:
    return f"{status.st_size}:{status.st_mtime_ns}"


class _LocalStaging(Staging):
    def __init__(self, destination: str) -> None:
        super().__init__(destination)
        parent, name = os.path.split(os.path.realpath(destination))
        self.work = os.path.join(parent, f".{name}.ckpttool-partial")
        self.output, self._journal = os.path.join(self.work, "output"), os.path.join(self.work, "journal")

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        path, shown = (os.path.join(top, relative) if relative else top for top in (self.output, self.destination))
        if relative in self.kept:
            remove_file(path)
        return _FileSink(path, shown)

    def leave(self, receipt: Receipt) -> None:
        """Not synced: the file was, and losing a receipt only costs writing it again."""
        with storage_errors("write", self.destination), open(os.path.join(self._journal, receipt.name), "wb") as file:
            file.write(receipt.to_bytes())

    def job(self) -> Job | None:
        return Job.read(Folder(self._journal).files.get(JOB)) if os.path.isdir(self._journal) else None

    def begin(self, job: Job | None) -> None:
        """Clear all that an earlier run left, except the files that it finished for the same job."""
        if job and job == self.job() and os.path.isdir(self.output):
            receipts, kept = read_receipts(Folder(self._journal).files.values()), {}
            for folder, _, names in os.walk(self.output):
                for path in (os.path.join(folder, name) for name in names):
                    receipt = receipts.get(os.path.relpath(path, self.output))
                    if receipt and receipt.version == _version(os.stat(path)):
                        kept[receipt.path] = receipt
                    else:
                        os.unlink(path)
            self.kept = kept
            return
        _remove(self._journal)
        _remove(self.output)
        if job:
            os.mkdir(self._journal)
            with open(os.path.join(self._journal, JOB), "wb") as file:
                file.write(job.to_bytes())

    def holds_work(self) -> bool:
        return os.path.isdir(self.output) and os.path.isdir(self._journal) and len(os.listdir(self._journal)) > 1


def ensure_vacant(destination: str, force: bool) -> None:
    if is_url(destination):
        from ckpttool.storage.object_staging import ensure_vacant_url

        ensure_vacant_url(destination, force)
        return
    with storage_errors("read", destination):
        taken = bool(os.listdir(destination)) if os.path.isdir(destination) else os.path.exists(destination)
    if taken and not force:
        raise UsageError(f"{destination} already exists; --force replaces it once the new output is whole")
    if os.path.ismount(os.path.realpath(destination)):
        raise UsageError(f"{destination} is a mount point, which cannot be replaced; name a folder inside it")


def free_space(destination: str) -> int | None:
    """With what an interrupted run holds, which is kept or cleared. An object store does not tell."""
    if is_url(destination):
        return None
    folder, output = os.path.dirname(os.path.realpath(destination)), _LocalStaging(destination).output
    with storage_errors("read", folder):
        left = [os.path.join(inner, name) for inner, _, names in os.walk(output) for name in names]
        held = sum(os.path.getsize(path) for path in (*left, output) if os.path.isfile(path))
        return held + shutil.disk_usage(next(path for path in ancestry(folder) if os.path.exists(path))).free


def staged(destination: str, force: bool = False, job: Job | None = None) -> AbstractContextManager[Staging]:
    """Commit when the block ends. If it raises, leave nothing behind, not even new parent folders.

    Only a `job` that is interrupted leaves its finished files, for the next run of it.
    """
    if not is_url(destination):
        return _staged_locally(destination, force, job)
    from ckpttool.storage.object_staging import staged_objects

    return staged_objects(destination, force, job)


def attached(destination: str, job: Job) -> AbstractContextManager[Staging]:
    """Write into output that another rank has staged, and will commit."""
    from ckpttool.storage.object_staging import ObjectStaging

    staging = ObjectStaging(destination) if is_url(destination) else _LocalStaging(destination)
    if staging.job() != job:
        raise UsageError(f"not every rank sees the same {destination}; name a shared file system or a URL")
    return closing(staging)


@contextmanager
def _staged_locally(destination: str, force: bool, job: Job | None) -> Iterator[Staging]:
    target = os.path.realpath(destination)
    parent, name = os.path.split(target)
    staging, replaced = _LocalStaging(destination), os.path.join(parent, f".{name}.ckpttool-replaced")
    work, output = staging.work, staging.output

    def tidy(kind: object, error: BaseException | None, trace: object) -> None:
        if not (error and leaves_work(error) and staging.holds_work()):
            shutil.rmtree(work, ignore_errors=True)

    with ExitStack() as cleanup:
        with storage_errors("create", destination):
            for folder in reversed([path for path in ancestry(parent) if not os.path.exists(path)]):
                os.makedirs(folder, exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            cleanup.callback(os.close, _lock(work, destination))
            cleanup.push(tidy)
            staging.begin(job)
            if os.path.lexists(replaced) and not os.path.lexists(target):
                os.rename(replaced, target)  # an earlier run was killed between its two renames
        ensure_vacant(destination, force)
        with closing(staging):
            yield staging
        ensure_vacant(destination, force)
        with storage_errors("commit", destination):
            for folder, _, _ in os.walk(output, topdown=False):
                _sync_folder(folder)
            _move_into_place(output, target, replaced)
            _sync_folder(parent)
            _remove(replaced)


def _lock(work: str, destination: str) -> int:
    path = os.path.join(work, "lock")
    os.makedirs(work, exist_ok=True)
    descriptor = os.open(path, os.O_RDWR | os.O_CREAT, 0o666)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.stat(path)  # the holder before us may have removed it on its way out
    except OSError as error:
        if error.errno not in _NO_LOCKS:
            os.close(descriptor)
            raise StorageError(f"another ckpttool is writing {destination}") from error
    return descriptor


def _move_into_place(output: str, target: str, replaced: str) -> None:
    if not os.path.lexists(target) or not (os.path.isdir(target) or os.path.isdir(output)):
        os.rename(output, target)
    elif not _exchange(output, target):
        _remove(replaced)
        os.rename(target, replaced)
        try:
            os.rename(output, target)
        except BaseException:
            os.rename(replaced, target)
            raise


def _exchange(first: str, second: str) -> bool:
    """Swap two paths in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return renameat2 is not None and renameat2(*paths, _RENAME_EXCHANGE) == 0


def _sync_folder(path: str) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno != errno.EINVAL:  # some network file systems cannot sync a folder
            raise
    finally:
        os.close(descriptor)


def _remove(path: str) -> None:
    if os.path.isdir(path) and not os.path.islink(path):
        shutil.rmtree(path)
    elif os.path.lexists(path):
        os.unlink(path)


def _remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def remove_file(path: str) -> None:
    if is_url(path):
        from ckpttool.storage.stores import store_at

        store_at(path).remove([path])
        return
    with storage_errors("remove", path), suppress(FileNotFoundError):
        os.unlink(path)


def replace_file(path: str, data: bytes) -> None:
    if is_url(path):
        from ckpttool.storage.stores import store_at

        store_at(path).put(path, data)
        return
    with staged(path, force=True) as staging:
        sink = staging.create("")
        sink.write(memoryview(data))
        sink.finish()

"""Output that appears whole or not at all.

Everything is written under a hidden name beside the destination, synced, and then renamed. The hidden name is fixed
and locked: a rerun clears what a killed run left, and two commands cannot mix their output.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ckpttool.shards.errors import StorageError, UsageError
from ckpttool.storage.files import ancestry, storage_errors

_WRITE_BEHIND = 16 << 20
_AT_FDCWD, _RENAME_EXCHANGE = -100, 2
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)


class Sink:
    """One file, written from start to end."""

    def __init__(self, path: str, shown: str) -> None:
        self._shown, self._written, self._flushed = shown, 0, 0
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
            self.close()

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, None
        if descriptor is not None:
            os.close(descriptor)


class Staging:
    def __init__(self, output: str, destination: str) -> None:
        self._output, self._destination = output, destination
        self.sinks: list[Sink] = []

    def create(self, relative: str) -> Sink:
        """An empty path makes the destination itself a file."""
        if relative.startswith("/") or ".." in relative.split("/"):
            raise UsageError(f"the output file {relative!r} would lie outside {self._destination}")
        paths = (os.path.join(top, relative) if relative else top for top in (self._output, self._destination))
        self.sinks.append(sink := Sink(*paths))
        return sink


def ensure_vacant(destination: str, force: bool) -> None:
    with storage_errors("read", destination):
        taken = bool(os.listdir(destination)) if os.path.isdir(destination) else os.path.exists(destination)
    if taken and not force:
        raise UsageError(f"{destination} already exists; --force replaces it once the new output is whole")
    if os.path.ismount(os.path.realpath(destination)):
        raise UsageError(f"{destination} is a mount point, which cannot be replaced; name a folder inside it")


def free_space(destination: str) -> int:
    folder = os.path.dirname(os.path.realpath(destination))
    with storage_errors("read", folder):
        return shutil.disk_usage(next(path for path in ancestry(folder) if os.path.exists(path))).free


@contextmanager
def staged(destination: str, force: bool = False) -> Iterator[Staging]:
    """Commit when the block ends. If it raises, leave nothing behind, not even new parent folders."""
    target = os.path.realpath(destination)
    parent, name = os.path.split(target)
    work = os.path.join(parent, f".{name}.ckpttool-partial")
    output, replaced = os.path.join(work, "output"), os.path.join(parent, f".{name}.ckpttool-replaced")
    with ExitStack() as cleanup:
        with storage_errors("create", destination):
            for folder in reversed([path for path in ancestry(parent) if not os.path.exists(path)]):
                os.makedirs(folder, exist_ok=True)
                cleanup.callback(_remove_if_empty, folder)
            cleanup.callback(os.close, _lock(work, destination))
            cleanup.callback(shutil.rmtree, work, ignore_errors=True)
            _remove(output)
            if os.path.lexists(replaced) and not os.path.lexists(target):
                os.rename(replaced, target)  # an earlier run was killed between its two renames
        ensure_vacant(destination, force)
        staging = Staging(output, destination)
        try:
            yield staging
        finally:
            for sink in staging.sinks:
                with suppress(OSError):
                    sink.close()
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
    with storage_errors("remove", path), suppress(FileNotFoundError):
        os.unlink(path)


def replace_file(path: str, data: bytes) -> None:
    with staged(path, force=True) as staging:
        sink = staging.create("")
        sink.write(memoryview(data))
        sink.finish()

"""Makes every change that ckpttool makes to a local file system, so that a test can fail each in turn.

Errors are the system's own `OSError`s, and none is taken for "not there". Symbolic links are never followed.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import closing, suppress

_WRITE_BEHIND = 8 << 20
_AT_FDCWD, _RENAME_EXCHANGE, _KEEP_SIZE = -100, 2, 1
_NO_LOCKS = (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP, errno.EBADF)
_NO_LINKS = (errno.EPERM, errno.EACCES, errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EXDEV, errno.EMLINK)
_NO_RENAME = (errno.ENOSYS, errno.EOPNOTSUPP, errno.EPERM, errno.EXDEV, errno.EMFILE)  # the last is gcsfuse's


class NewFile:
    """A new file is written from start to end. It must not exist, unless it is to be overwritten."""

    def __init__(self, path: str, size: int = 0, overwrite: bool = False) -> None:
        if_there = os.O_TRUNC | os.O_NOFOLLOW if overwrite else os.O_EXCL
        self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | if_there, 0o666)
        self._written = self._flushed = 0
        # A hint, which saves the kernel a third of its work. Not `posix_fallocate`: on NFS that writes every block.
        if size > _WRITE_BEHIND and (reserve := getattr(ctypes.CDLL(None), "fallocate64", None)):
            reserve(self._descriptor, _KEEP_SIZE, ctypes.c_int64(0), ctypes.c_int64(size))

    def write(self, data: memoryview) -> None:
        self._written += len(data)
        while len(data):
            data = data[os.write(self._descriptor, data) :]
        if self._written - self._flushed >= _WRITE_BEHIND and hasattr(os, "posix_fadvise"):
            # This starts the write to disk now, so that it overlaps our work and the final sync has little to wait for.
            # It also frees the pages that have arrived, so that the output does not push all else out of the cache.
            with suppress(OSError):
                os.posix_fadvise(self._descriptor, 0, self._written, os.POSIX_FADV_DONTNEED)
            self._flushed = self._written

    def take_mode(self, mode: int) -> None:
        with suppress(PermissionError):  # a file system without modes
            os.fchmod(self._descriptor, stat.S_IMODE(mode) & 0o666)

    def sync(self) -> os.stat_result:
        os.fsync(self._descriptor)
        return os.fstat(self._descriptor)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


def write_file(path: str, data: bytes, overwrite: bool = False, sync: bool = True, mode: int | None = None) -> None:
    with closing(NewFile(path, overwrite=overwrite)) as file:
        if mode is not None:
            file.take_mode(mode)
        file.write(memoryview(data))
        if sync:
            file.sync()


def status(path: str) -> os.stat_result | None:
    try:
        return os.lstat(path)
    except (FileNotFoundError, NotADirectoryError):
        return None


def is_folder(path: str) -> bool:
    return (found := status(path)) is not None and stat.S_ISDIR(found.st_mode)


def tree(path: str) -> Iterator[tuple[str, os.stat_result]]:
    """Yields all that is at or below a path, each folder after its content."""
    if found := status(path):
        for name in os.listdir(path) if stat.S_ISDIR(found.st_mode) else ():
            yield from tree(os.path.join(path, name))
        yield path, found


def files_below(path: str) -> list[tuple[str, os.stat_result]]:
    return [(inner, found) for inner, found in tree(path) if not stat.S_ISDIR(found.st_mode)]


def folders_below(path: str) -> list[str]:
    return [inner for inner, found in tree(path) if stat.S_ISDIR(found.st_mode)]


def make_parents(path: str) -> None:
    if not status(parent := os.path.dirname(path)):
        make_parents(parent)
        make_folder(parent)


def make_folder(path: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(path)


def take_rights(folder: str, old: os.stat_result) -> None:
    """Gives new output the group and the mode of the empty folder whose place it takes."""
    with suppress(PermissionError):  # a file system without modes, or a group that is not ours
        inherits = old.st_mode & stat.S_ISGID
        for path in [folder, *(path for path, _ in tree(folder) if inherits)]:
            os.chown(path, -1, old.st_gid)
    with suppress(PermissionError):
        os.chmod(folder, stat.S_IMODE(old.st_mode) | stat.S_IRWXU)  # a folder is renamed only with the right to write


def take_mode_and_time(path: str, like: os.stat_result, modified_ns: int) -> None:
    with suppress(PermissionError):  # a file system without modes
        os.chmod(path, stat.S_IMODE(like.st_mode) & 0o666)
        os.utime(path, ns=(modified_ns, modified_ns))


def sync_folder(path: str) -> None:
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except PermissionError:  # a drop box, which may be written and not read
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):  # not every mount can sync a folder
            raise
    finally:
        os.close(descriptor)


def rename(old: str, new: str) -> None:
    os.rename(old, new)


def try_rename(old: str, new: str) -> bool:
    """Renames, and returns False where the file system does not rename such a thing."""
    try:
        os.rename(old, new)
    except OSError as error:
        if error.errno not in _NO_RENAME:
            raise
        return False
    return True


def exchange(first: str, second: str) -> bool:
    """Swaps two paths in one step, where the system can."""
    renameat2 = getattr(ctypes.CDLL(None), "renameat2", None)
    paths = (_AT_FDCWD, os.fsencode(first), _AT_FDCWD, os.fsencode(second))
    return renameat2 is not None and renameat2(*paths, _RENAME_EXCHANGE) == 0


def link(old: str, new: str) -> None:
    """Gives a file a second name, where the system can."""
    try:
        os.link(old, new, follow_symlinks=False)
    except OSError as error:
        if error.errno not in _NO_LINKS:
            raise


def remove(path: str) -> None:
    """Removes whatever is there, if anything is."""
    if is_folder(path):
        shutil.rmtree(path)
    else:
        unlink(path)


def remove_singly(path: str) -> None:
    """Removes a tree on a mounted bucket. There a folder may go with its last file, and refuse to be removed."""
    for inner, found in list(tree(path)):
        (remove_if_empty if stat.S_ISDIR(found.st_mode) else unlink)(inner)


def unlink(path: str) -> None:
    with suppress(FileNotFoundError):
        os.unlink(path)


def remove_if_empty(folder: str) -> None:
    with suppress(OSError):
        os.rmdir(folder)


def ensure_removable(path: str) -> None:
    """Raises what `remove` would run into halfway, and refuses to reach into another file system."""
    for folder in folders_below(path):
        if os.path.ismount(folder):
            raise OSError(errno.EBUSY, f"{folder} is a mount point")
        if not os.access(folder, os.W_OK | os.X_OK, effective_ids=os.access in os.supports_effective_ids):
            raise PermissionError(errno.EACCES, f"Permission denied: {folder} is read-only")


class Lock:
    """A lock is held until it is released or the process dies. Where the file system has none, it excludes nobody."""

    def __init__(self, path: str) -> None:
        """Raises `BlockingIOError` if another has it."""
        self._path, self._descriptor = path, os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o666)
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The holder before us removes the file on its way out, and a third may have made a new one.
            if not ((there := status(path)) and os.path.samestat(there, os.fstat(self._descriptor))):
                raise BlockingIOError
        except OSError as error:
            if error.errno not in _NO_LOCKS:
                os.close(self._descriptor)
                raise

    def release(self) -> None:
        with suppress(OSError):
            os.unlink(self._path)
        with suppress(OSError):
            os.close(self._descriptor)

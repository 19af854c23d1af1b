"""Reads the files and folders of a local disk, or of anything that is mounted like one."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ckpttool.core.errors import StorageError
from ckpttool.storage.backends import disk
from ckpttool.storage.backends.base import LITTER, File, FileSystem, Folder, changed, failure, storage_errors
from ckpttool.storage.descriptors import POOL
from ckpttool.storage.mounts import makes_up_inodes
from ckpttool.storage.urls import joined


class _Inode(NamedTuple):
    """An inode's time shows a write even if the file's own time is set back. New links or rights move it too."""

    changed_ns: int
    links_and_rights: tuple[int, ...]

    @staticmethod
    def of(status: os.stat_result) -> _Inode:
        return _Inode(status.st_ctime_ns, (status.st_nlink, status.st_mode, status.st_uid, status.st_gid))

    def is_intact(self, status: os.stat_result) -> bool:
        if status.st_ctime_ns == self.changed_ns:
            return True
        return status.st_nlink > 0 and _Inode.of(status).links_and_rights != self.links_and_rights


@dataclass(frozen=True)
class LocalFile(File):
    inode: int
    listed: _Inode = field(compare=False, repr=False)

    @property
    def identity(self) -> object:
        return self.inode or self.path

    @property
    def changed_ns(self) -> int:
        return self.listed.changed_ns

    def _read(self, offset: int, buffer: memoryview) -> None:
        key = self.path, self.inode, self.modified_ns
        try:
            descriptor = POOL.acquire(key, self.path)
            try:
                while len(buffer) and (count := os.preadv(descriptor, [buffer], offset)):
                    buffer, offset = buffer[count:], offset + count
                # After the read: a writer moves the file's times before it moves its bytes.
                if len(buffer) or not self._is(os.fstat(descriptor)):
                    raise changed(self.path)
            finally:
                POOL.release(key)
        except OSError as error:
            raise self._unreadable(error) from error

    def ensure_unchanged(self) -> None:
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        if not self._is(status):
            raise changed(self.path)

    def _is(self, status: os.stat_result) -> bool:
        if status.st_size > self.size and status.st_ino == self.inode and self.is_log:
            return True
        if status.st_mtime_ns != self.modified_ns or status.st_size != self.size:
            return False
        same_inode = status.st_ino == self.inode and self.listed.is_intact(status)
        return same_inode or makes_up_inodes(status.st_dev)

    def _unreadable(self, error: OSError) -> StorageError:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return StorageError(f"{self.path} was moved or deleted while it was being read")
        return failure("read", self.path, error)


@dataclass(frozen=True)
class LocalFolder(Folder):
    @cached_property
    def parent(self) -> Folder:
        return LocalFolder(joined(self.path, os.pardir), optional=True)

    def listing(self) -> Iterable[tuple[str, File | Folder]]:
        with storage_errors("list", self.path):
            names = [name for name in os.listdir(self.path) if not LITTER.fullmatch(name)]
        return ((name, entry) for name in names if (entry := DISK.entry(self.path_of(name))))

    def has(self, name: str) -> bool:
        """Does not list the folder for this, since a run may hold thousands of them."""
        return super().has(name) if "_entries" in vars(self) else os.path.exists(self.path_of(name))


class LocalDisk(FileSystem):
    def entry(self, path: str) -> File | Folder | None:
        with storage_errors("read", path):
            try:
                status = os.stat(path)
            except OSError as error:
                if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                    raise
                return None
        if stat.S_ISREG(status.st_mode):
            return LocalFile(path, status.st_size, status.st_mtime_ns, status.st_ino, _Inode.of(status))
        return LocalFolder(path) if stat.S_ISDIR(status.st_mode) else None

    def folder(self, path: str) -> Folder:
        return LocalFolder(path)

    def ensure_unchanged(self, files: Sequence[File]) -> None:
        for file in files:
            assert isinstance(file, LocalFile)
            file.ensure_unchanged()

    def versions(self, path: str) -> dict[str, str]:
        return {inner[len(path) + 1 :]: self.version(found) for inner, found in disk.files_below(path)}

    def version(self, status: os.stat_result) -> str:
        return f"{status.st_size}:{status.st_mtime_ns}"

    def write(self, path: str, data: bytes) -> None:
        """Does not sync: this writes the journal, and losing that only costs writing some files again."""
        disk.remove(path)
        disk.write_file(path, data, sync=False)

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            with storage_errors("remove", path):
                disk.unlink(path)
                with suppress(FileNotFoundError):  # in a mounted bucket, a folder goes with its last file
                    disk.sync_folder(os.path.dirname(path) or os.curdir)


class MountedBucket(LocalDisk):
    """On gcsfuse or Mountpoint, a file's time may move after it is closed, so only its size is relied on."""

    def version(self, status: os.stat_result) -> str:
        return str(status.st_size)

    def read(self, file: File) -> bytes:
        with suppress(FileNotFoundError, NotADirectoryError), open(file.path, "rb") as opened:
            return opened.read()
        return b""

    def write(self, path: str, data: bytes, overwrite: bool = False) -> None:
        disk.make_parents(path)
        disk.write_file(path, data, overwrite=overwrite)

    def remove(self, paths: Iterable[str]) -> None:
        for path in paths:
            disk.unlink(path)


DISK, MOUNT = LocalDisk(), MountedBucket()

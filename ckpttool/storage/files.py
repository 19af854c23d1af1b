"""Folders and files to read from."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property

from ckpttool.shards.errors import StorageError, damaged
from ckpttool.shards.findings import Code
from ckpttool.storage.descriptors import POOL
from ckpttool.storage.urls import is_url, joined, plain_path

# Left by macOS, Windows, NFS and ckpttool's own unfinished writes; never part of a checkpoint.
_LITTER = re.compile(r"\._.*|\.DS_Store|Thumbs\.db|desktop\.ini|\.nfs[0-9a-fA-F]+|\..*\.ckpttool-(partial|replaced)")


class UnreachableError(StorageError):
    """A store or another rank does not answer. Later it may."""


def changed(path: str) -> StorageError:
    return StorageError(f"{path} changed while it was being read; is a save still running?")


@contextmanager
def storage_errors(action: str, path: str) -> Iterator[None]:
    """A failure of the storage is never reported as damage."""
    try:
        yield
    except OSError as error:
        raise StorageError(f"cannot {action} {path}: {error.strerror or error}") from error


@dataclass(frozen=True)
class File:
    """A file as it was when it was listed."""

    path: str
    size: int
    modified_ns: int
    inode: int

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def stamp(self) -> str:
        """Differs once the file has been written again."""
        return str(self.modified_ns)

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset < 0 or offset + len(buffer) > self.size:
            raise damaged(Code.FILE_SHORT, f"has {self.size} bytes, and needs {offset + len(buffer)}", self.path)
        self._read(offset, buffer)

    def _read(self, offset: int, buffer: memoryview) -> None:
        with storage_errors("read", self.path):
            descriptor = POOL.acquire(self, self.path)
            try:
                while len(buffer):
                    count = os.preadv(descriptor, [buffer], offset)
                    if not count:
                        raise StorageError(f"{self.path} was cut short while it was being read")
                    buffer, offset = buffer[count:], offset + count
            finally:
                POOL.release(self)

    def ensure_unchanged(self) -> None:
        if entry_at(self.path) != self:
            raise changed(self.path)


@dataclass(frozen=True)
class Folder:
    """Listed once, on first use. Symbolic links are followed."""

    path: str

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def places(self) -> Sequence[Folder]:
        """The real folders that this one stands for."""
        return (self,)

    @cached_property
    def parent(self) -> Folder:
        return folder_at(self.path).parent if is_url(self.path) else Folder(joined(self.path, os.pardir))

    @cached_property
    def _entries(self) -> dict[str, File | Folder]:
        entries = dict(self.listing())
        return {name: entries[name] for name in sorted(entries) if not _LITTER.fullmatch(name)}

    def listing(self) -> Iterable[tuple[str, File | Folder]]:
        if is_url(self.path):
            return folder_at(self.path).listing()
        with storage_errors("list", self.path):
            names = [name for name in os.listdir(self.path) if not _LITTER.fullmatch(name)]
        return ((name, entry) for name in names if (entry := entry_at(self.path_of(name))))

    @cached_property
    def files(self) -> Mapping[str, File]:
        return {name: entry for name, entry in self._entries.items() if isinstance(entry, File)}

    @cached_property
    def folders(self) -> Mapping[str, Folder]:
        return {name: entry for name, entry in self._entries.items() if isinstance(entry, Folder)}

    def path_of(self, relative: str) -> str:
        return joined(self.path, relative)

    def find(self, relative: str) -> File | None:
        """A file below this folder. Names come from listings, so `..` or an absolute path finds nothing."""
        *parents, name = relative.removeprefix("./").split("/")
        folder = self
        for parent in parents:
            if parent not in folder.folders:
                return None
            folder = folder.folders[parent]
        return folder.files.get(name)

    def require(self, relative: str) -> File:
        if file := self.find(relative):
            return file
        raise damaged(Code.FILE_MISSING, "is missing", self.path_of(relative))

    def walk(self, _above: frozenset[str] = frozenset()) -> Iterator[tuple[str, File]]:
        """Every file below this folder, with its relative path."""
        real = os.path.realpath(self.path)
        if real in _above:  # a symbolic link that loops
            return
        yield from self.files.items()
        for name, folder in self.folders.items():
            for relative, file in folder.walk(_above | {real}):
                yield f"{name}/{relative}", file


def entry_at(path: str) -> File | Folder | None:
    """None for anything but a regular file or a folder, a dangling link included."""
    if is_url(path := plain_path(path)):
        from ckpttool.storage.objects import object_at

        return object_at(path)
    with storage_errors("read", path):
        try:
            status = os.stat(path)
        except (FileNotFoundError, NotADirectoryError):
            return None
    if stat.S_ISDIR(status.st_mode):
        return Folder(path)
    return File(path, status.st_size, status.st_mtime_ns, status.st_ino) if stat.S_ISREG(status.st_mode) else None


def folder_at(path: str) -> Folder:
    """Without looking whether it is there."""
    if not is_url(path := plain_path(path)):
        return Folder(path)
    from ckpttool.storage.objects import ObjectFolder

    return ObjectFolder(path)


def folder_of(file: File) -> Folder:
    return folder_at(file.path).parent if is_url(file.path) else Folder(os.path.dirname(file.path) or os.curdir)


def ensure_all_unchanged(files: Iterable[File]) -> None:
    objects = []
    for file in files:
        if is_url(file.path):
            objects.append(file)
        else:
            file.ensure_unchanged()
    if objects:
        from ckpttool.storage.objects import as_they_are_now

        for file, now in zip(objects, as_they_are_now([file.path for file in objects]), strict=True):
            if now != file:
                raise changed(file.path)


def ancestry(path: str) -> Iterator[str]:
    """An absolute path, then each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path

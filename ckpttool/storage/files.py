"""Folders and files to read from."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from ckpttool.core.errors import StorageError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import NESTING, WAYS_TO_A_FOLDER
from ckpttool.storage.descriptors import POOL
from ckpttool.storage.mounts import makes_up_inodes
from ckpttool.storage.urls import is_url, joined, plain_path

_LITTER = re.compile(
    r"""
      \._.* | \.DS_Store | __MACOSX | \.AppleDouble           # macOS
    | Thumbs\.db | desktop\.ini | .*:Zone\.Identifier         # Windows
    | \.nfs.* | \.fuse_hidden.* | \.smbdelete.*               # deleted while they were open
    | \..+\.[A-Za-z0-9]{6} | \.~tmp~ | \.rsync-partial        # rsync's unfinished copies
    | \..+\.sw[op] | \.ipynb_checkpoints                      # editors
    | \..*\.ckpttool-(partial|replaced) | \.ckpttool-pruned
    """,
    re.VERBOSE | re.DOTALL,
)
"""Names that are never part of a checkpoint, and that no listing shows."""

Enter = Callable[[str, "Folder"], bool]


class UnreachableError(StorageError):
    """A store or another rank does not answer. Later it may."""


class DeniedError(StorageError):
    """No permission. What lies behind it may be perfectly good."""


def changed(path: str) -> StorageError:
    return StorageError(f"{path} changed while it was being read; is a save still running?")


@contextmanager
def storage_errors(action: str, path: str) -> Iterator[None]:
    """A failure of the storage is never reported as damage."""
    try:
        yield
    except OSError as error:
        raise _failure(action, path, error) from error


def _failure(action: str, path: str, error: OSError) -> StorageError:
    kind = DeniedError if isinstance(error, PermissionError) else StorageError
    return kind(f"cannot {action} {path}: {error.strerror or error}")


class _Inode(NamedTuple):
    """Its time shows a write even if the writer sets the file's own time back. The rest moves it too, harmlessly."""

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
class File:
    """A file as it was when it was listed. A read gives the bytes that it had then, or raises."""

    path: str
    size: int
    modified_ns: int
    inode: int
    listed: _Inode | None = field(default=None, compare=False, repr=False, kw_only=True)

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
        """For a local file; `ensure_all_unchanged` takes any."""
        try:
            status = os.stat(self.path)
        except OSError as error:
            raise self._unreadable(error) from error
        if not self._is(status):
            raise changed(self.path)

    def _is(self, status: os.stat_result) -> bool:
        if status.st_mtime_ns != self.modified_ns or status.st_size != self.size:
            return False
        same_inode = status.st_ino == self.inode and (self.listed is None or self.listed.is_intact(status))
        return same_inode or makes_up_inodes(status.st_dev)

    def _unreadable(self, error: OSError) -> StorageError:
        if error.errno in (errno.ENOENT, errno.ENOTDIR):
            return StorageError(f"{self.path} was moved or deleted while it was being read")
        return _failure("read", self.path, error)


@dataclass(frozen=True)
class Folder:
    """Listed once, on first use. Symbolic links are followed."""

    path: str
    optional: bool = field(default=False, compare=False, kw_only=True)
    """The user did not name it, and may well have no right to list it. Then it seems empty."""

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def places(self) -> Sequence[Folder]:
        """The real folders that this one stands for."""
        return (self,)

    @cached_property
    def parent(self) -> Folder:
        if is_url(self.path):
            return folder_at(self.path).parent
        return Folder(joined(self.path, os.pardir), optional=True)

    @cached_property
    def _entries(self) -> dict[str, File | Folder]:
        try:
            entries = dict(self.listing())
        except DeniedError:
            if not self.optional:
                raise
            return {}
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

    def find_folder(self, relative: str) -> Folder | None:
        """As `find`, for a folder."""
        folder: Folder | None = self
        for name in relative.split("/"):
            folder = folder.folders.get(name) if folder else None
        return folder

    def require(self, relative: str) -> File:
        if file := self.find(relative):
            return file
        raise damaged(Code.FILE_MISSING, "is missing", self.path_of(relative))

    def has(self, name: str) -> bool:
        """Whether it has such a file or folder. A local one is not listed for this: a run may hold thousands."""
        if type(self) is Folder and "_entries" not in vars(self) and not is_url(self.path):
            return os.path.exists(self.path_of(name))
        return name in self._entries

    def walk(self, enter: Enter = lambda path, folder: True) -> Iterator[tuple[str, File]]:
        """Every file below this folder, with its relative path. `enter` may leave folders out."""
        return self._walk("", enter, frozenset(), Counter())

    def _walk(self, at: str, enter: Enter, above: frozenset[str], visits: Counter[str]) -> Iterator[tuple[str, File]]:
        real = os.path.realpath(self.path)
        if real in above:  # a symbolic link that loops
            return
        visits[real] += 1
        WAYS_TO_A_FOLDER.check(visits[real], real)  # two links at each level double them
        NESTING.check(len(above), real)
        if at and not enter(at[:-1], self):
            return
        yield from ((at + name, file) for name, file in self.files.items())
        for name, folder in self.folders.items():
            yield from folder._walk(f"{at}{name}/", enter, above | {real}, visits)


def entry_at(path: str) -> File | Folder | None:
    """None for anything but a regular file or a folder, a dangling link included."""
    if is_url(path := plain_path(path)):
        from ckpttool.storage.backends.objects import object_at

        return object_at(path)
    with storage_errors("read", path):
        try:
            status = os.stat(path)
        except OSError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG):
                raise
            return None
    if stat.S_ISDIR(status.st_mode):
        return Folder(path)
    if not stat.S_ISREG(status.st_mode):
        return None
    return File(path, status.st_size, status.st_mtime_ns, status.st_ino, listed=_Inode.of(status))


def dangling_link(path: str) -> str | None:
    """Says so if the path is one, as in a Hugging Face snapshot that was copied without its blobs."""
    try:
        return None if os.path.exists(path) else f"is a symbolic link to {os.readlink(path)}, which is not there"
    except (OSError, ValueError):
        return None


def dangling_links(folder: Folder) -> dict[str, str]:
    """The same for each one in a local folder, by its name."""
    with suppress(OSError):
        unlisted = sorted(set(os.listdir(folder.path)) - folder.files.keys() - folder.folders.keys())
        links = {name: dangling_link(folder.path_of(name)) for name in unlisted if not _LITTER.fullmatch(name)}
        return {name: link for name, link in links.items() if link}
    return {}


def folder_at(path: str) -> Folder:
    """Without looking whether it is there."""
    if not is_url(path := plain_path(path)):
        return Folder(path)
    from ckpttool.storage.backends.objects import ObjectFolder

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
        from ckpttool.storage.backends.objects import as_they_are_now

        for file, now in zip(objects, as_they_are_now([file.path for file in objects]), strict=True):
            if now != file:
                raise changed(file.path)


def ancestry(path: str) -> Iterator[str]:
    """An absolute path, then each folder above it."""
    yield path
    while path != (path := os.path.dirname(path)):
        yield path

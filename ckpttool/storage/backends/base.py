"""Defines what every back end provides: a `FileSystem`, with its kinds of `File` and `Folder`."""

from __future__ import annotations

import os
import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import StorageError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import NESTING, WAYS_TO_A_FOLDER
from ckpttool.storage.urls import joined

_LOG = re.compile(
    r".*\.(log|out|err|jsonl|csv|tsv)|(.*[-_.])?(logs?|stdout|stderr)([-_.\d].*)?\.txt|events\.out\.tfevents\..*"
)
LITTER = re.compile(
    r"""
      \._.* | \.DS_Store | __MACOSX | \.AppleDouble           # macOS
    | Thumbs\.db | desktop\.ini | .*:Zone\.Identifier         # Windows
    | \.nfs.* | \.fuse_hidden.* | \.smbdelete.*               # deleted while they were open
    | \..+\.[A-Za-z0-9]{6} | \.~tmp~ | \.rsync-partial        # rsync's unfinished copies
    | \..+\.sw[op] | \.ipynb_checkpoints                      # editors
    | \..*\.ckpttool-(partial|replaced) | \.ckpttool-(pruned|diagnosis)
    """,
    re.VERBOSE | re.DOTALL,
)
"""Names that are never part of a checkpoint, and that no listing shows."""

Enter = Callable[[str, "Folder"], bool]


class UnreachableError(StorageError):
    """A store or another rank does not answer. Later it may."""


class DeniedError(StorageError):
    """Permission was denied. What lies behind it may be perfectly good."""


def changed(path: str) -> StorageError:
    return StorageError(f"{path} changed while it was being read; is a save still running?")


@contextmanager
def storage_errors(action: str, path: str) -> Iterator[None]:
    """Turns the system's errors into `StorageError`, so that a failure of the storage is never reported as damage."""
    try:
        yield
    except OSError as error:
        raise failure(action, path, error) from error


def failure(action: str, path: str, error: OSError) -> StorageError:
    kind = DeniedError if isinstance(error, PermissionError) else StorageError
    return kind(f"cannot {action} {path}: {error.strerror or error}")


class FileSystem(ABC):
    """A file system is a local disk, a mounted bucket or an object store. `commit/` writes the large files."""

    @abstractmethod
    def entry(self, path: str) -> File | Folder | None:
        """Returns None for anything but a regular file or a folder, a dangling link included."""

    @abstractmethod
    def folder(self, path: str) -> Folder:
        """Returns the folder at a path, without looking whether it is there."""

    @abstractmethod
    def ensure_unchanged(self, files: Sequence[File]) -> None:
        """Raises unless each file is as it was when it was listed."""

    @abstractmethod
    def versions(self, path: str) -> dict[str, str]:
        """Maps the relative path of each file below `path` to a text that changes when the file is written again."""

    def read(self, file: File) -> bytes:
        return read_bytes(file)

    @abstractmethod
    def write(self, path: str, data: bytes) -> None:
        """Writes a small file. Only in an object store is that atomic."""

    @abstractmethod
    def remove(self, paths: Iterable[str]) -> None:
        """Removes those of the files that are there."""


@dataclass(frozen=True)
class File(ABC):
    """A file stands for the bytes that it had when it was listed. A read gives those, or raises."""

    path: str
    size: int
    modified_ns: int

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def is_log(self) -> bool:
        """A job may still be appending to it, which leaves the listed bytes as they were."""
        return bool(_LOG.fullmatch(self.name))

    @property
    def stamp(self) -> str:
        """Differs once the file has been written again."""
        return str(self.modified_ns)

    @property
    def identity(self) -> object:
        """Is equal for one file that is reached by two paths."""
        return self.path

    @property
    def changed_ns(self) -> int | None:
        """Tells when the inode last changed. No copy can keep that time."""
        return None

    def read_into(self, offset: int, buffer: memoryview) -> None:
        if offset < 0 or offset + len(buffer) > self.size:
            raise damaged(Code.FILE_SHORT, f"has {self.size} bytes, and needs {offset + len(buffer)}", self.path)
        self._read(offset, buffer)

    @abstractmethod
    def _read(self, offset: int, buffer: memoryview) -> None: ...


@dataclass(frozen=True)
class Folder(ABC):
    """A folder is listed once, on first use. Symbolic links are followed."""

    path: str
    optional: bool = field(default=False, compare=False, kw_only=True)
    """The user did not name it, and may well have no right to list it. Then it seems empty."""

    @property
    def name(self) -> str:
        return os.path.basename(os.path.abspath(self.path))

    @property
    def places(self) -> Sequence[Folder]:
        """Returns the real folders that this one stands for."""
        return (self,)

    @property
    @abstractmethod
    def parent(self) -> Folder: ...

    @abstractmethod
    def listing(self) -> Iterable[tuple[str, File | Folder]]: ...

    @cached_property
    def _entries(self) -> dict[str, File | Folder]:
        try:
            entries = dict(self.listing())
        except DeniedError:
            if not self.optional:
                raise
            return {}
        return {name: entries[name] for name in sorted(entries) if not LITTER.fullmatch(name)}

    @cached_property
    def files(self) -> Mapping[str, File]:
        return {name: entry for name, entry in self._entries.items() if isinstance(entry, File)}

    @cached_property
    def folders(self) -> Mapping[str, Folder]:
        return {name: entry for name, entry in self._entries.items() if isinstance(entry, Folder)}

    def path_of(self, relative: str) -> str:
        return joined(self.path, relative)

    def find(self, relative: str) -> File | None:
        """Finds a file below this folder. Names come from listings, so `..` or an absolute path finds nothing."""
        above, slash, name = relative.removeprefix("./").rpartition("/")
        folder = self.find_folder(above) if slash else self
        return folder.files.get(name) if folder else None

    def find_folder(self, relative: str) -> Folder | None:
        """Finds a folder below this one, as `find` does a file."""
        folder: Folder | None = self
        for name in relative.split("/"):
            folder = folder.folders.get(name) if folder else None
        return folder

    def require(self, relative: str) -> File:
        if file := self.find(relative):
            return file
        raise damaged(Code.FILE_MISSING, "is missing", self.path_of(relative))

    def has(self, name: str) -> bool:
        return name in self._entries

    def walk(self, enter: Enter = lambda path, folder: True) -> Iterator[tuple[str, File]]:
        """Yields every file below this folder, with its relative path. `enter` may leave folders out."""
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

"""Files and folders in an object store."""

from __future__ import annotations

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpttool.core.errors import StorageError
from ckpttool.storage.backends.object_store import Listing, Stat, store_at
from ckpttool.storage.files import DeniedError, File, Folder, UnreachableError, changed
from ckpttool.storage.readahead import READ_AHEAD
from ckpttool.storage.urls import joined


@dataclass(frozen=True)
class ObjectFile(File):
    version: str

    @property
    def stamp(self) -> str:
        return self.version

    def _read(self, offset: int, buffer: memoryview) -> None:
        READ_AHEAD.read_into(self, self.size, self._fetch, offset, buffer)

    def _fetch(self, start: int, stop: int) -> bytes:
        try:
            return store_at(self.path).read(self.path, start, stop, self.version)
        except FileNotFoundError:
            raise changed(self.path) from None


@dataclass(frozen=True)
class ObjectFolder(Folder):
    known: Listing | None = field(default=None, compare=False, repr=False)
    """What is below it, if the listing of a folder above has told."""

    @cached_property
    def parent(self) -> Folder:
        return ObjectFolder(joined(self.path, ".."), optional=True)

    def listing(self) -> Iterator[tuple[str, File | Folder]]:
        below: dict[str, Listing] = {}
        for relative, stat in self._below().items():
            name, _, rest = relative.partition("/")
            if name in ("", ".", ".."):  # legal in a key, and no path leads there
                continue
            if rest:
                below.setdefault(name, {})[rest] = stat
            else:
                yield name, _file(self.path_of(name), stat) if stat else ObjectFolder(self.path_of(name))
        for name, known in below.items():
            yield name, ObjectFolder(self.path_of(name), known)

    def _below(self) -> Listing:
        try:
            return store_at(self.path).listing(self.path) if self.known is None else self.known
        except StorageError as error:
            if not self.optional or isinstance(error, UnreachableError):
                raise
            return {}


def object_at(url: str) -> File | Folder | None:
    """A folder exists if something is in it."""
    url = joined(url)
    if stat := store_at(url).stat(url):
        file = _file(url, stat)
        # Some tools mark a folder with an empty object of its name.
        return file if file.size or not (known := store_at(url).listing(url)) else ObjectFolder(url, known)
    return ObjectFolder(url, known) if (known := store_at(url).listing(url)) else None


def as_they_are_now(urls: Sequence[str]) -> Iterable[File | None]:
    """By listing their folders, which takes a thousandth of the requests that asking for each would."""
    if len(urls) == 1:
        return [_file_at(urls[0])]
    by_bucket: dict[tuple[str, ...], list[str]] = {}
    for url in urls:
        by_bucket.setdefault(tuple(url.split("/")[:3]), []).append(url)
    found: dict[str, File | None] = {}
    for together in by_bucket.values():
        top = ObjectFolder(posixpath.commonprefix(together).rpartition("/")[0])
        try:
            found |= {url: top.find(url[len(top.path) + 1 :]) for url in together}
        except DeniedError:  # a role may have two prefixes, and not the folder above them
            found |= {url: _file_at(url) for url in together}
    return [found[url] for url in urls]


def _file_at(url: str) -> File | None:
    return _file(url, stat) if (stat := store_at(url).stat(url)) else None


def _file(url: str, stat: Stat) -> ObjectFile:
    return ObjectFile(url, stat.size, stat.modified_ns, 0, stat.version)

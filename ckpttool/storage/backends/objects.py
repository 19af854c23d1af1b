"""Presents the objects in a store as files and folders, and chooses the client for a URL."""

from __future__ import annotations

import os
import posixpath
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property, lru_cache

from ckpttool.core.errors import StorageError, UsageError
from ckpttool.core.grouping import grouped
from ckpttool.storage.backends.base import DeniedError, File, FileSystem, Folder, UnreachableError, changed
from ckpttool.storage.backends.clouds import CloudStore
from ckpttool.storage.backends.object_store import Listing, Store
from ckpttool.storage.readahead import READ_AHEAD
from ckpttool.storage.urls import joined

_SETTINGS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "AWS_PROFILE", "AWS_ACCESS_KEY_ID", "AWS_SESSION_TOKEN")
_HUB = "hf://"
_CLOUDS = {"gs": "gcs", "gcs": "gcs", "az": "azure", "abfs": "azure", "abfss": "azure"}
"""The extra that each of these schemes needs."""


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
                yield name, ObjectFile(self.path_of(name), *stat) if stat else ObjectFolder(self.path_of(name))
        for name, known in below.items():
            yield name, ObjectFolder(self.path_of(name), known)

    def _below(self) -> Listing:
        try:
            return store_at(self.path).listing(self.path) if self.known is None else self.known
        except StorageError as error:
            if not self.optional or isinstance(error, UnreachableError):
                raise
            return {}


class ObjectStores(FileSystem):
    def entry(self, path: str) -> File | Folder | None:
        """Takes a folder to exist if something is in it."""
        file = _file_at(url := joined(path))
        # Some tools mark a folder with an empty object of its name.
        known = None if file and file.size else store_at(url).listing(url)
        return ObjectFolder(url, known) if known else file

    def folder(self, path: str) -> Folder:
        return ObjectFolder(path)

    def ensure_unchanged(self, files: Sequence[File]) -> None:
        """Lists their folders, which takes a thousandth of the requests that asking for each file would."""
        for together in grouped(files, lambda file: tuple(file.path.split("/")[:3])).values():
            urls = [file.path for file in together]
            top = ObjectFolder(posixpath.commonprefix(urls).rpartition("/")[0])
            try:
                found = [top.find(url[len(top.path) + 1 :]) if len(urls) > 1 else _file_at(url) for url in urls]
            except DeniedError:  # a role may have two prefixes, and not the folder above them
                found = list(map(_file_at, urls))
            for file, now in zip(together, found, strict=True):
                if now != file:
                    raise changed(file.path)

    def versions(self, path: str) -> dict[str, str]:
        return {relative: file.stamp for relative, file in ObjectFolder(path).walk()}

    def write(self, path: str, data: bytes) -> None:
        store_at(path).put(path, data)

    def remove(self, paths: Iterable[str]) -> None:
        if urls := list(paths):
            store_at(urls[0]).remove(urls)


OBJECTS = ObjectStores()


def _file_at(url: str) -> File | None:
    return ObjectFile(url, *stat) if (stat := store_at(url).stat(url)) else None


def store_at(url: str) -> Store:
    scheme, _, rest = url.partition("://")
    return _store(scheme, rest.partition("/")[0], (os.getpid(), *map(os.environ.get, _SETTINGS)))


@lru_cache(maxsize=16)
def _store(scheme: str, top: str, circumstances: object) -> Store:
    """Connects once for each set of circumstances, as a connection survives neither a fork nor new settings."""
    try:
        if scheme in ("s3", "s3a"):
            from ckpttool.storage.backends.s3 import S3Store

            return S3Store.connected()
        if f"{scheme}://" == _HUB:
            from ckpttool.storage.backends.hub import HubStore

            return HubStore()
        from fsspec.core import url_to_fs

        if scheme in _CLOUDS:
            return CloudStore(url_to_fs(f"{scheme}://{top}", use_listings_cache=False, skip_instance_cache=True)[0])
        return Store(url_to_fs(f"{scheme}://{top}")[0])
    except ImportError as error:
        remedy = "it needs s3fs; install ckpttool's `s3` extra, or `pip install s3fs`" if "s3" in scheme else error
        if extra := _CLOUDS.get(scheme, scheme if f"{scheme}://" == _HUB else None):
            remedy = f"{error}; install ckpttool's `{extra}` extra"
        raise UsageError(f"cannot use {scheme}://: {remedy}") from error
    except Exception as error:
        raise StorageError(f"cannot use {scheme}://{top}: {error}") from error

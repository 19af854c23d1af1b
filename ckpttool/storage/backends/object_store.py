"""Defines the calls to an object store, for any fsspec file system. `s3.py` and `clouds.py` refine them."""

from __future__ import annotations

import os
import posixpath
import random
import time
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from datetime import datetime
from typing import Any, NamedTuple, Protocol, TypeVar

from ckpttool.core.errors import StorageError
from ckpttool.storage.backends.base import DeniedError, UnreachableError

T = TypeVar("T")

_ATTEMPTS, _FIRST_PAUSE, _LONGEST_PAUSE = 8, 0.2, 20.0


class Stat(NamedTuple):
    size: int
    modified_ns: int
    version: str
    """Changes whenever the content does, where the store tells."""


Listing = dict[str, Stat | None]
"""By relative path. None stands for a folder that is not listed; one that is shows as the paths below it."""


class Upload(Protocol):
    """An upload is an object that does not exist until it is published."""

    def write(self, data: memoryview) -> None: ...

    def publish(self) -> str:
        """Returns the object's version."""

    def abort(self) -> None:
        """Gives the upload up. It never raises, and does nothing once the object is published."""


class Store:
    def __init__(self, system: Any) -> None:
        self.system = system

    def stat(self, url: str) -> Stat | None:
        """Returns None for anything but a file."""
        with suppress(FileNotFoundError, NotADirectoryError):
            self.system.invalidate_cache()
            return _stat(self.attempt("read", url, lambda: self.system.info(self._path(url))))
        return None

    def listing(self, url: str) -> Listing:
        """Lists a folder, and returns nothing if there is none."""
        path, found = self._path(url), []
        with suppress(FileNotFoundError, NotADirectoryError):
            self.system.invalidate_cache()
            found = self.attempt("list", url, lambda: self.system.ls(path, detail=True))
        inside = (info for info in found if info["name"].strip("/") != path.strip("/"))
        return {posixpath.basename(info["name"].rstrip("/")): _stat(info) for info in inside}

    def read(self, url: str, start: int, stop: int, version: str) -> bytes:
        """Raises `FileNotFoundError` if that version of the object is gone."""
        return self.attempt(
            "read", url, lambda: whole(self.system.cat_file(self._path(url), start=start, end=stop), stop - start)
        )

    def put(self, url: str, data: bytes) -> str:
        """Returns the object's version."""
        self._make_parent(url)
        self.attempt("write", url, lambda: self.system.pipe_file(self._path(url), data))
        return self.version_of(url)

    def upload(self, url: str, size: int) -> Upload:
        return _Stream(self, url, size)

    def remove(self, urls: Iterable[str]) -> None:
        for url in urls:
            with suppress(FileNotFoundError):
                self.attempt("remove", url, lambda: self.system.rm_file(self._path(url)))  # noqa: B023

    def abort_uploads(self, prefix: str, urls: Collection[str]) -> None:
        """Aborts the uploads that a killed run began, where the store keeps such things."""

    def version_of(self, url: str) -> str:
        if (stat := self.stat(url)) is None:
            raise StorageError(f"{url} is not there after it was written")
        return stat.version

    def open_new(self, url: str, size: int) -> Any:
        self._make_parent(url)
        return self.attempt("write", url, lambda: self.system.open(self._path(url), "wb"))

    def attempt(self, action: str, url: str, call: Callable[[], T], repeatable: bool = True) -> T:
        """Repeats a call, with growing pauses, while its failure may pass. A failure of the store is never damage."""
        wanted = os.environ.get("AWS_MAX_ATTEMPTS", "")
        attempts = (int(wanted) if wanted.isdigit() else _ATTEMPTS) if repeatable else 1
        failures = 0
        while True:
            try:
                return call()
            except StorageError:
                raise
            except Exception as error:
                if not self.may_pass(error):
                    if isinstance(error, FileNotFoundError | NotADirectoryError) and action != "write":
                        raise
                    kind = DeniedError if self.is_denial(error) else StorageError
                    raise kind(f"cannot {action} {url}: {self.explained(error)}") from error
                if (failures := failures + 1) >= attempts:
                    message = f"cannot {action} {url} (attempts: {failures}): {self.explained(error)}"
                    raise UnreachableError(message) from error
            time.sleep(min(_FIRST_PAUSE * 2 ** (failures - 1), _LONGEST_PAUSE) * random.uniform(0.5, 1))

    def may_pass(self, error: Exception) -> bool:
        return isinstance(error, ConnectionError | TimeoutError)

    def is_denial(self, error: Exception) -> bool:
        return isinstance(error, PermissionError)

    def explained(self, error: Exception) -> str:
        return str(error) or type(error).__name__

    def _path(self, url: str) -> str:
        return str(self.system._strip_protocol(url.rpartition("::")[2]))

    def _make_parent(self, url: str) -> None:
        """Makes the parent where folders are real. A store without them would try to create the bucket."""
        if not self.system.async_impl:
            parent = posixpath.dirname(self._path(url))
            self.attempt("write", url, lambda: self.system.makedirs(parent, exist_ok=True))


class _Stream:
    """This upload goes through the file system's own file object, which does its own buffering and retrying."""

    def __init__(self, store: Store, url: str, size: int) -> None:
        self._store, self._url, self._file = store, url, store.open_new(url, size)

    def write(self, data: memoryview) -> None:
        self._store.attempt("write", self._url, lambda: self._file.write(data), repeatable=False)

    def publish(self) -> str:
        self._store.attempt("write", self._url, self._file.close, repeatable=False)
        self._file = None
        return self._store.version_of(self._url)

    def abort(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with suppress(Exception):
                file.discard()
            with suppress(AttributeError):
                file.closed = True  # or else collecting it would publish it
            with suppress(StorageError):
                self._store.remove([self._url])


def whole(data: bytes, length: int) -> bytes:
    if len(data) != length:
        raise ConnectionError(f"the store sent {len(data)} bytes of {length}")
    return data


def _stat(info: dict[str, Any]) -> Stat | None:
    if info["type"] == "directory":
        return None
    when = next(filter(None, map(info.get, ("mtime", "LastModified", "last_modified", "updated", "created"))), 0)
    seconds = when.timestamp() if isinstance(when, datetime) else when if isinstance(when, int | float) else 0
    version = next(filter(None, map(info.get, ("generation", "etag", "ETag"))), seconds)
    return Stat(info["size"] or 0, int(seconds) * 10**9, str(version).strip('"'))  # Azure quotes it only in a header

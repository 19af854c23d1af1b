"""Shows every rank the folders on all nodes' own disks. It reads its own, and asks a rank there for the others."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TypeVar

from ckpttool.containers.compressed import stored_record
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.errors import StorageError, UsageError
from ckpttool.core.grouping import collected
from ckpttool.engine.distributed.team import Holders, Team
from ckpttool.storage.backends.local import LocalFile, LocalFolder
from ckpttool.storage.files import File, Folder, ancestry, storage_errors
from ckpttool.storage.mounts import is_bucket
from ckpttool.storage.readahead import READ_AHEAD
from ckpttool.storage.urls import is_url, joined

T = TypeVar("T")

_PAUSES = (0.1, 0.4, 0.5, 1, 2, *[4] * 16)
"""Together longer than the 60 seconds for which an NFS client trusts what it knows of a folder (`acdirmax`)."""


@dataclass(frozen=True)
class Node:
    ranks: tuple[int, ...]
    team: Team = field(compare=False, repr=False)

    @property
    def is_here(self) -> bool:
        return self.team.rank in self.ranks

    @property
    def server(self) -> int:
        return self.ranks[self.team.rank % len(self.ranks)]


@dataclass(frozen=True)
class NodeFile(LocalFile):
    node: Node

    def _read(self, offset: int, buffer: memoryview) -> None:
        if self.node.is_here:
            super()._read(offset, buffer)
        else:
            READ_AHEAD.read_into(self, self.size, self._fetch, offset, buffer)

    def _fetch(self, start: int, stop: int) -> bytes:
        on_its_node = LocalFile(self.path, self.size, self.modified_ns, self.inode, self.listed)
        return self.node.team.read_from(self.node.server, on_its_node, start, stop)

    def ensure_unchanged(self) -> None:
        if self.node.is_here:
            super().ensure_unchanged()


@dataclass(frozen=True)
class NodeFolder(Folder):
    node: Node

    @cached_property
    def parent(self) -> Folder:
        return NodeFolder(joined(self.path, os.pardir), self.node)

    def listing(self) -> Iterator[tuple[str, File | Folder]]:
        node = self.node
        own = LocalFolder(self.path)
        for name, entry in own.listing() if node.is_here else node.team.list_from(node.server, self.path).items():
            if isinstance(entry, LocalFile):
                yield name, NodeFile(entry.path, entry.size, entry.modified_ns, entry.inode, entry.listed, node)
            else:
                yield name, NodeFolder(entry.path, node)


def holders_of(source: Source) -> Holders:
    file = stored_record(Record(source, 0, 0)).source
    return file.node.ranks if isinstance(file, NodeFile) else None


def on_all_nodes(folder: Folder | None, team: Team) -> Sequence[Folder]:
    """Returns the different folders that the ranks found under one argument: a single one if the storage is shared."""
    if team.size == 1:
        return [folder] if folder else []
    seen = team.exchange("folders", folder and (folder.path, _identity(folder.path)))
    return [
        folder if folder and len(ranks) == team.size else NodeFolder(path, Node(tuple(ranks), team))
        for (path, _), ranks in collected((view, rank) for rank, view in enumerate(seen) if view).items()
    ]


def _identity(path: str) -> tuple[int, ...]:
    """Returns a key that is the same on every client of a network file system, and that no copy can keep."""
    with storage_errors("read", path):
        if is_url(path) or is_bucket(path):  # a mounted bucket is shared, and each node makes up its own inode numbers
            return ()
        status = os.stat(path)
    return status.st_ino, status.st_ctime_ns


def once_visible(path: str, look: Callable[[], T]) -> T:
    """Repeats `look` while it fails, for as long as this node may not yet see what another has made at `path`.

    An NFS client remembers that a name was missing until it learns that the folder has changed. Opening the folder
    makes it ask the server, except on a mount with `nocto`, where only time helps.
    """
    for pause in () if is_url(path) else _PAUSES:
        with suppress(StorageError, UsageError):
            return look()
        for folder in reversed([*ancestry(os.path.abspath(path))]):
            with suppress(OSError):
                os.close(os.open(folder, os.O_RDONLY | os.O_DIRECTORY))
        time.sleep(pause)
    return look()


def wait_for(path: str) -> None:
    """Waits until this node sees a file or folder that rank 0 has made."""

    def look() -> None:
        if not (is_url(path) or os.path.exists(path)):
            raise UsageError(f"not every rank sees {path}; name a shared file system")

    once_visible(path, look)

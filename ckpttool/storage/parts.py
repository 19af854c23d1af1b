"""Presents several folders as one, where each is one node's share of a checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from ckpttool.storage.files import File, Folder


@dataclass(frozen=True)
class MergedFolder(Folder):
    """This folder has the path of its first part. A file that is in several parts is read from the first of them."""

    parts: tuple[Folder, ...]

    @property
    def places(self) -> Sequence[Folder]:
        return self.parts

    @cached_property
    def parent(self) -> Folder:
        return merged_folder([part.parent for part in self.parts])

    def listing(self) -> Iterator[tuple[str, File | Folder]]:
        for name in {name for part in self.parts for name in part.folders}:
            yield name, merged_folder([part.folders[name] for part in self.parts if name in part.folders])
        for part in reversed(self.parts):
            yield from part.files.items()


def merged_folder(parts: Sequence[Folder]) -> Folder:
    distinct = tuple(dict.fromkeys(parts))
    return MergedFolder(distinct[0].path, distinct) if len(distinct) > 1 else distinct[0]


def copies_below(folder: Folder) -> Iterator[list[File]]:
    """Yields each set of files that have one name in several parts, with the one that is read first."""
    if isinstance(folder, MergedFolder):
        for name in folder.files:
            if len(copies := copies_of(folder, name)) > 1:
                yield copies
        for inner in folder.folders.values():
            yield from copies_below(inner)


def copies_of(folder: Folder, name: str) -> list[File]:
    return [part.files[name] for part in folder.places if name in part.files]

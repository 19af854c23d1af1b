"""Joins the folders of one checkpoint: those given with `--part`, and those that other ranks see on their nodes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Sequence

from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import NotACheckpointError, UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.checksums.digests import XXH3, Hashing
from ckpttool.engine.distributed.nodes import holders_of, on_all_nodes
from ckpttool.engine.distributed.team import Team
from ckpttool.formats.base import Place
from ckpttool.storage.files import File, Folder, entry_at, folder_of
from ckpttool.storage.parts import copies_below, copies_of, merged_folder
from ckpttool.storage.urls import is_url, plain_path

Parts = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
"""Further folders of the same checkpoint, such as other nodes' disks."""
_SMALL = 1 << 20
"""Copies up to this size are compared even when no tensor data is to be read."""


def part_paths(parts: Parts) -> tuple[str, ...]:
    return (os.fspath(parts),) if isinstance(parts, str | os.PathLike) else tuple(os.fspath(part) for part in parts)


def in_parts(paths: Sequence[str], team: Team) -> tuple[Folder, File | None]:
    """Returns the first path's folder with the others' files added to it, and the file, if the path names one."""
    first, *others = entries = [_entry(path) for path in paths]
    if team.size == 1 and first and not others:
        return (folder_of(first), first) if isinstance(first, File) else (first, None)
    folders: list[Folder] = []
    for path, entry in zip(paths, entries, strict=True):
        if others and isinstance(entry, File):
            raise UsageError(f"{path} is a file; with --part, name each node's folder")
        if not (found := on_all_nodes(folder_of(entry) if isinstance(entry, File) else entry, team)):
            raise NotACheckpointError(f"{path}: no such file or folder")
        folders += found
    _require_one_level(folders)
    name = next(filter(None, team.exchange("file", first.name if isinstance(first, File) else None)), None)
    folder = merged_folder(folders)
    return folder, folder.require(name) if name else None


def _entry(path: str) -> File | Folder | None:
    if not (text := plain_path(path)) or is_url(text):
        return entry_at(text) if text else None
    # Only the file system knows where `..` leads after a symbolic link.
    return entry_at(os.path.realpath(text) if os.pardir in text.split("/")[1:] else os.path.normpath(text))


def _require_one_level(folders: Sequence[Folder]) -> None:
    """Refuses a run folder beside a step's folder, which would merge into a checkpoint that seems to lack files."""
    by_name = {folder.name: folder for folder in folders}
    for outer in folders if len(by_name) > 1 else ():
        for name in by_name.keys() & outer.folders.keys():
            inner, meant = by_name[name].path, outer.path_of(name)
            if inner != meant and name not in by_name[name].folders:
                raise UsageError(
                    f"{outer.path} and {inner} are not the same folder of each node; did you mean {meant}?"
                )


def disagreeing_copies(place: Place, own: Sequence[Source], read_data: bool, team: Team) -> Iterator[Finding]:
    """Compares each of the checkpoint's files with its copies in other parts. Each is hashed where it lies."""
    wanted = set(own)
    sets = [copies for copies in copies_below(place.home) if copies[0] in wanted]
    if place.run and place.pointer and not place.wrapped:
        sets.append(copies_of(place.run, place.pointer.name))
    pairs = [(first, copy) for first, *copies in sets for copy in copies if _stamp(copy) != _stamp(first)]
    hashed = [(a, b) for a, b in pairs if a.size == b.size and (read_data or a.size <= _SMALL)]
    numbers = {file: number for number, file in enumerate(dict.fromkeys(file for pair in hashed for file in pair))}
    mine = team.share(numbers, lambda file: file.size, holders_of)
    digests = dict(team.pooled("copies", ((numbers[file], Hashing(XXH3, file.size).digest(file)) for file in mine)))
    for first, copy in pairs:
        if copy.size != first.size:
            message = f"has {copy.size} bytes{_where(copy)}, and {first.size} in {first.path}{_where(first)}"
            yield Finding(Code.PARTS_DISAGREE, message, copy.path)
        elif copy in numbers and digests[numbers[copy]] != digests[numbers[first]]:
            yield Finding(Code.PARTS_DISAGREE, f"differs{_where(copy)} from {first.path}{_where(first)}", copy.path)


def _stamp(file: File) -> tuple[object, ...]:
    """Returns a key that is equal for one file that is reached in two ways."""
    return file.identity, file.size, file.modified_ns


def _where(file: File) -> str:
    return f" on the node of rank {ranks[0]}" if (ranks := holders_of(file)) else ""

"""Checks a DCP index against the files in its folder, without reading tensor data."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence

from ckpttool.containers.safetensors import is_safetensors
from ckpttool.containers.signatures import wrong_content
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import collected
from ckpttool.core.limits import RANKS
from ckpttool.formats.common.agreement import missing_ranks
from ckpttool.formats.common.dcp_store import INDEX, RANK_INDEX
from ckpttool.formats.common.dcp_store.places import Item, Places
from ckpttool.storage.files import File, Folder

UNLISTED = "bytes that the index does not mention"
_DATA_FILE = re.compile(r"__(\d+)_\d+\.distcp")
_CLOCK_SLACK_NS = 2_000_000_000


def rank_of(name: str) -> int | None:
    match = _DATA_FILE.fullmatch(name) or RANK_INDEX.fullmatch(name)
    return RANKS.check(int(match[1]) + 1, name) - 1 if match else None


def index_files(folder: Folder) -> list[File]:
    """Returns `.metadata`, or one index for each rank if the ranks saved without collectives."""
    if INDEX in folder.files:
        return [folder.files[INDEX]]
    if any(map(RANK_INDEX.fullmatch, folder.files)):
        last = max(rank for name in folder.files if (rank := rank_of(name)) is not None)
        return [folder.require(f"__{rank}.metadata") for rank in range(last + 1)]
    cause = "the save crashed or is still running, or a copy such as `cp dir/*` left the dotfile behind"
    if f"{INDEX}.tmp" in folder.files:
        cause = f"the save stopped while it committed {INDEX}.tmp"
    raise damaged(Code.SAVE_INCOMPLETE, f"is missing: {cause}", folder.path_of(INDEX))


class DataFiles:
    """These are the files that the indexes name. `prefix` is taken off the keys."""

    def __init__(self, folder: Folder, indexes: Iterable[Places], prefix: str) -> None:
        self._folder, self._prefix = folder, prefix
        self._listing = collected((name, places) for places in indexes for name in places.by_file)
        self.files = {name: file for name in self._listing if (file := folder.find(name))}
        listed_once = (
            (name, file, own[0]) for name, file in self.files.items() if len(own := self._listing[name]) == 1
        )
        self.filled = {name: places for name, file, places in listed_once if places.filled_sizes.get(name) == file.size}
        """Those that their items fill from end to end, which leaves no room for the header of a safetensors image."""

    @property
    def names(self) -> Collection[str]:
        return self._listing

    def items(self, name: str, but: Sequence[int] = ()) -> list[tuple[str, Item]]:
        """Leaves out those at the offsets `but`."""
        found = (pair for places in self._listing[name] for pair in places.in_file(name, but))
        return [(key.removeprefix(self._prefix), item) for key, item in found]

    def is_plain(self, name: str) -> bool:
        """Says whether a file is nothing but zips, none of them encoded."""
        return name in self.filled and not self.filled[name].transforms

    def faults(self) -> Iterator[Finding]:
        for name in (name for name in self.files if name not in self.filled):
            yield from _extent_faults(self.files[name], sorted((item, key) for key, item in self.items(name)))
        absent, world = sorted(self._listing.keys() - self.files.keys()), rank_count(self._listing) or 0
        for name in absent:
            keys = tuple(dict.fromkeys(key for key, _ in self.items(name)))
            outside = name.startswith("/") or ".." in name.split("/")
            message = "is named by the index, and lies outside the checkpoint" if outside else "is missing"
            message += "" if (rank := rank_of(name)) is None else f" (rank {rank} of {world})"
            yield Finding(Code.FILE_MISSING, message, self._folder.path_of(name), keys)
        gone = [(rank, name) for name in absent if (rank := rank_of(name)) is not None]
        yield from (remark for remark in missing_ranks(gone, world) if remark.file is None)


def rank_count(names: Iterable[str]) -> int | None:
    return max((rank + 1 for name in names if (rank := rank_of(name)) is not None), default=None)


def _extent_faults(file: File, items: list[tuple[Item, str]]) -> Iterator[Finding]:
    """Items lie end to end and fill their file. A safetensors image at the end accounts for its own bytes."""
    last = items[-1][0].offset
    needed = max(item.offset + item.length for item, _ in items)
    if needed > file.size:
        keys = tuple(dict.fromkeys(key for item, key in items if item.offset + item.length > file.size))
        fault = wrong_content(Record(file, 0, file.size))
        fault = fault or Finding(Code.FILE_SHORT, f"has {file.size} bytes, and needs {needed}")
        yield Finding(fault.code, fault.message, file.path, keys)
        return
    has_image = needed < file.size and is_safetensors(file, last)
    position = unused = 0
    for item, key in items:
        if item.offset < position:
            yield Finding(Code.COVERAGE_OVERLAP, "the index gives two items the same bytes", file.path, (key,))
        unused += max(0, item.offset - position)
        position = item.offset if has_image and item.offset == last else item.offset + item.length
    unused += 0 if has_image else file.size - needed
    if unused:
        yield Finding(Code.FORMAT_REMARK, f"has {unused} {UNLISTED}", file.path)


def newer_than_index(index: File, files: Mapping[str, File]) -> Iterator[Finding]:
    """The index is written last, so newer data hints at a save that crashed while overwriting an older one."""
    if newer := [name for name, file in files.items() if file.modified_ns > index.modified_ns + _CLOCK_SLACK_NS]:
        message = f"is older than {some_of(newer)}: a later save may have overwritten them, unless this is a copy"
        yield Finding(Code.DATA_NEWER_THAN_INDEX, message, index.path)

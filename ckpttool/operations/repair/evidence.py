"""Gathers what can vouch for the files of a save: its seals, its parity, and its other copies."""

from __future__ import annotations

import posixpath
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from ckpttool.checks.saves.resaved import is_outdated
from ckpttool.containers.parity import ParityFile
from ckpttool.containers.seal import SEAL, SealedFile, read_manifest
from ckpttool.containers.zip.read import zips_in
from ckpttool.core.arrays.records import InMemory, Record, Source, read_bytes, read_windows
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.discovery.locate import Located, file_alone, found_in
from ckpttool.discovery.runs.members import saves_of_files
from ckpttool.discovery.runs.step_files import holds_no_tensors
from ckpttool.discovery.saves.file_kinds import FileKind, kind_by_name
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.operations.repair.drafts import Overlay
from ckpttool.operations.repair.parity import read_all, seal_digest
from ckpttool.storage.files import File, Folder


class Sealed(NamedTuple):
    algorithm: str
    entry: SealedFile


@dataclass(frozen=True)
class Home:
    """The place of one save."""

    folder: Folder
    only: str | None = None
    """The name of its file, if it is just one. The folder then has other things too."""
    run: Folder | None = None
    pointer: File | None = None
    """These two are given if the user named the run."""

    @property
    def seal_name(self) -> str:
        return f"{self.only}.{SEAL}" if self.only else SEAL

    @cached_property
    def files(self) -> dict[str, File]:
        """Returns its files and its seals."""
        if self.only:
            return {name: file for name, file in self.folder.files.items() if name in (self.only, self.seal_name)}
        return dict(self.folder.walk())

    def seals(self, outdated: Collection[str] = ()) -> dict[str, Sealed]:
        """Returns what its sound seals say of each path. The one at the top has the last word."""
        found: dict[str, Sealed] = {}
        for path, file in sorted(self.files.items(), key=lambda item: -item[0].count("/")):
            if path.endswith(SEAL) and file.path not in outdated:
                found |= sealed_in(file, posixpath.dirname(path))
        return found

    def paths_of(self, findings: Iterable[Finding]) -> set[str]:
        """Returns the relative paths of the files in it that the findings name, lost ones too."""
        paths, top = {file.path: path for path, file in self.files.items()}, self.folder.path_of("x")[:-1]
        named = (finding.file for finding in findings if finding.file)
        return {paths.get(file) or file.removeprefix(top) for file in named if file in paths or file.startswith(top)}

    def located(self, replaced: Mapping[str, File]) -> Located:
        """Finds the save as it would be with these files in place of its own."""
        folder, only = Overlay(self.folder.path, self.folder, self.folder.parent, replaced), self.only
        for save in saves_of_files(folder).values() if only and holds_no_tensors(only) else ():
            if only in save.beside and (model := file_alone(folder.files[save.main], folder)):
                return replace(model, beside=(folder.files[only],))
        if found := (only in folder.files and file_alone(folder.files[only], folder)) if only else found_in(folder):
            return (
                found
                if found.place.run
                else replace(found, place=replace(found.place, run=self.run, pointer=self.pointer))
            )
        raise damaged(Code.FILE_MISSING, "holds no checkpoint", folder.path)

    def parity(self) -> list[ParityFile]:
        return read_all(self.folder, self.seal_name)


def sealed_in(seal: Source, folder: str = "") -> dict[str, Sealed]:
    with suppress(DamagedError):
        manifest = read_manifest(seal)
        inside = {p: own for p, own in manifest.files.items() if not p.startswith("/") and ".." not in p.split("/")}
        return {posixpath.join(folder, path): Sealed(manifest.algorithm, own) for path, own in inside.items()}
    return {}


def seal_from_parity(home: Home) -> InMemory | None:
    """Returns the seal that the parity holds, unless the job has since written the save again."""
    for file in home.parity():
        if seal_digest(text := file.header.seal.encode()) == file.header.seal_digest and isinstance(file.source, File):
            manifest = read_manifest(seal := InMemory(text))
            present = {path: own for path, own in home.files.items() if path in manifest.files}
            return None if is_outdated(file.source, manifest, present) else seal
    return None


def checked_records(source: Source | None) -> list[Record] | None:
    """Returns a file's records, or None unless it is sound torch zips throughout, with a CRC for all its data."""
    with suppress(DamagedError, UnsupportedError):
        records = [record for record in zips_in(source) if record.length] if source else []
        if records and all(record.source is source and record.crc for record in records):
            return records
    return None


def is_same_save(own: Mapping[str, File], other: Mapping[str, File], blamed: Collection[str]) -> bool:
    """Tells a copy from a save of another step, whose files have valid CRCs too. Either may be damaged."""
    votes = {
        path: _is_same(file, other[path])
        for path, file in own.items()
        if path in other and not path.endswith(OUR_FILES) and kind_by_name(file.name) is not FileKind.NO_STATE
    }
    has_data = (vote for path, vote in votes.items() if kind_by_name(own[path].name) is not FileKind.DOCUMENT)
    return any(has_data) and all(vote is not False for path, vote in votes.items() if path not in blamed)


def _is_same(first: File, second: File) -> bool | None:
    """Returns None where damage leaves it open."""
    ours, theirs = checked_records(first), checked_records(second)
    if ours and theirs:
        return [record[1:] for record in ours] == [record[1:] for record in theirs]
    size = min(first.size, second.size)
    if kind_by_name(first.name) is FileKind.DOCUMENT and first.size == second.size:
        return read_bytes(first) == read_bytes(second)
    same = sum(_equal_pages(first, second, size))
    return True if 10 * same > 9 * size > 0 else None if ours or theirs or first.size != second.size else False


def _equal_pages(first: Source, second: Source, size: int, page: int = 256) -> Iterator[int]:
    for one, two in zip(read_windows(first, 0, size), read_windows(second, 0, size), strict=True):
        starts = () if one == two else range(0, len(one), page)
        yield len(one) - sum(len(one[at : at + page]) for at in starts if one[at : at + page] != two[at : at + page])

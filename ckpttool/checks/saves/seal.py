"""Compares files with digests that were taken earlier: our own seal, and the framework's list if it keeps one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Iterator
from copy import copy
from dataclasses import dataclass

from ckpttool.checks.base import Verdict, not_applicable
from ckpttool.checks.saves.resaved import is_newer, is_outdated
from ckpttool.containers.seal import SEAL, Manifest, SealedFile, read_manifest, seal_name
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.findings import Check, Code, Finding, Status
from ckpttool.core.grouping import collected
from ckpttool.core.state import Edit
from ckpttool.discovery.saves.pruned import pruned_from
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.checksums.digests import ALGORITHMS, Hashing
from ckpttool.engine.placements import ByteMap
from ckpttool.engine.walk import Digests
from ckpttool.formats.common import trainer_files
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.storage.files import File, Folder, entry_at

OF_COMPONENT = "component="
"""How the name of one component's seal starts."""
_RANGES_SHOWN = 8


@dataclass(frozen=True)
class Expectation:
    file: File
    sealed: SealedFile
    hashing: Hashing
    witness: str
    """The manifest's file name."""
    may_be_replayed: bool = False
    """It is DCP's index, in which each save has a new id, and all data files are newer than the seal."""


class SealCheck:
    """This check finds missing files and changed sizes at once. Its `verdict` then compares the digests of a scan."""

    def __init__(self, save: Save) -> None:
        self.findings: list[Finding] = []
        self.expectations: list[Expectation] = []
        self.edits: list[Edit] = []
        self._sealed_folders: list[str] = []
        self._listed: set[str] = set()
        self._witnesses: list[str] = []
        self._read = {file.path for component in save.components for file in component.files}
        for folder, file, only in dict.fromkeys(_seals(save)):
            self._load(folder, file, read_manifest, only)
        for located in (component.located for component in save.components):
            step, own = located.place.folder, located.format.digest_list
            if own and own.name in step.files:
                sizes = {name: file.size for name, file in step.files.items()}
                self._load(step, step.files[own.name], lambda source: own.read(source, sizes), None)  # noqa: B023
        pruned = set(map(save.located.home.path_of, pruned_from(save.located.home)))
        self.findings = [f for f in self.findings if f.file not in pruned or entry_at(f.file)]
        if not save.is_whole:
            own_paths = {file.path for file in save.files.values()}
            self.expectations = [expected for expected in self.expectations if expected.file.path in own_paths]
            self.findings = [f for f in self.findings if f.file in own_paths or f.code is Code.SEAL_CORRUPT]

    def only(self, files: Iterable[Source]) -> SealCheck:
        """Returns the same check for the digests of these files alone."""
        paths, narrowed = {file.path for file in files}, copy(self)
        narrowed.expectations = [expected for expected in self.expectations if expected.file.path in paths]
        return narrowed

    def excused(self) -> SealCheck:
        """Returns a check that expects nothing, for tensors that were held against the seal one by one."""
        (narrowed := self.only(())).findings = []
        return narrowed

    @property
    def hashings(self) -> dict[Source, list[Hashing]]:
        return collected((expectation.file, expectation.hashing) for expectation in self.expectations)

    def is_new(self, file: File) -> bool:
        path = os.path.abspath(file.path)
        return path not in self._listed and path.startswith(tuple(self._sealed_folders))

    def verdict(self, digests: Digests | None, byte_map: ByteMap) -> Verdict:
        """Judges the blocks that `digests` has. It is None if no data was read."""
        if not self._witnesses:
            return not_applicable(Check.SEAL, "not sealed")
        if digests is None:
            return Verdict(Check.SEAL, self.findings, Status.NOT_CHECKED, "only the sizes")
        changes = [finding for expected in self.expectations for finding in _changes(expected, digests, byte_map)]
        edited = f"; edited: {', '.join(map(str, self.edits))}" * bool(self.edits)
        return Verdict(Check.SEAL, [*self.findings, *changes], note=", ".join(self._witnesses) + edited)

    def _load(self, folder: Folder, source: File, read: Callable[[File], Manifest], only: File | None) -> None:
        self._witnesses.append(source.name)
        try:
            manifest = read(source)
        except DamagedError as error:
            self.findings += error.findings
            return
        if manifest.algorithm not in ALGORITHMS:
            raise UnsupportedError(f"{source.path} uses the unknown hash {manifest.algorithm!r}")
        found = {path: only or folder.find(path) for path in manifest.files}  # one file may have been renamed
        present = {path: file for path, file in found.items() if file and file.path in self._read}
        is_late = source.name.endswith(SEAL) and is_newer(source, manifest, present)
        if source.name.endswith(SEAL):
            if is_outdated(source, manifest, present):
                message = "is older than the save, which was written again; --seal replaces it"
                self.findings.append(Finding(Code.SEAL_OUTDATED, message, source.path))
                return
            self.edits += manifest.edits
            places = folder.places if source.name == SEAL else ()
            self._sealed_folders += (os.path.join(os.path.abspath(place.path), "") for place in places)
        for path, sealed in manifest.files.items():
            file = found[path]
            self._listed.add(os.path.abspath(file.path) if file else path)
            if file is None:
                code = Code.SEAL_CONFIG_EDITED if sealed.kind == "other" else Code.SEAL_FILE_MISSING
                self.findings.append(Finding(code, f"is in {source.name}, and is missing", folder.path_of(path)))
            elif file.size != sealed.size:
                message = f"has {file.size} bytes, and had {sealed.size} when it was sealed"
                self.findings.append(Finding(_change_code(file.path, sealed), message, file.path))
            else:
                hashing = Hashing(manifest.algorithm, sealed.block_size)
                may_be_replayed = is_late and path.endswith(INDEX)
                self.expectations.append(Expectation(file, sealed, hashing, source.name, may_be_replayed))


def component_seals(save: Save) -> list[File]:
    """Returns the seals that `--seal --component` has written."""
    files = () if save.located.place.file else save.located.home.files.values()
    return [file for file in files if file.name.startswith(OF_COMPONENT) and file.name.endswith(SEAL)]


def _seals(save: Save) -> Iterator[tuple[Folder, File, File | None]]:
    """Yields each seal with its folder, and with the one file that it speaks of, if it is that kind."""
    place, folders = save.located.place, list(save.folders)
    if not place.run and not place.file and save.located.format.wraps(place.folder.parent):
        folders.append(place.folder.parent)
    yield from ((folder, folder.files[SEAL], None) for folder in folders if SEAL in folder.files)
    yield from ((save.located.home, seal, None) for seal in component_seals(save))
    for own in (component.located.place for component in save.components):
        if own.file and (seal := own.folder.files.get(seal_name(own.file.name))):
            yield own.folder, seal, own.file


def _change_code(path: str, sealed: SealedFile) -> Code:
    """Says whether a change is damage or an edit. Earlier releases sealed `trainer_state.json` as data."""
    is_data = sealed.kind == "data" and os.path.basename(path) != trainer_files.STATE
    return Code.SEAL_FILE_CHANGED if is_data else Code.SEAL_CONFIG_EDITED


def _changes(expected: Expectation, digests: Digests, byte_map: ByteMap) -> Iterator[Finding]:
    file, sealed = expected.file, expected.sealed
    found = digests.get((file, expected.hashing), {})
    ranges: list[tuple[int, int]] = []
    for block in sorted(block for block, digest in found.items() if digest != sealed.blocks[block]):
        start, stop = block * sealed.block_size, min((block + 1) * sealed.block_size, file.size)
        joins = ranges and (ranges[-1][1] == start or len(ranges) == _RANGES_SHOWN)
        ranges.append((ranges.pop()[0] if joins else start, stop))
    advice = "; if the job has saved the same state here again, delete the seal" * expected.may_be_replayed
    for start, stop in ranges:
        message, hit = f"does not match {expected.witness}{advice}", byte_map.tensors_in(file.path, start, stop)
        yield Finding(_change_code(file.path, sealed), message, file.path, hit, (start, stop))

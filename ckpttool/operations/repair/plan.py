"""Works out how to mend a save, and proves the result, without writing anything."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from ckpttool.checks.whole_save import judge_whole
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.errors import DamagedError, NotACheckpointError
from ckpttool.core.findings import Code, Finding, merged
from ckpttool.discovery.saves.pruned import OUR_FILES, pruned_from
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.repair.decoding import from_parity
from ckpttool.operations.repair.drafts import Draft, Patch, PatchedFile, record_proof, seal_proofs
from ckpttool.operations.repair.evidence import Home, Sealed, checked_records, is_same_save, seal_from_parity, sealed_in
from ckpttool.operations.repair.parity import seal_digest
from ckpttool.operations.repair.redundancy import flip_back, from_other_tensors, from_twins
from ckpttool.storage.files import File

BY_SEAL, BY_CRCS = "the seal", "its CRCs"


@dataclass
class Mending:
    """Verifies the save as it would be, mends the files that this blames, and repeats while that helps."""

    home: Home
    copies: Sequence[Home]
    options: ReadOptions
    workers: Workers
    drafts: dict[str, Draft] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)

    def __post_init__(self) -> None:
        self._files, self._blamed = self.home.files, set[str]()
        self.sealed: dict[str, Sealed] = {}
        self.still_lost: list[str] = []

    def run(self, found: Sequence[Finding]) -> Sequence[Finding]:
        """Starts from what `verify` has found. Returns the failures that are left."""
        outdated = {finding.file or "" for finding in found if finding.code is Code.SEAL_OUTDATED}
        failures = [finding for finding in found if finding.failed]
        self._blamed = self.home.paths_of(failures)
        self.sealed = self.home.seals(outdated) or ({} if outdated else self._lost_seal())
        failures, save = self._verified() if failures or self.drafts else ([], None)
        while failures:
            before = self._progress()
            self._begin(self.home.paths_of(failures))
            self._mend(save)
            if self._progress() == before:
                break
            failures, save = self._verified()
        unproved = [
            Finding(Code.FILE_CORRUPT, f"cannot be proved by {d.proved_by}", d.file.path)
            for d in self.drafts.values()
            if d.unmet
        ]
        if not (failures or unproved):
            self._bring_back_others()
        return failures or unproved

    def _bring_back_others(self) -> None:
        """Adds the lost files that are no part of the checkpoint, such as logs. The save is sound without them."""
        lost = self.sealed.keys() - {*self._files, *self.drafts, *pruned_from(self.home.folder)}
        self.drafts |= {path: draft for path in sorted(lost) if (draft := self._sealed_draft(path))}
        self._mend(None)
        self.still_lost = [draft.file.path for draft in self.drafts.values() if draft.unmet]
        self.drafts = {path: draft for path, draft in self.drafts.items() if not draft.unmet}

    def _progress(self) -> object:
        return {path: (len(draft.unmet), len(draft.origins)) for path, draft in self.drafts.items()}

    def _verified(self) -> tuple[list[Finding], Save | None]:
        try:
            save = read_save(self.home.located({path: d.file for path, d in self.drafts.items()}), self.options)
        except NotACheckpointError:
            return [Finding(Code.FILE_MISSING, "holds no checkpoint", self.home.folder.path)], None
        except DamagedError as error:
            return list(error.findings), None
        verdicts = judge_whole(save, False, None, self.workers).verdicts
        if not (failures := [f for f in merged(f for own in verdicts for f in own.findings) if f.failed]):
            save.require_readable()
        return failures, save

    @cached_property
    def _same_saves(self) -> list[Home]:
        """Returns the copies whose own checksums may vouch for a file, since they are shown to be this save."""
        same = [copy for copy in self.copies if is_same_save(self._files, self._named(copy), self._blamed)]
        doubted = (copy.folder.path for copy in self.copies if copy not in same)
        self.notes += (f"nothing shows that {path} is a copy of this save, and not of another step" for path in doubted)
        return same

    def _named(self, copy: Home) -> Mapping[str, File]:
        """Returns a copy's files under this save's names. A single file may have been renamed."""
        own = self.home.only
        return (
            {own + name.removeprefix(copy.only): f for name, f in copy.files.items()}
            if own and copy.only
            else copy.files
        )

    def _lost_seal(self) -> dict[str, Sealed]:
        """Finds the seal of a save that has no sound one, in its parity or in a copy."""
        name, seal = self.home.seal_name, seal_from_parity(self.home)
        others = (self._named(copy).get(name) for copy in (() if seal else self._same_saves))
        if not (found := seal or next((file for file in others if file and sealed_in(file)), None)):
            return {}
        if seal or name in self._files:
            self.drafts[name] = Draft(
                self._file(name, found.size, found), [], "its own digest", ["parity" if seal else found.path]
            )
        return sealed_in(found)

    def _file(self, path: str, size: int, base: Source | None) -> PatchedFile:
        own = self._files.get(path)
        return PatchedFile(
            own.path if own else self.home.folder.path_of(path), size, own.modified_ns if own else 0, base
        )

    def _begin(self, blamed: Collection[str]) -> None:
        """Starts a draft for each file that is blamed or lost, and that something can prove."""
        lost = {path for path, own in self.sealed.items() if own.entry.kind != "other"} - self._files.keys()
        if not self.sealed and not set(blamed) <= self._files.keys():  # a reader stops at the first that it misses
            lost = {path for copy in self._same_saves for path in self._named(copy)} - self._files.keys()
        for path in sorted({*blamed, *lost - pruned_from(self.home.folder)} - self.drafts.keys()):
            if draft := self._sealed_draft(path) if path in self.sealed else self._unsealed_draft(path):
                self.drafts[path] = draft

    def _sealed_draft(self, path: str) -> Draft | None:
        (algorithm, sealed), own = self.sealed[path], self._files.get(path)
        draft = Draft(self._file(path, sealed.size, own), seal_proofs(algorithm, sealed), BY_SEAL)
        draft.origins += ["its sealed size"] * (not draft.unmet and (own is None or own.size != sealed.size))
        return draft if draft.unmet or draft.origins else None

    def _unsealed_draft(self, path: str) -> Draft | None:
        records = checked_records(own := self._files.get(path)) or []
        if own and (draft := Draft(self._file(path, own.size, own), list(map(record_proof, records)), BY_CRCS)).unmet:
            return draft
        for copy in filter(None, (self._named(copy).get(path) for copy in self._same_saves)):
            if (theirs := checked_records(copy)) is None and not path.endswith(OUR_FILES):
                self.notes.append(f"no seal or CRC vouches for {copy.path}; copy it by hand if you trust it")
            elif theirs and [record[1:] for record in theirs] != [record[1:] for record in records]:
                return Draft(self._file(path, copy.size, copy), list(map(record_proof, theirs)), BY_CRCS, [copy.path])
        return None

    def _versions(self, path: str) -> list[Source]:
        found = (self._files.get(path), *(self._named(copy).get(path) for copy in self.copies))
        return [*([self.drafts[path].file] if path in self.drafts else []), *filter(None, found)]

    def _broken(self, path: str) -> list[Record]:
        """Returns the records of a draft that fail their CRC. Its own directory lists them, or else a copy's."""
        draft = self.drafts[path]
        records = next(
            filter(None, (checked_records(f) for f in self._versions(path) if f.size == draft.file.size)), []
        )
        doubtful = (record for record in records if draft.doubts(record.offset, record.offset + record.length))
        return [record for record in doubtful if not record_proof(record).holds(draft.file)]

    def _mend(self, save: Save | None) -> None:
        if not (unproved := {path: draft for path, draft in self.drafts.items() if draft.unmet}):
            return
        by_file = {draft.file.path: draft for draft in unproved.values()}
        for model in save.models if save else ():
            from_other_tensors(model.checkpoint, by_file, {d.file.path: self._broken(p) for p, d in unproved.items()})
        for path, draft in unproved.items():
            flip_back(draft, self._broken(path), path in self.sealed)
            if own := self.sealed.get(path):
                twins = ((other.entry, self._files.get(name)) for name, other in self.sealed.items() if name != path)
                from_twins(draft, own.entry, twins)
            for other in self._versions(path)[1:]:
                whole = [Patch(0, min(other.size, draft.file.size), other, 0)]
                origin = "its own sound records" if other is self._files.get(path) else other.path
                # Both may be damaged within one block of the seal, in different records.
                draft.offer(whole, origin)
                draft.offer(whole, origin, map(record_proof, self._broken(path) if draft.unmet else ()))
        seal = self._versions(self.home.seal_name)[:1]
        digests = {seal_digest(read_bytes(file)) for file in seal}
        parity = [file for home in (self.home, *self.copies) for file in home.parity()]
        from_parity([file for file in parity if file.header.seal_digest in digests], unproved, self._versions)

"""Runs the checks on every model of a save, and joins their verdicts with those on the save's files and seals."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from ckpttool.checks.base import Verdict, not_checked
from ckpttool.checks.saves.seal import SealCheck
from ckpttool.checks.suite import Scanned, index_verdicts, pooled, quick_verdicts, scan_checkpoint
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.findings import Check, Code, Finding, Status, some_of
from ckpttool.core.state import Part
from ckpttool.discovery.locate import Located
from ckpttool.discovery.runs.names import step_number
from ckpttool.discovery.saves.file_kinds import FileKind, kind_of
from ckpttool.discovery.saves.joining import JoinedModel
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.checksums.digests import Hashing
from ckpttool.engine.checksums.ledger import Ledger
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import ByteMap
from ckpttool.engine.scan import scan
from ckpttool.engine.walk import Digests
from ckpttool.engine.workers import Workers
from ckpttool.formats.registry import format_of_state_file

_WORST_LAST = (Status.NOT_APPLICABLE, Status.OK, Status.NOT_CHECKED)


@dataclass(frozen=True)
class Judged:
    """This holds the verdicts on a save, and the digests and CRCs from which a seal is made."""

    verdicts: Sequence[Verdict]
    digests: Digests
    ledgers: Sequence[Ledger]

    @property
    def has_failed(self) -> bool:
        return any(finding.failed for verdict in self.verdicts for finding in verdict.findings)


def judge_index(save: Save, resumable: bool) -> Judged:
    """Runs the checks that read no tensor data, for `--quick`."""
    seals = SealCheck(save)
    by_model = [[*_on_index(save, model, resumable), *quick_verdicts()] for model in save.models]
    return Judged([*_overall(save, by_model), seals.verdict(None, ByteMap(())), _on_files(save, seals)], {}, ())


def judge_whole(save: Save, resumable: bool, seal_with: str | None, workers: Workers) -> Judged:
    """Runs every check, and reads each byte once. With `seal_with`, it also hashes every file for a new seal."""
    seals = SealCheck(save)
    hashings = seals.hashings
    for file in save.files.values() if seal_with else ():
        hashings[file] = list({*hashings.get(file, ()), Hashing.for_size(file.size, str(seal_with))})

    def scanned(checkpoint: Checkpoint) -> Scanned:
        own = {file: hashings.pop(file) for file in checkpoint.files if file in hashings}
        return scan_checkpoint(checkpoint, own, workers, for_seal=bool(seal_with))

    of_models = [scanned(model.checkpoint) for model in save.models]
    of_files = [scanned(checkpoint) for checkpoint in _containers_of_unread(save)]
    scans = [*of_models, *of_files]
    digests = scan((), (), hashings, (), Gatherer(), workers).digests if hashings else {}
    digests |= {key: found for each in scans for key, found in each.digests.items()}

    by_model = [[*_on_index(save, m, resumable), *own.verdicts] for m, own in zip(save.models, of_models, strict=True)]
    byte_map = ByteMap(placement for each in scans for placement in each.placements)
    verdicts = [
        Verdict(Check.FILES, [f for each in of_files for verdict in each.verdicts for f in verdict.findings]),
        *_overall(save, by_model),
        *pooled([seals.verdict(digests, byte_map)], workers.team),
        _on_files(save, seals),
    ]
    return Judged(verdicts, digests, [each.ledger for each in scans])


def _on_index(save: Save, model: JoinedModel, resumable: bool) -> list[Verdict]:
    """Judges one model's index. A model beside the main one may be frozen, unless it is saved as the main one is."""
    checkpoint, main = model.checkpoint, save.components[0]
    is_main, format = model.head is main, model.head.located.format
    is_saved_alike = format is main.located.format and bool(format.pointers)
    is_trained = is_main or is_saved_alike or checkpoint.parts >= {Part.OPTIMIZER, Part.SCHEDULER}
    verdicts = index_verdicts(checkpoint, resumable and is_trained)
    if model.head.is_file and not checkpoint.tensors and not (is_main and save.is_whole):
        verdicts = [verdict for verdict in verdicts if verdict.check is not Check.COVERAGE]  # such as a scheduler
    return [Verdict(Check.FORMAT, checkpoint.findings), *verdicts]


def _containers_of_unread(save: Save) -> Iterator[Checkpoint]:
    """Yields the files that no reader has opened or understood, since their checksums can still be compared."""
    yield from (replace(own, containers=()) for component in save.components for own in component.carried)
    if any(c.error and not isinstance(c.error, DamagedError) for c in save.components):
        taken = {file.path for component in save.components for file in component.files}
        for path, file in save.files.items():
            if file.path not in taken and kind_of(file) is FileKind.CONTAINER:
                with suppress(DamagedError, UnsupportedError):
                    yield format_of_state_file(path).read_opaque(path, file)


def _overall(save: Save, by_model: Iterable[Sequence[Verdict]]) -> list[Verdict]:
    """Gives each line the findings of all models, and the least favourable of their outcomes."""
    verdicts: dict[Check, Verdict] = {}
    findings: list[Finding] = []
    for model, own in zip(save.models, by_model, strict=True):
        home = None if model.head is save.components[0] else model.head.located.path
        findings += (replace(finding, file=finding.file or home) for verdict in own for finding in verdict.findings)
        for check, verdict in {verdict.check: verdict for verdict in own}.items():
            first = verdicts.setdefault(check, replace(verdict, findings=()))
            if check is not Check.RESUME and _WORST_LAST.index(verdict.otherwise) > _WORST_LAST.index(first.otherwise):
                verdicts[check] = replace(verdict, findings=())
    if unread := [component.name for component in save.components if component.error]:
        why = f"{some_of(unread)} cannot be read"
        verdicts |= {c: not_checked(c, why) for c, v in verdicts.items() if v.otherwise is not Status.NOT_CHECKED}
    return [Verdict(Check.FILES, findings), *verdicts.values()]


def _on_files(save: Save, seals: SealCheck) -> Verdict:
    added = sorted(file.path for file in save.files.values() if seals.is_new(file))
    findings = [
        *save.faults,
        *(Finding(Code.SEAL_FILE_ADDED, "was added after the checkpoint was sealed", path) for path in added),
        *(finding for finding in save.findings if not (finding.code is Code.FILE_STRAY and finding.file in added)),
        *_without_pointer(save.located),
    ]
    return Verdict(Check.FILES, findings)


def _without_pointer(located: Located) -> Iterator[Finding]:
    place, pointers = located.place, located.format.pointers
    if pointers and place.run and place.pointer is None and step_number(place.folder.name) is not None:
        message = f"is missing, so {located.format.title} would not find this step"
        yield Finding(Code.POINTER_MISSING, message, place.run.path_of(pointers[0].name))

"""Run every check on one checkpoint, in one pass over its bytes."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.checks.checksums import check_checksums, open_containers
from ckpttool.checks.coverage import check_coverage
from ckpttool.checks.experts import identical_experts
from ckpttool.checks.masters import MasterCheck
from ckpttool.checks.replicas import ReplicaCheck
from ckpttool.checks.resume import check_resume
from ckpttool.checks.seal import SealCheck
from ckpttool.checks.strays import own_and_stray_files
from ckpttool.checks.values import ValueCheck
from ckpttool.checks.verdict import Verdict, not_applicable, not_checked
from ckpttool.engine.digests import XXH3, Hashing
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import ByteMap, place
from ckpttool.engine.scan import scan
from ckpttool.engine.team import CURRENT, Team
from ckpttool.engine.workers import Progress, Workers
from ckpttool.formats.adapter import ReadOptions
from ckpttool.formats.locate import Located, Parts, locate, step_number
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.opening import closing_files, ensure_unchanged
from ckpttool.operations.results import Identity, PathLike, identity
from ckpttool.operations.sealing import Hashed, check_seal_options, write_seal
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.errors import DamagedError, UnsupportedError, UsageError
from ckpttool.shards.findings import Check, Code, Finding, Status, merged
from ckpttool.shards.records import Source
from ckpttool.shards.state import Part, Topology
from ckpttool.storage.files import File

_READ_DATA = (Check.CHECKSUMS, Check.VALUES, Check.MASTERS, Check.REPLICAS)


@dataclass(frozen=True)
class CheckResult:
    status: Status
    note: str = ""


@dataclass(frozen=True)
class VerifyReport(Identity):
    checks: Mapping[Check, CheckResult]
    findings: tuple[Finding, ...]
    """Failures first."""
    resume: Mapping[Part, bool] | None = None
    assumptions: tuple[str, ...] = ()
    seal_written: str | None = None

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        """No check failed. There may be warnings."""
        return not any(finding.failed for finding in self.findings)


@closing_files()
def verify(
    path: PathLike,
    *,
    quick: bool = False,
    resumable: bool = False,
    seal: bool = False,
    hash: str = XXH3,
    parts: Parts = (),
    param_order: ParamOrder = None,
    device: str = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Check a checkpoint. Damage is reported, not raised; `CkpttoolError` means that the check could not run.

    `quick` reads no tensor data. `resumable` also requires the step, the scheduler and the optimizer's state.
    `seal` writes a manifest of `hash` digests after a clean pass. `parts` are other nodes' folders of it.
    """
    check_seal_options(seal, quick, hash)
    with (team := CURRENT.get()).together():
        try:
            located = locate(path, parts, team)
        except DamagedError as error:
            checks, findings = _tally([], error.findings)
            return VerifyReport(os.fspath(path), None, None, None, None, Topology(), 0, 0, checks, findings)
        pool = Workers.within(None, workers, progress, device, team, [located.path])
        return verify_located(located, read_options(not quick, param_order), pool, resumable, hash if seal else None)


def verify_located(
    located: Located, options: ReadOptions, workers: Workers, resumable: bool = False, seal_with: str | None = None
) -> VerifyReport:
    seals = SealCheck(located)
    try:
        checkpoint = located.read(options)
    except (DamagedError, UnsupportedError, UsageError) as error:
        return _unreadable(located, seals, error, options, workers)

    own, stray = own_and_stray_files(checkpoint, located.place)
    counts_steps = checkpoint.state.step is not None or checkpoint.state.parameters
    verdicts = [
        Verdict(Check.FILES, [*_unexpected(own, stray, seals), *_without_pointer(located)]),
        Verdict(Check.FORMAT),
        Verdict(Check.STEPS) if counts_steps else not_applicable(Check.STEPS, "no step is recorded"),
        check_coverage(checkpoint),
        check_resume(checkpoint, resumable),
    ]
    to_seal = own | stray if seal_with else {}
    hashed = None
    if options.resolve:
        hashings = seals.hashings
        for file in to_seal.values():
            hashings[file] = list({*hashings.get(file, ()), Hashing.for_size(file.size, seal_with or XXH3)})
        scanned, hashed = _scan(checkpoint, seals, hashings, workers)
        verdicts += _pooled(scanned, workers.team)
    else:
        verdicts += [*(not_checked(check, "--quick") for check in _READ_DATA), seals.verdict(None, ByteMap(()))]
    ensure_unchanged(checkpoint)

    checks, findings = _tally(verdicts, checkpoint.findings)
    sealed = None
    if seal_with and hashed and not any(finding.failed for finding in findings):
        sealed = write_seal(located.place, own, stray, seal_with, hashed, workers)
    return VerifyReport(
        **identity(located, checkpoint),
        checks=checks,
        findings=findings,
        resume={part: part in checkpoint.parts for part in Part},
        assumptions=checkpoint.assumptions,
        seal_written=sealed,
    )


def _scan(
    checkpoint: Checkpoint, seals: SealCheck, hashings: Mapping[Source, Sequence[Hashing]], workers: Workers
) -> tuple[list[Verdict], Hashed]:
    records, unopened = open_containers(checkpoint.containers, workers)
    placements, unplaced = place(checkpoint.tensors.values())
    # A fault is named by logical tensors where it hit some, and by its stored key only otherwise.
    named = {(finding.file, finding.byte_range, finding.code) for finding in unplaced}
    faults = unplaced + [f for f in unopened if (f.file, f.byte_range, f.code) not in named]

    # Comparisons read through a gatherer of their own, so that the CRCs are those of the bytes that the scan saw.
    gatherer, aside = workers.gatherer(), workers.gatherer(summing=False)
    aside.kernels = gatherer.kernels
    checks = (ValueCheck(checkpoint, gatherer.kernels), MasterCheck(checkpoint, aside), ReplicaCheck(checkpoint, aside))
    digests = scan(placements, records, hashings, [check.observe for check in checks], gatherer, workers)
    checks[0].pool(workers.team)
    verdicts = [check.verdict() for check in checks] + [check_checksums(gatherer.ledger, placements)]
    if faults:
        why = "some data cannot be located"
        verdicts = [
            v if v.otherwise is not Status.OK else Verdict(v.check, v.findings, Status.NOT_CHECKED, why)
            for v in verdicts
        ]
    return [
        Verdict(Check.FILES, faults),
        Verdict(Check.VALUES, list(identical_experts(checkpoint, aside)) if workers.team.leads else []),
        *verdicts,
        seals.verdict(digests, ByteMap(placements)),
    ], Hashed(digests, gatherer.ledger)


def _pooled(verdicts: Sequence[Verdict], team: Team) -> list[Verdict]:
    """With what the other ranks found in their files."""
    by_rank = team.exchange("verdicts", [verdict.findings for verdict in verdicts])
    return [
        replace(verdict, findings=[finding for findings in found for finding in findings])
        for verdict, *found in zip(verdicts, *by_rank, strict=True)
    ]


def _unreadable(
    located: Located, seals: SealCheck, error: Exception, options: ReadOptions, workers: Workers
) -> VerifyReport:
    """The seal needs no index, and can show that what looks unsupported has been damaged."""
    digests = scan((), (), seals.hashings, (), Gatherer(), workers) if options.resolve else None
    (verdict,) = _pooled([seals.verdict(digests, ByteMap(()))], workers.team)
    if not isinstance(error, DamagedError) and not any(finding.failed for finding in verdict.findings):
        raise error
    checks, findings = _tally([verdict], error.findings if isinstance(error, DamagedError) else ())
    return VerifyReport(**identity(located, None), checks=checks, findings=findings)


def _unexpected(own: Mapping[str, File], stray: Mapping[str, File], seals: SealCheck) -> Iterator[Finding]:
    for path, file in {**own, **stray}.items():
        if seals.is_new(file):
            yield Finding(Code.SEAL_FILE_ADDED, "was added after the checkpoint was sealed", file.path)
        elif path in stray:
            yield Finding(Code.FILE_STRAY, "is no part of the checkpoint", file.path)


def _without_pointer(located: Located) -> Iterator[Finding]:
    place, pointers = located.place, located.adapter.pointers
    if pointers and place.run and place.pointer is None and step_number(place.folder.name) is not None:
        message = f"is missing, so {located.adapter.title} would not find this step"
        yield Finding(Code.POINTER_MISSING, message, place.run.path_of(pointers[0].name))


def _tally(
    verdicts: Sequence[Verdict], others: Iterable[Finding]
) -> tuple[dict[Check, CheckResult], tuple[Finding, ...]]:
    """The last verdict on a check gives its note, and its status unless something was found."""
    findings = merged([*others, *(finding for verdict in verdicts for finding in verdict.findings)])
    last = {verdict.check: verdict for verdict in verdicts}
    checks = {}
    for check in Check:
        verdict = last.get(check) or not_checked(check, "")
        found = {finding.code.status for finding in findings if finding.code.check is check}
        status = next((status for status in (Status.FAILED, Status.WARNING) if status in found), verdict.otherwise)
        checks[check] = CheckResult(status, verdict.note)
    return checks, tuple(sorted(findings, key=lambda finding: not finding.failed))

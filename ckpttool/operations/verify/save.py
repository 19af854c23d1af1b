"""Runs every check on one save, in one pass over its bytes."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.checks.base import Verdict, not_checked
from ckpttool.checks.whole_save import judge_index, judge_whole
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Finding, Status, merged, status_of
from ckpttool.core.state import Part, Topology
from ckpttool.discovery.locate import Parts, locate
from ckpttool.discovery.runs.listing import saves_before
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.checksums.digests import XXH3
from ckpttool.engine.distributed.team import ALONE, CURRENT
from ckpttool.engine.workers import Progress, Workers
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import Identity, PathLike, identity
from ckpttool.operations.verify.component_reports import ComponentResult, not_understood, results
from ckpttool.operations.verify.sealing import check_seal_options, parity_findings, write_seal
from ckpttool.storage.files import ensure_all_unchanged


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
    components: tuple[ComponentResult, ...] = ()
    not_understood: tuple[str, ...] = ()
    """Files and tensors that have no known role. Those in containers were checked for checksums and NaN."""
    unchecked: tuple[str, ...] = ()
    """Files of a kind that cannot be checked, by their paths in the save."""
    skipped: tuple[str, ...] = ()
    """Folders in the save that hold no state, such as `.git`, and were not looked into."""
    parity_written: tuple[str, ...] = ()
    repairable: bool | None = None
    """Whether `repair` can mend it without another copy. Only the command works that out, after a failure."""

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        """Tells whether no check failed. There may be warnings."""
        return not any(finding.failed for finding in self.findings)


@closing_files()
def verify(
    path: PathLike,
    *,
    quick: bool = False,
    resumable: bool = False,
    seal: bool = False,
    hash: str = XXH3,
    parity: int | None = None,
    ranks_per_node: int | None = None,
    component: str | None = None,
    previous: Sequence[PathLike] | None = None,
    parts: Parts = (),
    beside: Sequence[PathLike] = (),
    param_order: ParamOrder = None,
    device: str = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Checks a checkpoint. Damage is reported, not raised; `CkpttoolError` means that the check could not run.

    `quick` reads no tensor data. `resumable` also requires the step, the scheduler and the optimizer's state.
    `seal` writes a manifest of `hash` digests after a clean pass, and `parity` erasure codes for the loss of so many
    files. `parts` are other nodes' folders of it. If it is a file, `beside` are the save's other files in that folder.
    `previous` are the saves before it, the nearest first; by default, those that lie beside it.
    """
    wanted = check_seal_options(seal, quick, hash, parity, ranks_per_node, component)
    with (team := CURRENT.get()).together():
        try:
            located = locate(path, parts, team, beside)
        except DamagedError as error:
            checks, findings = _tally([Verdict(Check.FILES, error.findings)])
            return VerifyReport(os.fspath(path), None, None, None, None, Topology(), 0, 0, checks, findings)
        pool = Workers.within(None, workers, progress, device, team, [located.path])
        save = read_save(located, read_options(not quick, param_order), component, resumable)
        judged = judge_index(save, resumable) if quick else judge_whole(save, resumable, hash if seal else None, pool)
        earlier = _against_earlier(save, previous, not (quick or judged.has_failed), pool)
        ensure_all_unchanged(save.read_files)
        of_parity = [] if quick or wanted else parity_findings(save, pool)
        report = _report(save, [Verdict(Check.FILES, [*earlier, *of_parity]), *judged.verdicts])
        if not report.ok:  # damage is an answer, even where something else is not understood
            return report
        save.require_readable()
        if not seal:
            return report
        sealed, coded = write_seal(save, component, hash, judged, wanted, pool)
        return replace(report, seal_written=sealed, parity_written=coded)


def _against_earlier(save: Save, previous: Sequence[PathLike] | None, read_data: bool, pool: Workers) -> list[Finding]:
    found = []
    if pool.team.leads and (before := saves_before(save.located) if previous is None else previous):
        from ckpttool.checks.saves.earlier_saves import against_earlier_saves  # start-up is a third of a plain verify

        paths, alone = [os.fspath(path) for path in before], replace(pool, team=ALONE)
        found = against_earlier_saves(save, paths, read_data, previous is not None, alone)
    return pool.team.pooled("earlier saves", found)


def _report(save: Save, verdicts: Sequence[Verdict]) -> VerifyReport:
    checks, findings = _tally(verdicts)
    assumed = (text for model in save.models for text in model.checkpoint.assumptions)
    is_read = save.components[0].checkpoint is not None
    return VerifyReport(
        **identity(save),
        checks=checks,
        findings=findings,
        resume={part: part in save.main.checkpoint.parts for part in Part} if is_read else None,
        assumptions=tuple(dict.fromkeys([*save.assumptions, *assumed])),
        components=tuple(results(save, findings)),
        not_understood=not_understood(save),
        unchecked=tuple(save.unchecked),
        skipped=tuple(save.skipped),
    )


def _tally(verdicts: Sequence[Verdict]) -> tuple[dict[Check, CheckResult], tuple[Finding, ...]]:
    """Makes the report's lines. The last verdict on each gives its note, and its status unless something was found."""
    findings = merged(finding for verdict in verdicts for finding in verdict.findings)
    last = {verdict.check: verdict for verdict in verdicts}
    checks = {}
    for check in Check:
        verdict = last.get(check) or not_checked(check, "")
        found = (finding for finding in findings if finding.code.check is check)
        checks[check] = CheckResult(status_of(found, verdict.otherwise), verdict.note)
    return checks, tuple(sorted(findings, key=lambda finding: not finding.failed))

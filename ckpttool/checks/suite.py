"""The checks that `verify` runs on one checkpoint: those that need the index alone, and those of the one scan."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.checks.config import check_config
from ckpttool.checks.saves.resume import check_resume
from ckpttool.checks.saves.steps import check_steps
from ckpttool.checks.tensors.checksums import check_checksums, open_containers
from ckpttool.checks.tensors.coverage import check_coverage
from ckpttool.checks.tensors.experts import identical_experts
from ckpttool.checks.tensors.masters import MasterCheck
from ckpttool.checks.tensors.replicas import ReplicaCheck
from ckpttool.checks.tensors.values import ValueCheck
from ckpttool.checks.verdict import Verdict, not_checked
from ckpttool.core.arrays.records import Source
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, Status
from ckpttool.engine.checksums.digests import Hashing
from ckpttool.engine.checksums.ledger import Ledger
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.placements import Placement, place
from ckpttool.engine.scan import Digests, scan
from ckpttool.engine.workers import Workers

_READ_DATA = (Check.CHECKSUMS, Check.VALUES, Check.MASTERS, Check.REPLICAS)


@dataclass(frozen=True)
class Scanned:
    """The verdicts of a scan, and what a seal needs from it."""

    verdicts: Sequence[Verdict]
    placements: Sequence[Placement]
    digests: Digests
    ledger: Ledger


def index_verdicts(checkpoint: Checkpoint, resumable: bool) -> list[Verdict]:
    return [
        Verdict(Check.FORMAT),
        check_steps(checkpoint),
        check_coverage(checkpoint),
        check_config(checkpoint),
        check_resume(checkpoint, resumable),
    ]


def quick_verdicts() -> list[Verdict]:
    """What stands for the scan under `--quick`."""
    return [not_checked(check, "--quick") for check in _READ_DATA]


def scan_checkpoint(checkpoint: Checkpoint, hashings: Mapping[Source, Sequence[Hashing]], workers: Workers) -> Scanned:
    """Read each byte once, for the checksums, the values and these digests."""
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
    experts = list(identical_experts(checkpoint, aside)) if workers.team.leads else []
    verdicts = [Verdict(Check.FILES, faults), Verdict(Check.VALUES, experts), *verdicts]
    return Scanned(pooled(verdicts, workers.team), placements, digests, gatherer.ledger)


def pooled(verdicts: Sequence[Verdict], team: Team) -> list[Verdict]:
    """With what the other ranks found in their files."""
    by_rank = team.exchange("verdicts", [verdict.findings for verdict in verdicts])
    return [
        replace(verdict, findings=[finding for findings in found for finding in findings])
        for verdict, *found in zip(verdicts, *by_rank, strict=True)
    ]

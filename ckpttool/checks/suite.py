"""Lists the checks of one checkpoint, and runs them for `verify`: some on the index, and the others in one scan.

Checksums and seals are about bytes and not tensors, so the engine takes them from whichever reads happen.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.checks.base import Checker, Verdict, not_checked
from ckpttool.checks.config import ConfigCheck
from ckpttool.checks.saves.resume import ResumeCheck
from ckpttool.checks.saves.steps import StepCheck
from ckpttool.checks.tensors.bounds import BoundsCheck
from ckpttool.checks.tensors.checksums import Protection, checksum_findings
from ckpttool.checks.tensors.coverage import CoverageCheck
from ckpttool.checks.tensors.experts import ExpertCheck
from ckpttool.checks.tensors.masters import MasterCheck
from ckpttool.checks.tensors.replicas import ReplicaCheck
from ckpttool.checks.tensors.values import ValueCheck
from ckpttool.core.arrays.formulas import Counterpart
from ckpttool.core.arrays.lazy import leaving_unopened
from ckpttool.core.arrays.records import Source
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, Finding, Status
from ckpttool.engine.checksums.digests import Hashing
from ckpttool.engine.checksums.ledger import Ledger
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.placements import Placement, place
from ckpttool.engine.scan import scan, small_container
from ckpttool.engine.screening import Screening
from ckpttool.engine.small_chunks import SmallChunks
from ckpttool.engine.walk import Digests
from ckpttool.engine.workers import Workers

CHECKS: list[type[Checker]] = [
    StepCheck,
    CoverageCheck,
    ConfigCheck,
    ResumeCheck,
    ExpertCheck,
    ValueCheck,
    BoundsCheck,
    MasterCheck,
    ReplicaCheck,
]


@dataclass(frozen=True)
class Scanned:
    """A scan gives these verdicts, and what a seal needs."""

    verdicts: Sequence[Verdict]
    placements: Iterator[Placement]
    digests: Digests
    ledger: Ledger


def index_verdicts(checkpoint: Checkpoint, resumable: bool) -> list[Verdict]:
    return [check(checkpoint, resumable=resumable).verdict() for check in CHECKS if not check.reads_data]


def index_faults(checkpoint: Checkpoint) -> list[Finding]:
    """Returns what the index shows that forbids any use of the tensors."""
    checks = (check(checkpoint) for check in CHECKS if check.stops_writes and not check.reads_data)
    return [finding for check in checks for finding in check.verdict().findings]


def quick_verdicts() -> list[Verdict]:
    """Returns the verdicts that stand for the scan under `--quick`."""
    return [not_checked(line, "--quick") for line in (Check.CHECKSUMS, *(c.line for c in CHECKS if c.reads_data))]


def scan_checkpoint(
    checkpoint: Checkpoint, hashings: Mapping[Source, Sequence[Hashing]], workers: Workers, for_seal: bool = False
) -> Scanned:
    """Reads each byte once, for the checksums, the values and these digests."""
    tensors = checkpoint.tensors.values()
    chunks = SmallChunks(tensors, 0 if workers.has_device else small_container(workers))
    with leaving_unopened():
        placements, unplaced = place(chunks.others)

    def every_placement() -> Iterator[Placement]:
        """Only a finding that has to name the tensors in some bytes needs these."""
        with leaving_unopened():
            found = place(tensors)[0]
        yield from found

    # Comparisons read through a gatherer of their own, so that the CRCs are those of the bytes that the scan saw.
    gatherer, comparing = workers.gatherer(), workers.gatherer(summing=False)
    gatherer.ledger.summed_files.update(hashings if for_seal else ())
    checks = [check(checkpoint, comparing, workers.team) for check in CHECKS if check.reads_data]
    pairs = {key: partner for check in checks for key, partner in check.pairs.items()}
    observers = [*(check.on_band for check in checks), (protection := Protection()).on_band]

    def counterpart_of(placement: Placement) -> Counterpart | None:
        # A band is screened against one counterpart, and that result must not be taken for another's.
        found = [own for check in checks if (own := check.counterpart(placement))]
        return found[0] if len(found) == 1 else None

    screening = Screening(placements, counterpart_of, pairs, comparing) if gatherer.has_device else None
    digests, unread, unopened = scan(
        placements, checkpoint.containers, hashings, observers, gatherer, workers, pairs, screening, chunks
    )
    # A fault is named by logical tensors where it hit some, and by its stored key only otherwise.
    named = {(finding.file, finding.byte_range, finding.code) for finding in (*unplaced, *unread)}
    faults = [*unplaced, *unread, *(f for f in unopened if (f.file, f.byte_range, f.code) not in named)]
    checksums = protection.verdict(checksum_findings(gatherer.ledger, every_placement()), workers.team)
    verdicts = [*(check.verdict() for check in checks), checksums]
    if any(workers.team.exchange("faults", bool(faults))):
        doubt = "some data cannot be located"
        verdicts = [
            Verdict(v.check, v.findings, Status.NOT_CHECKED, doubt) if v.otherwise is Status.OK else v for v in verdicts
        ]
    return Scanned(
        pooled([Verdict(Check.FILES, faults), *verdicts], workers.team), every_placement(), digests, gatherer.ledger
    )


def pooled(verdicts: Sequence[Verdict], team: Team) -> list[Verdict]:
    """Adds to each verdict what the other ranks found in their files."""
    by_rank = team.exchange("verdicts", [verdict.findings for verdict in verdicts])
    return [
        replace(verdict, findings=[finding for findings in found for finding in findings])
        for verdict, *found in zip(verdicts, *by_rank, strict=True)
    ]

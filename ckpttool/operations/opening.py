"""Open a checkpoint for use: its index must be sound, and damage met later is reported in the user's terms."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ckpttool.checks.checksums import checksum_findings
from ckpttool.checks.coverage import check_coverage
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import place
from ckpttool.engine.scan import settle
from ckpttool.engine.workers import Workers
from ckpttool.formats.adapter import ReadOptions
from ckpttool.formats.locate import Located
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.errors import DamagedError
from ckpttool.shards.findings import Finding, merged
from ckpttool.storage.descriptors import POOL
from ckpttool.storage.files import File


def read_sound(located: Located, options: ReadOptions) -> Checkpoint:
    checkpoint = located.read(options)
    raise_failures([*checkpoint.findings, *check_coverage(checkpoint).findings])
    return checkpoint


def raise_failures(findings: Sequence[Finding]) -> None:
    if failures := [finding for finding in merged(findings) if finding.failed]:
        raise DamagedError(*failures)


def settled_checksums(checkpoint: Checkpoint, gatherer: Gatherer, workers: Workers) -> list[Finding]:
    """Read the rest of every record that was touched, and report those that fail their CRC."""
    settle(gatherer.ledger.unfinished(), gatherer, workers)
    if not gatherer.ledger.mismatches():
        return []
    return checksum_findings(gatherer.ledger, place(checkpoint.tensors.values())[0])


def ensure_unchanged(checkpoint: Checkpoint) -> None:
    for file in checkpoint.files:
        if isinstance(file, File):
            file.ensure_unchanged()


@contextmanager
def closing_files() -> Iterator[None]:
    """Also a decorator."""
    try:
        yield
    finally:
        POOL.close_idle()

"""Opens a checkpoint for use. Its index must be sound, and damage met later is reported in the user's terms."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence
from contextlib import contextmanager

from ckpttool.checks.tensors.checksums import checksum_findings
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding, merged
from ckpttool.discovery.locate import Located
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.distributed.checksums import records_to_settle
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import place
from ckpttool.engine.scan import settle
from ckpttool.engine.workers import Workers
from ckpttool.formats.base import ReadOptions
from ckpttool.storage.descriptors import POOL
from ckpttool.storage.files import File, ensure_all_unchanged
from ckpttool.storage.readahead import READ_AHEAD


def open_save(
    located: Located,
    options: ReadOptions,
    component: str | None = None,
    tolerated: Container[Code] = (),
    weights_only: bool = False,
) -> Save:
    """Raises unless the whole index is sound; or, for `weights_only`, that of the main model and the documents."""
    from ckpttool.checks.suite import index_faults  # a plain `inspect` needs no check, and starts sooner

    save = read_save(located, options, component)
    if weights_only and (own := save.main.head.checkpoint):
        judged = [own]
        findings = [f for f in save.findings if f.code is Code.FILE_CORRUPT or f.code is Code.FILE_SHORT]
    else:
        save.require_readable()
        judged, findings = [model.checkpoint for model in save.models], list(save.findings)
    findings += (finding for checkpoint in judged for finding in checkpoint.findings)
    findings += (f for c in judged if c.tensors or c is judged[0] for f in index_faults(c))
    raise_failures([finding for finding in findings if finding.code not in tolerated])
    return save


def read_sound(located: Located, options: ReadOptions) -> Checkpoint:
    """Returns the main model of a save that is read only for its names, as that of `--like` is."""
    save = open_save(located, options, weights_only=True)
    save.require_one_model()
    return save.as_one(())


def raise_failures(findings: Sequence[Finding]) -> None:
    if failures := [finding for finding in merged(findings) if finding.failed]:
        raise DamagedError(*failures)


def settled_checksums(
    checkpoint: Checkpoint, gatherer: Gatherer, workers: Workers, also: Iterable[Record] = ()
) -> list[Finding]:
    """Reads the rest of every record that was touched, and `also` these, and reports those that fail their CRC."""
    ledger = gatherer.ledger
    settle(records_to_settle(ledger, also, workers.team), gatherer, workers)
    found = checksum_findings(ledger, place(checkpoint.tensors.values())[0]) if ledger.mismatches() else []
    return list(dict.fromkeys(workers.team.pooled("wrong checksums", found)))


def ensure_unchanged(checkpoint: Checkpoint) -> None:
    ensure_all_unchanged(file for file in checkpoint.files if isinstance(file, File))


@contextmanager
def closing_files() -> Iterator[None]:
    """Closes the files that were opened inside the block. It is also a decorator."""
    try:
        yield
    finally:
        POOL.close_idle()
        READ_AHEAD.clear()

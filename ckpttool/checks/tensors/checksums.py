"""Checks the CRC-32 that each record of a torch zip carries, and that no framework looks at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace
from functools import partial

from ckpttool.checks.base import Verdict, not_checked
from ckpttool.containers.compressed import stored_record
from ckpttool.containers.torch.read import checksum_finding
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Container
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Finding, some_of
from ckpttool.engine.checksums.ledger import Ledger, flipped_byte
from ckpttool.engine.placements import ByteMap, Placement
from ckpttool.engine.workers import Workers

_FLIPS_LOCATED = 16


def open_containers(
    containers: Iterable[Container], workers: Workers | None = None
) -> tuple[list[Record], list[Finding]]:
    """Returns the containers' records and faults. It uses threads only in a store, where each costs a round trip."""
    opened: dict[int, list[Record]] = {}
    faults: dict[int, Sequence[Finding]] = {}

    def open_one(number: int, container: Container) -> None:
        try:
            opened[number] = list(container())
        except DamagedError as error:
            faults[number] = error.findings

    tasks = (partial(open_one, *numbered) for numbered in enumerate(containers))
    if workers and workers.uses_store:
        workers.run(tasks)
    else:
        for task in tasks:
            task()
    return [r for n in sorted(opened) for r in opened[n]], [f for n in sorted(faults) for f in faults[n]]


def check_checksums(ledger: Ledger, placements: Sequence[Placement]) -> Verdict:
    findings = checksum_findings(ledger, placements)
    sizes = {True: 0, False: 0}
    unprotected: set[str] = set()
    for tensor, _, piece, _ in placements:
        if isinstance(record := piece.origin, Record):
            sizes[record.crc is not None] += piece.box.size * tensor.dtype.itemsize
            if record.crc is None:
                unprotected.add(record.source.path)
    if sizes[False] and not sizes[True] and not findings:
        return not_checked(Check.CHECKSUMS, "the tensor data has none; only a seal shows a flipped bit")
    share = max(1, round(100 * sizes[False] / max(1, sum(sizes.values()))))
    note = f"{share}% of the tensor data has none: {_named(unprotected)}" if unprotected else ""
    return Verdict(Check.CHECKSUMS, findings, note=note)


def _named(paths: Collection[str]) -> str:
    """Lists files by their names, with a count where many have the same one."""
    counts = Counter(sorted(path.rpartition("/")[2] for path in paths))
    return some_of((name if count == 1 else f"{name} ({count} files)" for name, count in counts.items()), 2)


def checksum_findings(ledger: Ledger, placements: Sequence[Placement]) -> list[Finding]:
    mismatches = sorted(ledger.mismatches(), key=lambda record: (record.source.path, record.offset))
    byte_map, findings = ByteMap(placements), []
    for count, record in enumerate(mismatches):
        finding, in_file = checksum_finding(record), stored_record(record)
        tensors = byte_map.tensors_in(in_file.source.path, in_file.offset, in_file.offset + in_file.length)
        # A flat record holds many tensors, and the usual damage is one bit: put the likely one first.
        worth_locating = len(tensors) > 1 and in_file is record and count < _FLIPS_LOCATED
        if worth_locating and (byte := flipped_byte(record, ledger.verdicts[record])) is not None:
            at = record.offset + byte
            hit = byte_map.tensors_in(record.source.path, at, at + 1)
            where = f"; one flipped bit at byte {at}, in {hit[0] if hit else 'padding'}, would explain it"
            finding, tensors = replace(finding, message=finding.message + where), tuple(dict.fromkeys(hit + tensors))
        findings.append(replace(finding, tensors=tensors))
    return findings

"""Checks the CRC-32 that each record of a torch zip carries, and that no framework looks at."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable, Sequence
from dataclasses import replace

from ckpttool.checks.base import Verdict, not_checked
from ckpttool.containers.compressed import stored_record
from ckpttool.containers.torch.read import checksum_finding
from ckpttool.core.arrays.records import Record
from ckpttool.core.findings import Check, Finding, some_of
from ckpttool.engine.checksums.ledger import Ledger, flipped_byte
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.placements import Band, ByteMap, Placement

_FLIPS_LOCATED = 16


class Protection:
    """This observer of a scan counts the tensor data that has a CRC, and the data that has none."""

    def __init__(self) -> None:
        self._with_crc, self._without = list[int](), list[int]()
        self._unprotected: set[str] = set()

    def on_band(self, band: Band) -> None:
        if isinstance(record := band.placement.piece.origin, Record):
            (self._without if record.crc is None else self._with_crc).append(band.values.nbytes)
            if record.crc is None:
                self._unprotected.add(record.source.path)

    def verdict(self, findings: Sequence[Finding], team: Team) -> Verdict:
        told = team.exchange("protection", (sum(self._with_crc), sum(self._without), self._unprotected))
        with_crc, without = sum(own[0] for own in told), sum(own[1] for own in told)
        if without and not with_crc and not findings:
            return not_checked(Check.CHECKSUMS, "the tensor data has none; only a seal shows a flipped bit")
        share, files = max(1, round(100 * without / max(1, with_crc + without))), {p for own in told for p in own[2]}
        return Verdict(
            Check.CHECKSUMS, findings, note=f"{share}% of the tensor data has none: {_named(files)}" * bool(files)
        )


def _named(paths: Collection[str]) -> str:
    """Lists files by their names, with a count where many have the same one."""
    counts = Counter(sorted(path.rpartition("/")[2] for path in paths))
    return some_of((name if count == 1 else f"{name} ({count} files)" for name, count in counts.items()), 2)


def checksum_findings(ledger: Ledger, placements: Iterable[Placement]) -> list[Finding]:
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

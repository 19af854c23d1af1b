"""Checks each record's CRC-32 from the reads that happen anyway, in whatever order they come.

Every byte is summed the first time it is read. When all bytes of a record have been, the partial sums are combined.
"""

from __future__ import annotations

import threading
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from math import isqrt
from typing import NamedTuple

from zlib_ng import zlib_ng

from ckpttool.core.arrays.records import Record, Source

Range = tuple[int, int]


class Sum(NamedTuple):
    """A sum is the CRC of a range of a record."""

    start: int
    length: int
    crc: int


@dataclass
class _Account:
    borders: list[int] = field(default_factory=list)
    """Starts and stops, in turn, of the ranges that a read has claimed."""
    sums: list[tuple[int, int, int]] = field(default_factory=list)
    summed: int = 0

    def unclaimed(self, start: int, stop: int) -> list[Range]:
        low, high = bisect_right(self.borders, start), bisect_left(self.borders, stop)
        edges = [start] * (low % 2 == 0) + self.borders[low:high] + [stop] * (high % 2 == 0)
        return list(zip(edges[::2], edges[1::2], strict=True))

    def claim(self, start: int, stop: int) -> list[Range]:
        fresh = self.unclaimed(start, stop)
        low, high = bisect_left(self.borders, start), bisect_right(self.borders, stop)
        self.borders[low:high] = [start] * (low % 2 == 0) + [stop] * (high % 2 == 0)
        return fresh

    def crc(self) -> int:
        total = 0
        for _, length, crc in sorted(self.sums):
            total = zlib_ng.crc32_combine(total, crc, length)
        return total


class Ledger:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._open: dict[Record, _Account] = {}
        self.verdicts: dict[Record, int] = {}
        """The CRC found for each record that has been read whole."""
        self.unprotected: set[Record] = set()
        """Records that were read and have no CRC."""
        self.summed_files: set[Source] = set()
        """Their records are summed even so, for the CRC of the whole file that a seal has."""

    def is_summed(self, record: Record) -> bool:
        return record.crc is not None or record.source in self.summed_files

    def note(self, record: Record, start: int, data: memoryview) -> None:
        """Accounts for bytes read at `start` within a record."""
        if record.crc is None:
            self.unprotected.add(record)
        if not self.is_summed(record) or record in self.verdicts or not len(data):
            return
        crc = zlib_ng.crc32(data) if len(data) == record.length else None
        with self._lock:
            if crc is not None and not (self._open and record in self._open):
                self.verdicts.setdefault(record, crc)
                return
            if record in self.verdicts:
                return
            account = self._open.setdefault(record, _Account())
            fresh = account.claim(start, start + len(data))
        sums = [(low, high - low, zlib_ng.crc32(data[low - start : high - start])) for low, high in fresh]
        self._credit(record, account, sums)

    def sums(self, record: Record) -> list[Sum]:
        """Returns what has been read of an unfinished record, with neighbouring ranges joined."""
        joined: list[Sum] = []
        for start, length, crc in sorted(self._open[record].sums):
            if joined and (last := joined[-1]).start + last.length == start:
                joined[-1] = Sum(last.start, last.length + length, zlib_ng.crc32_combine(last.crc, crc, length))
            else:
                joined.append(Sum(start, length, crc))
        return joined

    def adopt(self, record: Record, sums: Iterable[Sum]) -> None:
        """Counts what other ranks have read of an unfinished record. A sum that overlaps another is of no use."""
        account, adopted = self._open[record], []
        for part in sorted(sums, key=lambda part: -part.length):
            wanted = (part.start, part.start + part.length)
            if account.unclaimed(*wanted) == [wanted]:
                account.claim(*wanted)
                adopted.append((part.start, part.length, part.crc))
        self._credit(record, account, adopted)

    def _credit(self, record: Record, account: _Account, sums: list[tuple[int, int, int]]) -> None:
        with self._lock:
            account.sums += sums
            account.summed += sum(length for _, length, _ in sums)
            if sums and account.summed == record.length:
                self.verdicts[record] = account.crc()
                del self._open[record]

    def unfinished(self) -> list[Record]:
        """Returns records of which only a part has been read."""
        with self._lock:
            return list(self._open)

    def unread(self, record: Record) -> list[Range]:
        """Returns what must still be read to judge a record."""
        with self._lock:
            if not (self.is_summed(record) and record.length) or record in self.verdicts:
                return []
            return self._open.get(record, _Account()).unclaimed(0, record.length)

    def mismatches(self) -> list[Record]:
        with self._lock:
            return [record for record, crc in self.verdicts.items() if record.crc not in (crc, None)]


def flipped_byte(record: Record, found_crc: int) -> int | None:
    """Returns the byte of a record in which one flipped bit would explain its wrong CRC, if there is one.

    A flip `n` bytes from the end changes the CRC by that bit's own CRC, shifted `n` bytes. This solves for `n` by baby
    steps and giant steps. The answer is unique only below 2**32 bits, the period of the polynomial.
    """
    if record.crc is None or record.length >= 1 << 29:
        return None
    step = isqrt(8 * record.length) + 1
    shifted, change = {}, record.crc ^ found_crc
    for count in range(1, step + 1):
        change = zlib_ng.crc32_combine(change, 0, 1)
        shifted[change] = count
    for bit in range(8):
        change = zlib_ng.crc32(bytes([1 << bit])) ^ zlib_ng.crc32(b"\0")
        for distance in range(step, record.length + step, step):
            change = zlib_ng.crc32_combine(change, 0, step)
            if change in shifted and distance - shifted[change] < record.length:
                return record.length - 1 - (distance - shifted[change])
    return None


def flipped_bit(record: Record, found_crc: int) -> tuple[int, int] | None:
    """Returns that byte's position, and the mask of the bit in it."""
    if (byte := flipped_byte(record, found_crc)) is None:
        return None
    changes = {1 << bit: zlib_ng.crc32(bytes([1 << bit])) ^ zlib_ng.crc32(b"\0") for bit in range(8)}
    behind = record.length - 1 - byte
    return byte, next(
        m for m, own in changes.items() if found_crc ^ zlib_ng.crc32_combine(own, 0, behind) == record.crc
    )

"""Computes a whole file's CRC-32 from those of the records in it, and the few bytes between them.

A write reads its source in any order, so it cannot hash a seal's blocks on the way. With this it can still tell that a
file is the one that was sealed, without reading it a second time.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from zlib_ng import zlib_ng

from ckpttool.core.arrays.records import read_windows
from ckpttool.core.grouping import collected
from ckpttool.engine.checksums.ledger import Ledger, Sum
from ckpttool.engine.gather import WINDOW
from ckpttool.engine.workers import Workers
from ckpttool.storage.files import File

SumsByPath = Mapping[str, Sequence[Sum]]
"""Of the records that were read whole, in order, with their starts counted from the start of the file."""


def _pays(size: int, in_records: int) -> bool:
    return size > WINDOW and 2 * in_records > size


def record_sums(ledger: Ledger, only_protected: bool = False) -> list[tuple[str, Sum]]:
    found = (pair for pair in ledger.verdicts.items() if pair[0].crc is not None or not only_protected)
    return [(r.source.path, Sum(r.offset, r.length, crc)) for r, crc in found if isinstance(r.source, File)]


def by_path(sums: Iterable[tuple[str, Sum]]) -> SumsByPath:
    return collected(sorted(set(sums)))


def file_crcs(files: Iterable[File], sums: SumsByPath, workers: Workers) -> dict[str, int]:
    """Returns the CRCs by path. It leaves out small files, and those with too much outside their records."""
    crcs: dict[str, int] = {}

    def join(file: File) -> None:
        total = position = 0
        for start, length, crc in (*sums[file.path], Sum(file.size, 0, 0)):
            if start < position:  # such as a record in a container that was copied whole
                continue
            for data in read_windows(file, position, start):
                total = zlib_ng.crc32(data, total)
            total, position = zlib_ng.crc32_combine(total, crc, length), start + length
        crcs[file.path] = total

    workers.run(partial(join, f) for f in files if _pays(f.size, sum(part.length for part in sums.get(f.path, ()))))
    return crcs


class OutputCrc:
    """This computes the CRC of a file that is being written."""

    def __init__(self, size: int) -> None:
        self._size, self._total, self._summed = size, 0, 0

    @property
    def value(self) -> int | None:
        return self._total if _pays(self._size, self._summed) else None

    def add_bytes(self, data: memoryview) -> None:
        self._total = zlib_ng.crc32(data, self._total)

    def add_summed(self, crc: int, length: int) -> None:
        """Adds part of an array whose CRC is known."""
        self._total, self._summed = zlib_ng.crc32_combine(self._total, crc, length), self._summed + length

"""Mends files from parity. The digest of each cell says which are lost, so the damage need not be known beforehand."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property

from ckpttool.containers.parity import Group, ParityFile, cell_digest
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code
from ckpttool.core.grouping import grouped
from ckpttool.engine.erasure import Coder, read_column
from ckpttool.operations.repair.drafts import Draft, Patch

Versions = Callable[[str], Sequence[Source]]
"""Gives the files that may hold a sealed path's bytes: the save's own, and those of its copies."""


class _Stripes:
    """Decodes the stripes of one group, and remembers the last."""

    def __init__(self, shares: Sequence[ParityFile], versions: Versions) -> None:
        self.group: Group = shares[0].header.group
        self._shares, self._lock = shares, threading.Lock()
        self._last: tuple[int, bytes | None] = (-1, None)
        found = [[(versions(path), size) for path, size in column] for column in self.group.columns]
        self._columns = [
            [
                [(own[min(at, len(own) - 1)] if own else None, size) for own, size in column]
                for at in range(max(1, *(len(own) for own, _ in column)))
            ]
            for column in found
        ]

    def sound(self, number: int) -> tuple[dict[int, bytes], list[int]]:
        """Returns a stripe's sound cells, and the columns in which the save's own cell is not one of them."""
        cell, count = self.group.cell, len(self._columns)
        read = [(count + share.header.share, *share.stripe(number)) for share in self._shares]
        cells = {at: parity for at, _, parity in read if parity is not None}
        digests = next((own for _, own, _ in read if own), None)
        bad = []
        for at, versions in enumerate(self._columns if digests else ()):
            for version in versions:
                read_column(version, number * cell, memoryview(data := bytearray(cell)))
                if digests and cell_digest(data) == digests[at]:
                    cells[at] = bytes(data)
                    break
                bad += [at] * (version is versions[0])
        return cells, bad

    @cached_property
    def _coder(self) -> Coder:
        return Coder(len(self._columns), self.group.shares, self.group.cell)

    def data(self, number: int) -> bytes | None:
        with self._lock:
            if self._last[0] != number:
                cells = self.sound(number)[0]
                self._last = number, self._coder.data(cells) if len(cells) >= len(self._columns) else None
            return self._last[1]


class _Column:
    """Presents one decoded column as a source."""

    path = "(parity)"

    def __init__(self, stripes: _Stripes, number: int) -> None:
        self._stripes, self._number, self.size = stripes, number, stripes.group.stripes * stripes.group.cell

    def read_into(self, offset: int, buffer: memoryview) -> None:
        cell = self._stripes.group.cell
        while len(buffer):
            stripe, within = divmod(offset, cell)
            if (data := self._stripes.data(stripe)) is None:
                raise damaged(Code.FILE_CORRUPT, "parity that was sound a moment ago is not")
            part = memoryview(data)[self._number * cell + within : (self._number + 1) * cell][: len(buffer)]
            buffer[: len(part)] = part
            buffer, offset = buffer[len(part) :], offset + len(part)


def from_parity(files: Sequence[ParityFile], drafts: Mapping[str, Draft], versions: Versions) -> None:
    for shares in grouped(files, lambda file: file.header.group).values():
        stripes, patches = _Stripes(shares, versions), dict[str, list[Patch]]()
        group = stripes.group
        extents = [
            (column, *extent) for column in range(len(group.columns)) for extent in _extents(group, column, drafts)
        ]
        doubtful = {
            number
            for _, path, at in extents
            for proof in drafts[path].unmet
            for number in range((at + proof.start) // group.cell, -(-(at + proof.stop) // group.cell))
        }
        sources = [_Column(stripes, column) for column in range(len(group.columns))]
        for number in sorted(doubtful):
            cells, bad = stripes.sound(number)
            for column, path, at in extents if len(cells) >= len(sources) else ():
                whole = Patch(0, drafts[path].file.size, sources[column], at)
                if column in bad and (patch := whole.within(number * group.cell - at, (number + 1) * group.cell - at)):
                    own = patches.setdefault(path, [])
                    own.append(own.pop()._replace(stop=patch.stop) if own and own[-1].stop == patch.start else patch)
        for path, own in patches.items():
            drafts[path].take(own, "parity")


def _extents(group: Group, column: int, drafts: Mapping[str, Draft]) -> Iterator[tuple[str, int]]:
    """Yields the drafts in a column, with their positions in it."""
    at = 0
    for path, size in group.columns[column]:
        if path in drafts and drafts[path].file.size == size:
            yield path, at
        at += size

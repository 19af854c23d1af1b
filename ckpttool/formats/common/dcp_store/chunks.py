"""Joins the two lists of a DCP index, as columns: each tensor's chunks, and the places where those are stored."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from ckpttool.containers.pickle.read import integers
from ckpttool.containers.pickle.rows import Table, Unpickled
from ckpttool.core.arrays.tiling import Corners
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import PIECES
from ckpttool.formats.common.dcp_store.places import Numbers, Places


class _Rows:
    """This puts rows in order: runs that are in a table already, and single ones that were unpickled as objects."""

    def __init__(self, table: Table) -> None:
        self._table, self.singles, self.size = table, list[tuple[int, ...]](), 0
        self._firsts, self._counts = list[int](), list[int]()

    def add_run(self, run: range) -> None:
        self._table.runs.remove(run)
        self._add(run.start, len(run))

    def add_single(self, *row: int) -> None:
        self._add(self._table.size + len(self.singles), 1)
        self.singles.append(row)

    def _add(self, first: int, count: int) -> None:
        self._firsts.append(first)
        self._counts.append(count)
        self.size += count

    def columns(self, lifted: Iterable[Numbers]) -> list[Numbers]:
        if self._table.runs:
            raise ValueError("rows stand where none belong")
        firsts, counts = np.array(self._firsts, np.int64), np.array(self._counts, np.int64)
        order = np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(self.size)
        singles = np.array(self.singles, np.int64)
        return [np.append(own, singles[:, at] if self.singles else own[:0])[order] for at, own in enumerate(lifted)]


class Chunks:
    """Texts and shapes go by number here. A value that is no tensor counts as one chunk, which starts at None."""

    def __init__(self, unpickled: Unpickled, path: str) -> None:
        self._of_chunks, self._of_places = unpickled.tables
        self._path, self._listed = path, _Rows(self._of_chunks)
        self._known: dict[Any, int] = {None: 0}
        self._renumbered = np.array(list(map(self._number, unpickled.values)), np.int64)
        self._boxes: dict[tuple[bytes, bytes, int], tuple[Corners, Corners, float]] = {}
        self.numbers: dict[str, range] = {}
        """Of each key's chunks."""

    def add(self, key: str, chunks: Sequence[Any] | None) -> None:
        first = self._listed.size
        if chunks is None:
            self._listed.add_single(0, 0)
        for chunk in chunks or ():
            if type(chunk) is range:
                self._listed.add_run(chunk)
            else:
                self._listed.add_single(self._shape(chunk.offsets), self._shape(chunk.sizes))
        self.numbers[key] = range(first, self._listed.size)
        PIECES.check(self._listed.size - first, f"{self._path}: {key}")

    def placed(self, storage_data: Mapping[Any, Any]) -> Places:
        """Finds each chunk's item. Of two at one position the later counts, as in torch's dict."""
        lifted = (self._renumbered[self._of_chunks.column(name)] for name in ("offsets", "sizes"))
        self._starts, self._sizes = self._listed.columns(lifted)
        keys = np.array(list(map(self._number, self.numbers)), np.int64)
        (names, starts, files, offsets, lengths), transforms = self._stored(storage_data)
        self._values = list(self._known)

        stored = names * len(self._values) + starts
        order = stored.argsort(kind="stable")
        stored = stored[order]
        wanted = np.repeat(keys, list(map(len, self.numbers.values()))) * len(self._values) + self._starts
        found = stored.searchsorted(wanted, "right") - 1
        if (is_lost := np.append(stored, -1)[found] != wanted).any():
            raise self._unplaced(*divmod(int(wanted[is_lost.argmax()]), len(self._values)))
        with_places = set(np.flatnonzero(np.bincount(names)).tolist())
        if unlisted := sorted(str(self._values[name]) for name in with_places.difference(keys.tolist())):
            raise damaged(Code.TENSOR_MISSING, "has places for data that it does not describe", self._path, *unlisted)
        rows, firsts = order[found], np.array([own.start for own in self.numbers.values()], np.int64)
        encoded = np.flatnonzero(np.isin(rows, list(transforms))).tolist()
        by_number = {number: transforms[int(rows[number])] for number in encoded}
        return Places(list(self.numbers), firsts, self._values, files[rows], offsets[rows], lengths[rows], by_number)

    def boxes(self, numbers: range, axes: int) -> tuple[Corners, Corners, float]:
        """Returns the starts and stops of some chunks, and their elements in all. Tensors cut alike share them."""
        starts, sizes = self._starts[numbers.start : numbers.stop], self._sizes[numbers.start : numbers.stop]
        if (key := (starts.tobytes(), sizes.tobytes(), axes)) not in self._boxes:
            low, shapes = self._table(starts, axes), self._table(sizes, axes)
            self._boxes[key] = low, low + shapes, float(shapes.prod(axis=1, dtype=np.float64).sum())
        return self._boxes[key]

    def _number(self, value: Hashable) -> int:
        return self._known.setdefault(value, len(self._known))

    def _shape(self, values: Any) -> int:
        return self._number(values if type(values) is tuple else integers(values))

    def _stored(self, storage_data: Mapping[Any, Any]) -> tuple[list[Numbers], dict[int, tuple[str, ...]]]:
        table, transforms = self._of_places, {}
        rows = _Rows(table)
        for position, info in storage_data.items():
            if type(position) is range:
                rows.add_run(position)
                continue
            file, offset, length, encodings = info.item
            if encodings:
                transforms[rows.size] = encodings
            rows.add_single(*map(self._number, (position.fqn, position.offset, file)), offset, length)
        named = [self._renumbered[table.column(*at)] for at in (("fqn", 0), ("offset", 0), ("relative_path", 1))]
        values = list(self._known)
        if any(type(values[number]) is not str for own in named[::2] for number in np.flatnonzero(np.bincount(own))):
            raise ValueError("a name is not text")
        return rows.columns([*named, table.column("offset", 1), table.column("length", 1)]), transforms

    def _table(self, numbers: Numbers, axes: int) -> Corners:
        shapes = [integers(self._values[number]) for number in numbers.tolist()]
        if set(map(len, shapes)) - {axes}:
            raise ValueError(f"a chunk of a tensor of {axes} dimensions has another number of them")
        return np.array(shapes, np.int64).reshape(len(shapes), axes)

    def _unplaced(self, key: int, start: int) -> DamagedError:
        code, what = (
            (Code.COVERAGE_GAP, f"a chunk at {list(self._values[start])}")
            if start
            else (Code.TENSOR_MISSING, "a value")
        )
        return damaged(code, f"lists {what} without saying where it is stored", self._path, self._values[key])

"""Unpickles a large file in which most bytes are rows: small objects that follow one another in a list or a dict.

Rows go straight into columns of numbers, a window of the file at a time. A column holds integers, or the numbers of
distinct values. What is left of the pickle has a `range` in place of each run of rows, and each distinct value at its
end. That is unpickled as any pickle is, so every limit holds, and nothing here decodes a name, a text or a shape.

Whatever is unusual raises, be it damage or not. The caller then reads the file in the ordinary way, which tells.
"""

from __future__ import annotations

import pickle
from array import array
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ckpttool.containers.pickle.cursors import PADDING, Column, Constant, Cursors, Instance, Numbers, object_starts
from ckpttool.containers.pickle.read import Name, unpickle
from ckpttool.containers.pickle.scan import NOT_OF_PROTOCOL_4, opcode_at, ordinary_opcodes
from ckpttool.core.arrays.records import Source, read_bytes
from ckpttool.core.limits import PICKLE_BYTES

WINDOW = 2 << 20
_WORTH_LIFTING = 4
_SHORT_MEMO = 256
"""BINGET reaches this far. These entries keep their numbers, so only LONG_BINGET has to be written again."""
Form = tuple[Instance, ...]
"""A list's item, or a dict's key and value."""


@dataclass
class Table:
    """A table has the rows of one form."""

    columns: dict[Column, array[int]] = field(default_factory=lambda: defaultdict(lambda: array("q")))
    runs: set[range] = field(default_factory=set)
    size: int = 0

    def column(self, name: str, owner: int = 0) -> Numbers:
        """Hands a column over."""
        return np.frombuffer(self.columns.pop(Column(name, owner), b""), np.int64)


class Unpickled(NamedTuple):
    value: Any
    tables: Sequence[Table]
    values: Sequence[Any] = ()
    """What the numbers in the columns of texts and shapes stand for."""


class _Run(NamedTuple):
    start: int
    stop: int
    form: int
    first: int
    rows: int
    memos: int


def unpickle_rows(file: Source, forms: Sequence[Form], known: Mapping[Name, Any]) -> Unpickled:
    """`known` is as for `unpickle`, and has the classes of the forms."""
    lifter = _Lifter(forms, PICKLE_BYTES.check(file.size, file.path), read_bytes(file, 0, 2))
    rest = b""
    for start in range(0, file.size, WINDOW):
        rest = lifter.take(rest + read_bytes(file, start, min(WINDOW, file.size - start)) + PADDING, start - len(rest))
        if lifter.has_ended or len(rest) > WINDOW:
            break
    value, values = unpickle(lifter.remainder(), file.path, known, lifter.runs.pop)
    for number, constant in lifter.constants:
        if values[number] != (constant if isinstance(constant, str) else known[constant]):
            raise ValueError("a row is of another class, or has other keys")
    return Unpickled(value, lifter.tables, values)


class _Lifter:
    def __init__(self, forms: Sequence[Form], size: int, head: bytes) -> None:
        self._forms, self._size, self._memoizes = forms, size, head in (b"\x80\x04", b"\x80\x05")
        self._skip = ordinary_opcodes(not self._memoizes, long_gets=not self._memoizes).match
        self.tables, self.has_ended = [Table() for _ in forms], False
        self.runs: dict[int, range] = {}
        self.constants: set[tuple[int, Name | str]] = set()
        self._memo = _Memo()
        self._done, self._parts = bytearray(), list[bytes | int]()
        """The pickle that is left. An integer stands for a LONG_BINGET that still has its old number."""
        self._numbers: dict[bytes, int] = {}
        """Of the distinct values, by their opcodes."""

    def take(self, data: bytes, offset: int) -> bytes:
        """Takes in a window that starts with an opcode. Returns the start of an opcode that it cuts."""
        starts, end = object_starts(data), len(data) - len(PADDING)
        matched = [Cursors(data, starts, self._memoizes) for _ in self._forms]
        for cursors, form in zip(matched, self._forms, strict=True):
            cursors.match(form)
        lifted, position = [list[tuple[_Run, int]]() for _ in matched], 0
        for run in sorted(run for form, cursors in enumerate(matched) for run in _runs(form, cursors)):
            # Only a walk from the start tells a row from bytes that look like one.
            position = self._walk(data, position, run.start, offset)
            if position == run.start and not self.has_ended and (self._memo.size >= _SHORT_MEMO or not self._memoizes):
                lifted[run.form].append((run, self._memo.size))
                self._lift(run)
                position = run.stop
        position = self._walk(data, position, end, offset)
        self._memo.add_texts([self._fill(data, *each) for each in zip(self.tables, matched, lifted, strict=True)])
        self._flush()
        return data[position:end]

    def remainder(self) -> bytes:
        """Returns a pickle of the value and of the list of distinct values."""
        if not self.has_ended:
            raise ValueError("the pickle ends early, or has a very long value")
        self._parts.append(pickle.EMPTY_LIST + pickle.MARK)
        for opcodes in self._numbers:
            is_renumbered = self._memoizes and opcodes.startswith(pickle.LONG_BINGET)
            self._parts += (_fetched(opcodes), opcodes[5:]) if is_renumbered else (opcodes,)
        self._parts.append(pickle.APPENDS + pickle.TUPLE2 + pickle.STOP)
        self._flush()
        return bytes(self._done)

    def _walk(self, data: bytes, position: int, stop: int, offset: int) -> int:
        """Copies opcodes until it is at `stop` or beyond, or the window has no more."""
        while position < stop and not self.has_ended:
            start, position = position, self._skip(data, position, stop).end()  # type: ignore[union-attr]
            if position > start:
                self._parts.append(opcodes := data[start:position])
                self._memo.size += opcodes.count(pickle.MEMOIZE)
            if position < stop:
                name, after = opcode_at(data, position)
                if after > len(data) - len(PADDING):
                    break
                self._copy(name, data[position:after], offset + after)
                position = after
        return position

    def _copy(self, name: str, opcode: bytes, end: int) -> None:
        if name == "LONG_BINGET" and self._memoizes:
            self._parts.append(_fetched(opcode, self._memo.size))
        elif name == "STOP":
            self.has_ended = True
        elif name == "FRAME" and end + int.from_bytes(opcode[1:], "little") <= self._size:
            pass
        elif name == "FRAME" or (self._memoizes and name in NOT_OF_PROTOCOL_4):
            raise ValueError(f"an impossible {name}")
        else:
            self._parts.append(opcode)
            self._memo.size += name == "MEMOIZE"

    def _lift(self, run: _Run) -> None:
        table, number = self.tables[run.form], len(self.runs)
        table.runs.add(self.runs.setdefault(number, range(table.size, table.size + run.rows)))
        table.size += run.rows
        values = pickle.NONE * (len(self._forms[run.form]) - 1)
        self._parts.append(pickle.BININT + number.to_bytes(4, "little") + pickle.BINPERSID + values)
        self._memo.drop(run.memos)

    def _fill(self, data: bytes, table: Table, cursors: Cursors, lifted: Sequence[tuple[_Run, int]]) -> Numbers:
        """Adds rows to their table. Returns the memo number and the value number of each text that they spell out."""
        texts = [np.zeros((2, 0), np.int64)]
        if not lifted:
            return texts[0]
        rows = np.concatenate([np.arange(run.first, run.first + run.rows) for run, _ in lifted])
        before = np.cumsum(cursors.memos) - cursors.memos
        shifts = [memo_size - before[run.first] for run, memo_size in lifted]
        memo_sizes = before[rows] + np.repeat(shifts, [run.rows for run, _ in lifted])
        for column, values in cursors.naturals.items():
            table.columns[column].frombytes(values[rows].tobytes())
        for label, span in cursors.spans.items():
            starts, stops = span[0][rows], span[1][rows]
            firsts, groups = cursors.distinct(starts, stops)
            distinct = [
                data[start:stop] for start, stop in zip(starts[firsts].tolist(), stops[firsts].tolist(), strict=True)
            ]
            numbers = self._numbered(distinct, span[2][rows[firsts]] + memo_sizes[firsts])
            if isinstance(label, Constant):
                self.constants.update((number, label.value) for number in numbers)
                continue
            table.columns[label].frombytes((found := np.array(numbers, np.int64)[groups]).tobytes())
            is_spelled = np.frombuffer(data, np.uint8)[starts] == ord(pickle.SHORT_BINUNICODE)
            texts.append(np.array([(span[2][rows] + memo_sizes)[is_spelled], found[is_spelled]]))
        return np.hstack(texts)

    def _numbered(self, distinct: Sequence[bytes], memo_sizes: Numbers) -> list[int]:
        for at in [at for at, opcodes in enumerate(distinct) if opcodes not in self._numbers]:
            if self._memoizes and distinct[at].startswith(pickle.LONG_BINGET):
                _fetched(distinct[at], memo_sizes.item(at))
            self._numbers[distinct[at]] = len(self._numbers)
            self._memo.values.append(distinct[at])
        return list(map(self._numbers.__getitem__, distinct))

    def _flush(self) -> None:
        fetches = self._memo.fetches([part for part in self._parts if isinstance(part, int)])
        self._done += b"".join(next(fetches) if isinstance(part, int) else part for part in self._parts)
        self._parts.clear()


class _Memo:
    """This follows the pickle's memo, from which the entries of lifted rows are gone."""

    def __init__(self) -> None:
        self.size, self.values = 0, list[bytes]()
        self._stops, self._starts, self._dropped = array("q", [0]), array("q"), array("q", [0])
        self._text_entries, self._text_values = array("q"), array("q")

    def drop(self, count: int) -> None:
        self._starts.append(self.size)
        self.size += count
        self._stops.append(self.size)
        self._dropped.append(self._dropped[-1] + count)

    def add_texts(self, texts: Sequence[Numbers]) -> None:
        entries, values = np.hstack(texts)
        order = entries.argsort(kind="stable")
        self._text_entries.frombytes(entries[order].tobytes())
        self._text_values.frombytes(values[order].tobytes())

    def fetches(self, entries: Sequence[int]) -> Iterator[bytes]:
        """Returns opcodes that give each entry: a fetch under its new number, or else the text that it was."""
        old, texts = np.array(entries, np.int64), np.frombuffer(self._text_entries, np.int64)
        runs = np.frombuffer(self._starts, np.int64).searchsorted(old, "right")
        new = (old - np.frombuffer(self._dropped, np.int64)[runs]).tolist()
        found = [pickle.LONG_BINGET + number.to_bytes(4, "little", signed=True) for number in new]
        gone = np.flatnonzero(old < np.frombuffer(self._stops, np.int64)[runs])
        for at, text in zip(gone.tolist(), texts.searchsorted(old[gone]).tolist(), strict=True):
            if text == len(texts) or texts[text] != old[at]:
                raise ValueError("an object of a row is used again")
            found[at] = self.values[self._text_values[text]].removesuffix(pickle.MEMOIZE)
        return iter(found)


def _fetched(opcodes: bytes, memo_size: int = 1 << 32) -> int:
    if (entry := int.from_bytes(opcodes[1:5], "little")) >= memo_size:
        raise ValueError("a memo entry is fetched before it is made")
    return entry


def _runs(form: int, cursors: Cursors) -> Iterator[_Run]:
    """Yields the rows that follow one another without a gap."""
    borders = np.flatnonzero(np.append(cursors.starts, -1) != np.append(-2, cursors.at))
    memos = np.append(0, np.cumsum(cursors.memos))
    for at in np.flatnonzero(np.diff(borders) >= _WORTH_LIFTING).tolist():
        first, stop = borders[at : at + 2].tolist()
        start, end = int(cursors.starts[first]), int(cursors.at[stop - 1])
        yield _Run(start, end, form, first, stop - first, int(memos[stop] - memos[first]))

"""Matches one pattern of opcodes at many places of a pickle at once, with an array of cursors that move in step."""

from __future__ import annotations

import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpttool.containers.pickle.read import Name

Numbers = NDArray[np.int64]

PADDING = bytes(4096)
"""Follows the data, so that no cursor can run off it. Zero is no opcode."""
_MOST_AXES = 8
_MASKS = np.array([(1 << 8 * length) - 1 for length in range(8)] + [-1], np.int64)


def _by_opcode(numbers: Mapping[bytes, int]) -> Numbers:
    return np.array([numbers.get(bytes([code]), 0) for code in range(256)], np.int64)


_GET_SIZES = _by_opcode({pickle.BINGET: 2, pickle.LONG_BINGET: 5})
_INTEGER_SIZES = _by_opcode({pickle.BININT1: 2, pickle.BININT2: 3, pickle.BININT: 5, pickle.LONG1: 2})
_SMALL_TUPLES = np.frombuffer(pickle.EMPTY_TUPLE + pickle.TUPLE1 + pickle.TUPLE2 + pickle.TUPLE3, np.uint8)


class Field(Enum):
    TEXT = auto()
    SHAPE = auto()
    """A call with one tuple of integers, as `torch.Size` is pickled."""
    NATURAL = auto()
    HINT = auto()
    """An integer or None, which nobody needs."""


class Instance(NamedTuple):
    """This describes an object whose state is a dict, and whose class and keys the pickle has met before."""

    name: Name
    fields: Mapping[str, Field]


@dataclass(frozen=True)
class Constant:
    """A class or a key, which all rows must have alike."""

    value: Name | str
    owner: int


class Column(NamedTuple):
    field: str
    owner: int
    """The position of its object in the row."""


class Cursors:
    """Each cursor stands in one candidate for a row: some objects that follow one another."""

    def __init__(self, data: bytes, starts: Numbers, memoizes: bool) -> None:
        self._words = np.ndarray(len(data) - 7, "<i8", data, 0, (1,))
        self._memoize, self._ok = pickle.MEMOIZE * memoizes, np.ones(len(starts), bool)
        self.starts, self.at, self.memos = starts, starts, np.zeros_like(starts)
        self.spans: dict[Constant | Column, tuple[Numbers, Numbers, Numbers]] = {}
        """For each value, where its opcodes start and stop, and how many memo entries the row has made before it."""
        self.naturals: dict[Column, Numbers] = {}

    def match(self, row: tuple[Instance, ...]) -> None:
        """Moves to the end of the row, and drops the cursors that are in something else."""
        for owner, (name, fields) in enumerate(row):
            self._value(Constant(name, owner), None)
            self._expect(
                pickle.EMPTY_TUPLE + pickle.NEWOBJ + self._memoize + pickle.EMPTY_DICT + self._memoize + pickle.MARK
            )
            for key, kind in fields.items():
                self._value(Constant(key, owner), None)
                self._value(Column(key, owner), kind)
                if 2 * np.count_nonzero(self._ok) < len(self._ok):  # to drop a few costs more than to move them
                    self._drop_failed()
            self._expect(pickle.SETITEMS + pickle.BUILD)
        self._drop_failed()

    def distinct(self, starts: Numbers, stops: Numbers) -> tuple[Numbers, Numbers]:
        """Returns the first of each group of spans that have equal bytes, and each span's group."""
        lengths = stops - starts
        if (lengths == lengths[0]).all() and lengths[0] <= 8:  # a class or a key, as a rule
            word = self._words[starts] & _MASKS[lengths[0]]
            if (word == word[0]).all():
                return np.zeros(1, np.int64), np.zeros_like(starts)
        words = [self._words[starts + at] & _MASKS[(lengths - at).clip(0, 8)] for at in range(0, lengths.max(), 8)]
        mixed = lengths
        for word in words:
            mixed = (mixed ^ word ^ (mixed >> 29)) * 0x2545F4914F6CDD1D
        groups = np.zeros_like(starts) if (mixed == mixed[0]).all() else np.unique(mixed, return_inverse=True)[1]
        firsts = np.full(groups.max() + 1, len(starts))
        np.minimum.at(firsts, groups, np.arange(len(starts)))
        if any((own != own[firsts][groups]).any() for own in (lengths, *words)):
            raise ValueError("two values have one hash")
        return firsts, groups

    def _value(self, label: Constant | Column, kind: Field | None) -> None:
        start, memos = self.at, self.memos
        if kind is Field.HINT:
            word = self._words[self.at]
            self._advance(_integer_sizes(word) + (word & 0xFF == ord(pickle.NONE)))
        elif kind is Field.NATURAL:
            assert isinstance(label, Column)
            self.naturals[label] = self._natural()
        else:
            {None: self._get, Field.TEXT: self._text, Field.SHAPE: self._shape}[kind]()
            self.spans[label] = start, self.at, memos

    def _advance(self, sizes: Numbers) -> None:
        self._ok &= sizes > 0
        self.at = self.at + sizes

    def _expect(self, opcodes: bytes) -> None:
        self._ok &= self._words[self.at] & _MASKS[len(opcodes)] == int.from_bytes(opcodes, "little")
        self.at, self.memos = self.at + len(opcodes), self.memos + opcodes.count(pickle.MEMOIZE)

    def _take(self, wanted: NDArray[np.bool_]) -> None:
        """Takes a MEMOIZE where one is wanted."""
        if self._memoize:
            self._ok &= ~wanted | (self._words[self.at] & 0xFF == ord(pickle.MEMOIZE))
            self.at, self.memos = self.at + wanted, self.memos + wanted

    def _get(self) -> None:
        self._advance(_GET_SIZES[self._words[self.at] & 0xFF])

    def _text(self) -> None:
        word = self._words[self.at]
        is_literal = word & 0xFF == ord(pickle.SHORT_BINUNICODE)
        self._advance(np.where(is_literal, 2 + (word >> 8 & 0xFF), _GET_SIZES[word & 0xFF]))
        self._take(is_literal)

    def _natural(self) -> Numbers:
        word = self._words[self.at]
        sizes, code = _integer_sizes(word), word & 0xFF
        heads = 1 + (code == ord(pickle.LONG1))
        digits = (sizes - heads).clip(1, 8)
        values: Numbers = self._words[self.at + heads] & _MASKS[digits]
        is_signed = (code == ord(pickle.LONG1)) | (code == ord(pickle.BININT))
        self._ok &= (sizes > heads) & ~(is_signed & (values >> (8 * digits - 1) != 0))
        self._advance(sizes)
        return values

    def _shape(self) -> None:
        self._get()
        is_marked = self._words[self.at] & 0xFF == ord(pickle.MARK)
        self.at, axes = self.at + is_marked, np.zeros_like(self.at)
        for _ in range(_MOST_AXES + 1):
            word = self._words[self.at]
            if not (sizes := _integer_sizes(word) * self._ok).any():
                break
            self.at, axes = self.at + sizes, axes + (sizes > 0)
        closing = np.where(is_marked, ord(pickle.TUPLE), _SMALL_TUPLES[axes.clip(0, 3)])
        self._advance(1 * ((word & 0xFF == closing) & (is_marked | (axes <= 3))))
        self._take(axes > 0)
        self._expect(pickle.TUPLE1 + self._memoize + pickle.REDUCE + self._memoize)

    def _drop_failed(self) -> None:
        if not self._ok.all():
            kept = np.flatnonzero(self._ok)
            self._ok, self.starts, self.at, self.memos = (a[kept] for a in (self._ok, self.starts, self.at, self.memos))
            self.spans = {label: (a[kept], b[kept], c[kept]) for label, (a, b, c) in self.spans.items()}
            self.naturals = {label: values[kept] for label, values in self.naturals.items()}


def _integer_sizes(word: Numbers) -> Numbers:
    """Returns the bytes of each integer's opcode, and 0 for any other opcode or an integer beyond 64 bits."""
    sizes: Numbers = _INTEGER_SIZES[code := word & 0xFF]
    if (is_long := code == ord(pickle.LONG1)).any():
        digits = (word >> 8 & 0xFF) * is_long
        return np.where(digits <= 8, sizes + digits, 0)
    return sizes


def object_starts(data: bytes) -> Numbers:
    """Finds what looks like the start of an object: a class from the memo, and NEWOBJ without arguments."""
    codes = np.frombuffer(data, np.uint8)
    made = np.flatnonzero(codes[6:] == ord(pickle.NEWOBJ))
    made = made[codes[made + 5] == ord(pickle.EMPTY_TUPLE)]
    starts: Numbers = np.where(codes[made] == ord(pickle.LONG_BINGET), made, made + 3)
    return starts

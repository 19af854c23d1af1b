"""Keeps the places of a DCP index's items as columns, since there can be millions."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

Numbers = NDArray[np.int64]


class Item(NamedTuple):
    """One `torch.save` zip within a data file."""

    file: str
    offset: int
    length: int
    transforms: tuple[str, ...]


@dataclass(frozen=True, eq=False)
class Places:
    """The items are numbered in the order of their keys."""

    keys: Sequence[str]
    firsts: Numbers
    """The number of each key's first item."""
    names: Sequence[str]
    files: Numbers
    """Positions in `names`."""
    offsets: Numbers
    lengths: Numbers
    transforms: Mapping[int, tuple[str, ...]]

    def item(self, number: int) -> Item:
        file, offset, length = self.files.item(number), self.offsets.item(number), self.lengths.item(number)
        return Item(self.names[file], offset, length, self.transforms.get(number, ()))

    @cached_property
    def _in_file_order(self) -> tuple[Numbers, Numbers]:
        """Returns the items' numbers by file and offset, and where among them each file starts."""
        order = np.lexsort((self.offsets, self.files))
        return order, np.flatnonzero(np.diff(self.files[order], prepend=-1))

    @cached_property
    def by_file(self) -> dict[str, Numbers]:
        """Returns the numbers of each file's items, by offset. The files are in the order of their first mention."""
        order, firsts = self._in_file_order
        files, borders = self.files[order[firsts]].tolist(), [*firsts.tolist(), len(order)]
        mentioned = np.minimum.reduceat(order, firsts).argsort().tolist()
        return {self.names[files[at]]: order[borders[at] : borders[at + 1]] for at in mentioned}

    @cached_property
    def filled_sizes(self) -> dict[str, int]:
        """Returns the size of each file whose items lie end to end from its start, as they usually do."""
        order, firsts = self._in_file_order
        starts, lengths = self.offsets[order], self.lengths[order]
        expected = np.roll(stops := starts + lengths, 1)
        expected[firsts] = 0
        kept = np.logical_and.reduceat((starts == expected) & (lengths > 0), firsts)
        names, sizes = self.files[order[firsts]][kept].tolist(), stops[np.roll(firsts, -1) - 1][kept].tolist()
        return {self.names[name]: size for name, size in zip(names, sizes, strict=True)}

    def in_file(self, name: str, but: Sequence[int] = ()) -> Iterator[tuple[str, Item]]:
        numbers = self.by_file[name]
        numbers = numbers[~np.isin(self.offsets[numbers], but)]
        owners = (self.firsts.searchsorted(numbers, "right") - 1).tolist()
        return zip(map(self.keys.__getitem__, owners), map(self.item, numbers.tolist()), strict=True)


class Items(Sequence[Item]):
    """These are the items of one tensor."""

    __slots__ = ("_numbers", "_places")

    def __init__(self, places: Places, numbers: range) -> None:
        self._places, self._numbers = places, numbers

    @property
    def first(self) -> int:
        return self._numbers.start

    def __len__(self) -> int:
        return len(self._numbers)

    def __getitem__(self, position: int) -> Item:  # type: ignore[override]
        return self._places.item(self._numbers[position])

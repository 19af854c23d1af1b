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
    def by_file(self) -> dict[str, Numbers]:
        """Returns the numbers of each file's items, by offset. The files are in the order of their first mention."""
        order = np.lexsort((self.offsets, self.files))
        groups = np.split(order, np.flatnonzero(np.diff(self.files[order])) + 1) if len(order) else []
        return {self.names[self.files[own[0]]]: own for own in sorted(groups, key=np.min)}

    def in_file(self, name: str, but: Sequence[int] = ()) -> Iterator[tuple[str, Item]]:
        numbers = self.by_file[name]
        numbers = numbers[~np.isin(self.offsets[numbers], but)]
        owners = (self.firsts.searchsorted(numbers, "right") - 1).tolist()
        return zip(map(self.keys.__getitem__, owners), map(self.item, numbers.tolist()), strict=True)

    def fill(self, name: str, size: int) -> bool:
        """Says whether a file's items fill it from end to end, as they usually do."""
        starts, lengths = self.offsets[self.by_file[name]], self.lengths[self.by_file[name]]
        return bool(lengths.all() and (np.append(starts, size) == np.append(0, starts + lengths)).all())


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

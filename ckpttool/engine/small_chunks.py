"""Keeps the small chunks of a scan as columns. Each becomes a placement only while its window is in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckpttool.core.arrays.boxes import Box, Shape, row_major_strides
from ckpttool.core.arrays.chunked import Chunked, Containers
from ckpttool.core.arrays.lazy import Piece
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Tensor
from ckpttool.engine.placements import Placement

_Cells = Sequence[tuple[Box, int, Shape]]
"""Each chunk's box, size and strides."""


class _Owner(NamedTuple):
    tensor: Tensor
    array: Chunked
    copy: Tile
    cells: _Cells


class Chunk(NamedTuple):
    start: int
    stop: int
    source: Source
    owner: _Owner
    number: int

    def recognised(self, content: memoryview) -> Placement | None:
        """Returns None if the container has to be parsed, because it is damaged or the first of its kind."""
        start, _, source, (tensor, array, copy, cells), number = self
        box, size, strides = cells[number]
        if not (found := array.containers.recognise(content, array.dtype, box.shape)):
            return None
        record = Record(source, start + found[0], size * array.dtype.itemsize, found[1])
        return Placement(tensor, copy, Piece(box, record, 0, strides), False)

    @property
    def placement(self) -> Placement:
        return Placement(self.owner.tensor, self.owner.copy, self.owner.array.unopened(self.number), False)


class SmallChunks:
    """Takes those tensors whose containers all have at most `most` bytes. `others` lists the rest."""

    def __init__(self, tensors: Iterable[Tensor], most: int) -> None:
        self.others: list[Tensor] = []
        owners: list[_Owner] = []
        known: dict[object, _Cells] = {}
        for tensor in tensors:
            if owner := _owner(tensor, most, known):
                owners.append(owner)
            else:
                self.others.append(tensor)
        by_index = collected((owner.array.containers, owner) for owner in owners)
        self._rows = collected(pair for index, own in by_index.items() for pair in _by_source(index, own))

    @property
    def sources(self) -> Iterable[Source]:
        return self._rows

    def starting_in(self, source: Source, start: int, stop: int) -> Iterator[Chunk]:
        for owners, rows in self._rows.get(source, ()):
            for low, high, owner, number in rows[slice(*rows[:, 0].searchsorted((start, stop)))].tolist():
                yield Chunk(low, high, source, owners[owner], number)


def _owner(tensor: Tensor, most: int, known: dict[object, _Cells]) -> _Owner | None:
    """Tensors that are cut alike share their tables, and so their cells."""
    array = tensor.array
    if type(array) is not Chunked or tensor.replicas or not tensor.is_stored or len(array.starts) < 2:
        return None
    if array.containers.lengths[array.first : array.first + len(array.starts)].max() > most:
        return None
    if (key := (array.shape, id(array.starts), id(array.stops))) not in known:
        known[key] = _cells(array)
    return _Owner(tensor, array, Tile(array.box.start, array), known[key]) if known[key] else None


def _cells(array: Chunked) -> _Cells:
    """Returns none for chunks that do not make up the array. `place` says what is wrong with those."""
    if array.coverage_fault():
        return ()
    boxes = map(Box, map(tuple, array.starts.tolist()), map(tuple, (array.stops - array.starts).tolist()))
    return [(box, box.size, row_major_strides(box.shape)) for box in boxes]


def _by_source(
    index: Containers, owners: Sequence[_Owner]
) -> Iterator[tuple[Source, tuple[Sequence[_Owner], NDArray[np.int64]]]]:
    """Yields each file's rows by offset: a chunk's start, its stop, its owner, and its number in that."""
    filled = [np.flatnonzero((owner.array.stops > owner.array.starts).all(axis=1)) for owner in owners]
    numbers, whose = np.concatenate(filled), np.repeat(np.arange(len(owners)), list(map(len, filled)))
    at = np.array([owner.array.first for owner in owners])[whose] + numbers
    files, starts = index.files[at], index.offsets[at]
    order = np.lexsort((starts, files))
    rows = np.column_stack((starts, starts + index.lengths[at], whose, numbers))[order]
    present, firsts = np.unique(files[order], return_index=True)
    for file, own in zip(present.tolist(), np.split(rows, firsts)[1:], strict=True):
        yield index.sources[file], (owners, own)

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


class _Owner(NamedTuple):
    tensor: Tensor
    array: Chunked
    copy: Tile
    sizes: NDArray[np.int64]


class Chunk(NamedTuple):
    start: int
    stop: int
    source: Source
    owner: _Owner
    number: int

    def recognised(self, content: memoryview) -> Placement | None:
        """Returns None if the container has to be parsed, because it is damaged or the first of its kind."""
        start, _, source, (tensor, array, copy, sizes), number = self
        shape: Shape = tuple(sizes[number].tolist())
        if not (found := array.containers.recognise(content, array.dtype, shape)):
            return None
        box = Box(tuple(array.starts[number].tolist()), shape)
        record = Record(source, start + found[0], box.size * array.dtype.itemsize, found[1])
        return Placement(tensor, copy, Piece(box, record, 0, row_major_strides(shape)), False)

    @property
    def placement(self) -> Placement:
        return Placement(self.owner.tensor, self.owner.copy, self.owner.array.unopened(self.number), False)


class SmallChunks:
    """Takes those tensors whose containers all have at most `most` bytes. `others` lists the rest."""

    def __init__(self, tensors: Iterable[Tensor], most: int) -> None:
        self.others: list[Tensor] = []
        owners: list[_Owner] = []
        for tensor in tensors:
            owners.append(owner) if (owner := _owner(tensor, most)) else self.others.append(tensor)
        by_index = collected((owner.array.containers, owner) for owner in owners)
        self._rows = collected(pair for index, own in by_index.items() for pair in _by_source(index, own))

    @property
    def sources(self) -> Iterable[Source]:
        return self._rows

    def starting_in(self, source: Source, start: int, stop: int) -> Iterator[Chunk]:
        for owners, rows in self._rows.get(source, ()):
            for low, high, owner, number in rows[slice(*rows[:, 0].searchsorted((start, stop)))].tolist():
                yield Chunk(low, high, source, owners[owner], number)


def _owner(tensor: Tensor, most: int) -> _Owner | None:
    """Leaves a tensor whose chunks do not add up to it to `place`, which says what is wrong."""
    array = tensor.array
    if type(array) is not Chunked or tensor.replicas or not tensor.is_stored or len(array.starts) < 2:
        return None
    if array.containers.lengths[array.first : array.first + len(array.starts)].max() > most:
        return None
    sizes = array.stops - array.starts
    fits = ((array.starts >= 0) & (sizes >= 0) & (array.stops <= array.shape)).all()
    is_whole = fits and sizes.prod(axis=1, dtype=float).sum() == array.size
    return _Owner(tensor, array, Tile(array.box.start, array), sizes) if is_whole else None


def _by_source(
    index: Containers, owners: Sequence[_Owner]
) -> Iterator[tuple[Source, tuple[Sequence[_Owner], NDArray[np.int64]]]]:
    """Yields each file's rows by offset: a chunk's start, its stop, its owner, and its number in that."""
    filled = [np.flatnonzero(owner.sizes.all(axis=1)) for owner in owners]
    numbers, whose = np.concatenate(filled), np.repeat(np.arange(len(owners)), list(map(len, filled)))
    at = np.array([owner.array.first for owner in owners])[whose] + numbers
    files, starts = index.files[at], index.offsets[at]
    order = np.lexsort((starts, files))
    rows = np.column_stack((starts, starts + index.lengths[at], whose, numbers))[order]
    present, firsts = np.unique(files[order], return_index=True)
    for file, own in zip(present.tolist(), np.split(rows, firsts)[1:], strict=True):
        yield index.sources[file], (owners, own)

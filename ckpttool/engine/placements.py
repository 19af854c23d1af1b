"""Finds where every stored copy of every tensor lies, and which tensors lie in given bytes."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ckpttool.containers.compressed import stored_record
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.core.arrays.boxes import Box, bands, is_row_major, span
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import Array, Computed, Piece, Stored, Unopened, Watched, files_of
from ckpttool.core.arrays.records import Record
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Tensor
from ckpttool.engine.batches import Screened


class Placement(NamedTuple):
    tensor: Tensor
    copy: Tile
    """The tensor's own array, or one of its replicas."""
    piece: Piece
    """With its box in the tensor's coordinates."""
    is_replica: bool

    @property
    def file(self) -> str | None:
        if isinstance(self.piece.origin, Record):
            return self.piece.origin.source.path
        return next(iter(files_of(self.copy.array, self.piece.box.relative_to(self.copy.start))), None)

    @property
    def dense_record(self) -> Record | None:
        """Returns the record, if the elements lie in it in their own order. One that is unopened counts as such."""
        box, origin, _, strides = self.piece
        return origin if isinstance(origin, Record) and is_row_major(box.shape, strides) else None

    def bands(self, most_bytes: int) -> Iterator[Box]:
        return bands(self.piece.box, most_bytes // self.tensor.dtype.itemsize)

    def opened(self, content: memoryview | None = None) -> Placement:
        """Returns a placement on a record in place of one on its container, whose bytes the caller may have."""
        box, container, offset, strides = self.piece
        if not isinstance(container, Unopened):
            return self
        try:
            array = container.open(content)
        except DamagedError as error:
            raise DamagedError(*(replace(f, tensors=(self.tensor.key,)) for f in error.findings)) from error
        stored = array.data if isinstance(array, TorchTensor) else array
        if not (isinstance(stored, Stored) and is_row_major(stored.shape, stored.strides)):
            # To the views above it, an array in another order looks like a computed one.
            return self._replace(piece=Piece(box, Watched(array.dtype, lambda values: None, array), offset, strides))
        return Placement(
            self.tensor, self.copy, Piece(box, stored.record, stored.offset + offset, strides), self.is_replica
        )


class Band(NamedTuple):
    """A band has elements of one stored copy of a tensor. `values` is flat, and valid only while it is observed."""

    placement: Placement
    box: Box
    values: Values
    partner: Values | None = None
    """The same box of the tensor that this one is paired with, if the scan has read that along."""
    screened: Screened = Screened()


Observer = Callable[[Band], None]


def place(tensors: Iterable[Tensor], replicas_only: bool = False) -> tuple[list[Placement], list[Finding]]:
    """Locates all stored bytes. A tensor that cannot be located whole gives findings, and no placements."""
    placements: list[Placement] = []
    findings: list[Finding] = []
    for tensor in tensors:
        if type(array := tensor.array) is Stored and not (tensor.replicas or replicas_only):  # the usual case, in short
            if tensor.is_stored and (box := array.box).size:
                piece = Piece(box, array.record, array.offset, array.strides)
                placements.append(Placement(tensor, Tile(box.start, array), piece, False))
            continue
        copies = [(tile, True) for tile in tensor.replicas]
        if tensor.is_stored and not replicas_only:
            copies.insert(0, (Tile(tensor.array.box.start, tensor.array), False))
        try:
            placements += [
                Placement(
                    tensor, tile, piece.placed(piece.box.shifted(tile.start)) if is_replica else piece, is_replica
                )
                for tile, is_replica in copies
                if tile.array.size
                for piece in tile.array.pieces(tile.array.box)
            ]
        except DamagedError as error:
            findings += (replace(finding, tensors=(tensor.key,)) for finding in error.findings)
    return placements, findings


class ByteMap:
    """A byte map tells which tensors lie in which bytes."""

    def __init__(self, placements: Iterable[Placement]) -> None:
        self._placements = placements

    @cached_property
    def _extents(self) -> dict[str, list[tuple[int, int, Placement]]]:
        return collected((path, (start, stop, own)) for own in self._placements for path, start, stop in _ranges(own))

    def tensors_in(self, path: str, start: int = 0, stop: float = float("inf")) -> tuple[str, ...]:
        near = (own for low, high, own in self._extents.get(path, ()) if low < stop and start < high)
        opened = ((own.tensor.key, _ranges(_opened_if_sound(own))) for own in near)
        in_file = sorted((low, high, key) for key, ranges in opened for file, low, high in ranges if file == path)
        return tuple(dict.fromkeys(key for low, high, key in in_file if low < stop and start < high))


def _ranges(placement: Placement) -> Iterator[tuple[str, int, int]]:
    return (
        (record.source.path, start, stop) for record, start, stop in extents(placement.piece, placement.tensor.array)
    )


def _opened_if_sound(placement: Placement) -> Placement:
    try:
        return placement.opened()
    except DamagedError:
        return placement


def extents(piece: Piece, array: Array) -> Iterator[tuple[Record, int, int]]:
    """Yields the records that a piece is read from, each with the range of its file that is needed."""
    origin, length = piece.origin, span(piece.box.shape, piece.strides)
    if isinstance(origin, Computed):
        for parent in origin.inputs:
            for part, box in parent.runs(piece.offset, piece.offset + length):
                for inner in part.pieces(box):
                    yield from extents(inner, part)
    elif isinstance(origin, Unopened):
        yield origin, origin.offset, origin.offset + origin.length
    elif (packed := stored_record(origin)) is not origin:
        yield packed._replace(crc=origin.crc), packed.offset, packed.offset + packed.length
    else:
        start = origin.offset + piece.offset * array.dtype.itemsize
        yield origin, start, start + length * array.dtype.itemsize

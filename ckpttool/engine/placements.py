"""Finds where every stored copy of every tensor lies, and which tensors lie in given bytes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

from ckpttool.containers.compressed import stored_record
from ckpttool.core.arrays.boxes import span
from ckpttool.core.arrays.lazy import Array, Computed, Piece, files_of
from ckpttool.core.arrays.records import Record
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Tensor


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


def place(tensors: Iterable[Tensor], replicas_only: bool = False) -> tuple[list[Placement], list[Finding]]:
    """Locates all stored bytes. A tensor that cannot be located whole gives findings, and no placements."""
    placements: list[Placement] = []
    findings: list[Finding] = []
    for tensor in tensors:
        copies = [(tile, True) for tile in tensor.replicas]
        if tensor.is_stored and not replicas_only:
            copies.insert(0, (Tile(tensor.array.box.start, tensor.array), False))
        try:
            placements += [
                Placement(tensor, tile, piece.placed(piece.box.shifted(tile.start)), is_replica)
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
    def _extents(self) -> dict[str, list[tuple[int, int, str]]]:
        found = ((extent, p.tensor) for p in self._placements for extent in extents(p.piece, p.tensor.array))
        return collected((record.source.path, (start, stop, tensor.key)) for (record, start, stop), tensor in found)

    def tensors_in(self, path: str, start: int = 0, stop: float = float("inf")) -> tuple[str, ...]:
        in_file = sorted(self._extents.get(path, ()))
        return tuple(dict.fromkeys(key for low, high, key in in_file if low < stop and start < high))


def extents(piece: Piece, array: Array) -> Iterator[tuple[Record, int, int]]:
    """Yields the records that a piece is read from, each with the range of its file that is needed."""
    origin, length = piece.origin, span(piece.box.shape, piece.strides)
    if isinstance(origin, Computed):
        for parent in origin.inputs:
            for part, box in parent.runs(piece.offset, piece.offset + length):
                for inner in part.pieces(box):
                    yield from extents(inner, part)
    elif (packed := stored_record(origin)) is not origin:
        yield packed._replace(crc=origin.crc), packed.offset, packed.offset + packed.length
    else:
        start = origin.offset + piece.offset * array.dtype.itemsize
        yield origin, start, start + length * array.dtype.itemsize

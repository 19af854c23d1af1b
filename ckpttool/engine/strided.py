"""Cuts a strided piece into parts that are each worth one read."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from ckpttool.core.arrays.boxes import span
from ckpttool.core.arrays.lazy import Piece
from ckpttool.core.arrays.records import Record
from ckpttool.storage.urls import is_url

_WORTH_SKIPPING = 256 << 10
"""A gap between rows that takes longer to read than one more call does. In an object store, only a window does."""
Border = Callable[[int], int]
"""Returns the first border after a byte."""


def multiples_of(size: int) -> Border:
    return lambda at: at - at % size + size


def is_sparse(piece: Piece) -> bool:
    """Tells whether much that lies between a piece's elements is another's, as after a column split."""
    return 4 * piece.box.size < 3 * span(piece.box.shape, piece.strides)


def readable_parts(piece: Piece, itemsize: int, window: int, next_border: Border | None = None) -> Iterator[Piece]:
    """Yields parts that each lie densely within `window` bytes, or else between two borders."""
    box, strides = piece.box, piece.strides
    axes = [axis for axis, size in enumerate(box.shape) if size > 1]
    if not axes:
        yield piece
        return
    axis = max(axes, key=strides.__getitem__)
    length, stride = span(box.shape, strides) * itemsize, strides[axis] * itemsize
    row = length - (box.shape[axis] - 1) * stride
    is_distant = isinstance(piece.origin, Record) and is_url(piece.origin.source.path)
    skips = stride - row > (window if is_distant else _WORTH_SKIPPING)
    done = 0
    while done < box.shape[axis]:
        at = piece.offset * itemsize + done * stride
        room = next_border(at) - at if next_border else window
        fitting = 0 if skips or row > room else (room - row) // stride + 1 if stride else box.shape[axis]
        first, count = box.start[axis] + done, min(max(1, fitting), box.shape[axis] - done)
        part = piece.narrowed(box.along(axis, first, first + count))
        # A single row may have gaps of its own.
        yield from [part] if fitting and count > 1 else readable_parts(part, itemsize, window, next_border)
        done += count

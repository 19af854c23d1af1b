"""Reads small things while indexing: counters, and samples that settle a choice."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from contextvars import ContextVar
from typing import Any

import numpy as np

from ckpttool.containers.compressed import preview_of
from ckpttool.containers.pickle.numpy_numbers import unboxed
from ckpttool.containers.torch.read import checksum_finding
from ckpttool.core.arrays.boxes import Box, bands
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import Array, Piece
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import DamagedError
from ckpttool.engine.gather import WINDOW, Gatherer

COMPARER: ContextVar[Callable[[Array, Array], bool] | None] = ContextVar("comparer", default=None)
"""Does the work of `same_bits`, where ranks that all ask the same can share it."""
SAMPLER: ContextVar[Callable[[Array, int], Values] | None] = ContextVar("sampler", default=None)
"""Does that of `sample`."""


def fetch(array: Array, box: Box | None = None) -> Values:
    """Returns the values of a box. Only the records that it covers whole are checked against their CRC."""
    box = array.box if box is None else box
    gatherer, out = Gatherer(), np.empty(box.shape, array.dtype.numpy)
    gatherer.fill(array, box, out)
    if bad := gatherer.ledger.mismatches():
        raise DamagedError(*map(checksum_finding, bad))
    return out


def sample(array: Array, count: int = 256) -> Values:
    """Returns up to `count` elements from the start, the middle and the end. Damage in them is left for the checks."""
    return (SAMPLER.get() or sample_alone)(array, count)


def sample_alone(array: Array, count: int) -> Values:
    run = count // 3
    runs = [(0, array.size)] if array.size <= count else [((array.size - run) * i // 2, run) for i in range(3)]
    gatherer, parts = Gatherer(summing=False), [np.empty(length, array.dtype.numpy) for _, length in runs]
    for (start, _), part in zip(runs, parts, strict=True):
        gatherer.fill_range(array, start, part)
    return np.concatenate(parts)


def same_bits(first: Array, second: Array) -> bool:
    """Streams both, and stops at the first difference."""
    if (first.dtype, first.shape) != (second.dtype, second.shape):
        return False
    if first.size and (comparer := COMPARER.get()):
        return comparer(first, second)
    return same_in(first, second, bands(first.box, WINDOW // first.dtype.itemsize))


def same_checksums(first: Iterable[Piece], second: Iterable[Piece]) -> bool:
    """Tells whether both lie alike in records with equal CRCs. They are then equal, unless a record fails its CRC.

    Compressed chunks need not be decoded for that, if they were located `in_one_pass`.
    """

    def mark(origin: object) -> object:
        if preview := preview_of(origin):
            return preview.mark or object()
        return (origin.length, origin.crc) if isinstance(origin, Record) and origin.crc else object()

    def marks(pieces: Iterable[Piece]) -> dict[Box, object]:
        return {box: (mark(origin), *window) for box, origin, *window in pieces}

    return marks(first) == marks(second)


def same_in(first: Array, second: Array, boxes: Iterable[Box]) -> bool:
    gatherer = Gatherer(summing=False)
    for box in boxes:
        with gatherer.values(first, box) as a, gatherer.values(second, box) as b:
            if len(gatherer.kernels.differing_bits(a, b)):
                return False
    return True


def number(value: Any) -> Any:
    """Returns a counter as a Python number, whether it was saved as one, as NumPy's, or as a tensor of one element."""
    return fetch(value).item() if isinstance(value, Array) and value.size == 1 else unboxed(value)

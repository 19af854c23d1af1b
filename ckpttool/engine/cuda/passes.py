"""Defines the passes over a slab, and implements them in plain torch. `fused/` has one Triton kernel for each.

A pass gets the slab on the device and a table with a row for each run of values. It returns float64 partial results as
`[row, part, column]`, which the host joins. None of them depends on the number of parts.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32
from ckpttool.core.arrays.formulas import Relation
from ckpttool.engine.cuda import jobs
from ckpttool.engine.cuda.jobs import TYPES, Formula, typed
from ckpttool.engine.kernels import LANES

KINDS = {dtype.numpy: TYPES.index(dtype.name) for dtype in (FLOAT32, BFLOAT16, FLOAT16)}
"""The types that a device is asked about, and their numbers in the table."""


class Row(NamedTuple):
    """Offsets are in bytes. All fields are exact in float64, which is how the table travels."""

    size: int
    offset: int
    kind: int
    other_offset: int = 0
    other_kind: int = 0
    relation: int = Relation.NONE
    first: float = 0.0
    """The square of a bound's limit, or the absolute tolerance."""
    second: float = 0.0
    """The relative tolerance."""


class Pass(NamedTuple):
    run: Callable[[Any, Any, Sequence[Row]], Any]
    """Gets the slab, the table on the device, and the same rows on the host."""
    parts: int
    columns: int


class Passes(NamedTuple):
    screen: Pass
    """The bits of the largest positive and negative magnitude, and whether the relation may be broken."""
    sums: Pass
    """The minimum, the maximum, the number of zeros, and then the sum of the squares in each of the part's lanes."""
    deviation: Pass
    """How many differ, the largest difference, the largest relative one, and whether any value is not finite."""
    mean: Formula
    merge: Formula
    fp8: Formula
    mxfp4: Formula


def _pair(slab: Any, row: Row) -> tuple[Any, Any]:
    return typed(slab, row.offset, row.kind, row.size), typed(slab, row.other_offset, row.other_kind, row.size)


def _bits(values: Any) -> Any:
    return values.view(torch.int32 if values.dtype is torch.float32 else torch.int16)


def _in_a_row(*numbers: Any) -> Any:
    return torch.stack([number.double() for number in numbers])


def _screen(slab: Any, row: Row) -> Any:
    bits = _bits(typed(slab, row.offset, row.kind, row.size))
    if row.relation == Relation.NONE:
        broken = bits.new_zeros(())
    else:
        own, theirs = _pair(slab, row)
        if row.relation == Relation.BOUNDS:
            broken = (theirs.float() * theirs.float() / own.float() > row.first).any()
        else:
            broken = (_bits(own.to(theirs.dtype)) != _bits(theirs)).any()
    return _in_a_row(bits.max(), (bits ^ torch.iinfo(bits.dtype).min).max(), broken)


def _sums(slab: Any, row: Row) -> Any:
    wide = typed(slab, row.offset, row.kind, row.size).double()
    squares = torch.nn.functional.pad(wide * wide, (0, -row.size % LANES)).view(-1, LANES)
    # A running sum down the columns has the host's order, which `sum` does not promise.
    return torch.cat([_in_a_row(wide.min(), wide.max(), (wide == 0).sum()), squares.cumsum(0)[-1]])


def _deviation(slab: Any, row: Row) -> Any:
    own, theirs = _pair(slab, row)
    gap, size = (own.double() - theirs.double()).abs(), theirs.double().abs()
    differs = _bits(own) != _bits(theirs) if row.relation == Relation.SAME_BITS else gap > size * row.second + row.first
    return _in_a_row(differs.sum(), gap.max(), (gap / size).masked_fill(gap == 0, 0).max(), ~gap.isfinite().all())


def _row_by_row(function: Callable[[Any, Row], Any], columns: int) -> Pass:
    return Pass(lambda slab, table, rows: torch.stack([function(slab, row) for row in rows]), 1, columns)


PLAIN = Passes(
    _row_by_row(_screen, 3),
    _row_by_row(_sums, 3 + LANES),
    _row_by_row(_deviation, 4),
    jobs.mean,
    jobs.merge,
    jobs.fp8,
    jobs.mxfp4,
)

"""Implements each pass of `passes.py` as one Triton kernel, which is launched once for a slab.

A program takes one part of one row of the table. Values are loaded as bits, so one kernel serves all three types.
Triton reads annotations as its own, so the kernels have none.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
import triton.language as tl

from ckpttool.core.arrays.formulas import Relation
from ckpttool.engine.cuda.passes import Pass, Passes, Row
from ckpttool.engine.kernels import LANES

OPTIONS = {"enable_fp_fusion": False}
"""A fused multiply-add rounds once, where the host rounds twice."""
_PARTS, _FIELDS = tl.constexpr(8), tl.constexpr(len(Row._fields))
_BLOCK, _LANES, _OWN_LANES = tl.constexpr(1024), tl.constexpr(LANES), tl.constexpr(LANES // _PARTS.value)
_FLOAT32, _BFLOAT16 = tl.constexpr(0), tl.constexpr(1)
_NONE, _SAME_BITS, _ROUNDS_TO, _BOUNDS = (tl.constexpr(relation.value) for relation in Relation)


@triton.jit
def _field(table, index):
    return tl.load(table + tl.program_id(0) * _FIELDS + index)


@triton.jit
def _whole(table, index):
    return _field(table, index).to(tl.int32)


@triton.jit
def _load(slab, offset, kind, at, size):
    """Returns the bits as signed 32-bit integers, and zeros beyond the end."""
    if kind == _FLOAT32:
        bits = tl.load((slab + offset).to(tl.pointer_type(tl.int32)) + at, at < size, 0)
    else:
        bits = tl.load((slab + offset).to(tl.pointer_type(tl.int16)) + at, at < size, 0).to(tl.int32)
    return bits


@triton.jit
def _widened(bits, kind):
    if kind == _FLOAT32:
        values = bits.to(tl.float32, bitcast=True)
    elif kind == _BFLOAT16:
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def _rounded(values, kind):
    """Returns the bits of float32 values in a type, as `_load` would. Those of a NaN mean nothing."""
    bits = values.to(tl.int32, bitcast=True)
    if kind == _FLOAT32:
        rounded = bits
    elif kind == _BFLOAT16:
        rounded = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    else:
        rounded = values.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return rounded


@triton.jit
def _results(out, columns):
    return out + (tl.program_id(0) * _PARTS + tl.program_id(1)) * columns


@triton.jit
def screen(slab, table, out):
    size, offset, kind = _whole(table, 0), _whole(table, 1), _whole(table, 2)
    other_offset, other_kind, relation = _whole(table, 3), _whole(table, 4), _whole(table, 5)
    limit = _field(table, 6).to(tl.float32)
    sign = tl.where(kind == _FLOAT32, -0x8000_0000, -0x8000).to(tl.int32)
    positive, negative = tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.int32)
    broken = tl.zeros([_BLOCK], tl.int32)
    for start in range(tl.program_id(1) * _BLOCK, size, _PARTS * _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        bits = _load(slab, offset, kind, at, size)
        positive, negative = tl.maximum(positive, bits), tl.maximum(negative, bits ^ sign)
        if relation != _NONE:
            theirs, own = _load(slab, other_offset, other_kind, at, size), _widened(bits, kind)
            if relation == _SAME_BITS:
                wrong = bits != theirs
            elif relation == _ROUNDS_TO:
                wrong = (_rounded(own, other_kind) != theirs) | (own != own)
            else:
                mean = _widened(theirs, other_kind)
                wrong = tl.div_rn(mean * mean, own) > limit
            broken |= wrong.to(tl.int32)
    results = _results(out, 3)
    tl.store(results, tl.max(positive).to(tl.float64))
    tl.store(results + 1, tl.max(negative).to(tl.float64))
    tl.store(results + 2, tl.max(broken).to(tl.float64))


@triton.jit
def sums(slab, table, out):
    size, offset, kind = _whole(table, 0), _whole(table, 1), _whole(table, 2)
    lanes = tl.arange(0, _OWN_LANES)
    low, high = tl.full([_OWN_LANES], float("inf"), tl.float64), tl.full([_OWN_LANES], float("-inf"), tl.float64)
    zeros, squares = tl.zeros([_OWN_LANES], tl.int32), tl.zeros([_OWN_LANES], tl.float64)
    for start in range(tl.program_id(1) * _OWN_LANES, size, _LANES):
        at = start + lanes
        wide = _widened(_load(slab, offset, kind, at, size), kind).to(tl.float64)
        low, high = tl.where((at < size) & (wide < low), wide, low), tl.where((at < size) & (wide > high), wide, high)
        zeros += ((at < size) & (wide == 0)).to(tl.int32)
        squares += wide * wide
    results = _results(out, 3 + _OWN_LANES)
    tl.store(results, tl.min(low))
    tl.store(results + 1, tl.max(high))
    tl.store(results + 2, tl.sum(zeros).to(tl.float64))
    tl.store(results + 3 + lanes, squares)


@triton.jit
def deviation(slab, table, out):
    size, offset, kind = _whole(table, 0), _whole(table, 1), _whole(table, 2)
    other_offset, other_kind, relation = _whole(table, 3), _whole(table, 4), _whole(table, 5)
    atol, rtol = _field(table, 6), _field(table, 7)
    differing, odd = tl.zeros([_BLOCK], tl.int32), tl.zeros([_BLOCK], tl.int32)
    largest, relative = tl.zeros([_BLOCK], tl.float64), tl.zeros([_BLOCK], tl.float64)
    for start in range(tl.program_id(1) * _BLOCK, size, _PARTS * _BLOCK):
        at = start + tl.arange(0, _BLOCK)
        bits, other_bits = _load(slab, offset, kind, at, size), _load(slab, other_offset, other_kind, at, size)
        theirs = _widened(other_bits, other_kind).to(tl.float64)
        gap = tl.abs(_widened(bits, kind).to(tl.float64) - theirs)
        differs = tl.where(relation == _SAME_BITS, bits != other_bits, gap > tl.abs(theirs) * rtol + atol)
        differing += differs.to(tl.int32)
        odd |= ((gap != gap) | (gap == float("inf"))).to(tl.int32)
        largest, relative = tl.maximum(largest, gap), tl.maximum(relative, tl.where(gap > 0, gap / tl.abs(theirs), 0.0))
    results = _results(out, 4)
    tl.store(results, tl.sum(differing).to(tl.float64))
    tl.store(results + 1, tl.max(largest))
    tl.store(results + 2, tl.max(relative))
    tl.store(results + 3, tl.max(odd).to(tl.float64))


def _launched(kernel: Any, columns: int) -> Pass:
    def run(slab: Any, table: Any, rows: Sequence[Row]) -> Any:
        out = slab.new_empty((len(rows), _PARTS.value, columns), dtype=torch.float64)
        kernel[len(rows), _PARTS.value](slab, table, out, **OPTIONS)
        return out

    return Pass(run, _PARTS.value, columns)


FUSED = Passes(_launched(screen, 3), _launched(sums, 3 + _OWN_LANES.value), _launched(deviation, 4))

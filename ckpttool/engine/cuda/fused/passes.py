"""Implements the passes. A program takes one part of one row of the table."""

import triton
import triton.language as tl

from ckpttool.core.arrays.formulas import Relation
from ckpttool.engine.cuda.fused.bits import BLOCK, FLOAT32, load, rounded, widened
from ckpttool.engine.cuda.passes import Row
from ckpttool.engine.kernels import LANES

PARTS, _FIELDS = tl.constexpr(8), tl.constexpr(len(Row._fields))
_LANES, OWN_LANES = tl.constexpr(LANES), tl.constexpr(LANES // PARTS.value)
_NONE, _SAME_BITS, _ROUNDS_TO, _BOUNDS = (tl.constexpr(relation.value) for relation in Relation)


@triton.jit
def _field(table, index):
    return tl.load(table + tl.program_id(0) * _FIELDS + index)


@triton.jit
def _whole(table, index):
    return _field(table, index).to(tl.int32)


@triton.jit
def _results(out, columns):
    return out + (tl.program_id(0) * PARTS + tl.program_id(1)) * columns


@triton.jit
def screen(slab, table, out):
    size, offset, kind = _whole(table, 0), _whole(table, 1), _whole(table, 2)
    other_offset, other_kind, relation = _whole(table, 3), _whole(table, 4), _whole(table, 5)
    limit = _field(table, 6).to(tl.float32)
    sign = tl.where(kind == FLOAT32, -0x8000_0000, -0x8000).to(tl.int32)
    positive, negative = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    broken = tl.zeros([BLOCK], tl.int32)
    for start in range(tl.program_id(1) * BLOCK, size, PARTS * BLOCK):
        at = start + tl.arange(0, BLOCK)
        bits = load(slab, offset, kind, at, size)
        positive, negative = tl.maximum(positive, bits), tl.maximum(negative, bits ^ sign)
        if relation != _NONE:
            theirs, own = load(slab, other_offset, other_kind, at, size), widened(bits, kind)
            if relation == _BOUNDS:
                mean = widened(theirs, other_kind)
                wrong = tl.div_rn(mean * mean, own) > limit
            else:
                wrong = (rounded(own, other_kind) != theirs) | (own != own)
            broken |= wrong.to(tl.int32)
    results = _results(out, 3)
    tl.store(results, tl.max(positive).to(tl.float64))
    tl.store(results + 1, tl.max(negative).to(tl.float64))
    tl.store(results + 2, tl.max(broken).to(tl.float64))


@triton.jit
def sums(slab, table, out):
    size, offset, kind = _whole(table, 0), _whole(table, 1), _whole(table, 2)
    lanes = tl.arange(0, OWN_LANES)
    low, high = tl.full([OWN_LANES], float("inf"), tl.float64), tl.full([OWN_LANES], float("-inf"), tl.float64)
    zeros, squares = tl.zeros([OWN_LANES], tl.int32), tl.zeros([OWN_LANES], tl.float64)
    for start in range(tl.program_id(1) * OWN_LANES, size, _LANES):
        at = start + lanes
        wide = widened(load(slab, offset, kind, at, size), kind).to(tl.float64)
        low, high = tl.where((at < size) & (wide < low), wide, low), tl.where((at < size) & (wide > high), wide, high)
        zeros += ((at < size) & (wide == 0)).to(tl.int32)
        squares += wide * wide
    results = _results(out, 3 + OWN_LANES)
    tl.store(results, tl.min(low))
    tl.store(results + 1, tl.max(high))
    tl.store(results + 2, tl.sum(zeros).to(tl.float64))
    tl.store(results + 3 + lanes, squares)


@triton.jit
def deviation(slab, table, out):
    size, offset, kind = _whole(table, 0), _whole(table, 1), _whole(table, 2)
    other_offset, other_kind, relation = _whole(table, 3), _whole(table, 4), _whole(table, 5)
    atol, rtol = _field(table, 6), _field(table, 7)
    differing, odd = tl.zeros([BLOCK], tl.int32), tl.zeros([BLOCK], tl.int32)
    largest, relative = tl.zeros([BLOCK], tl.float64), tl.zeros([BLOCK], tl.float64)
    for start in range(tl.program_id(1) * BLOCK, size, PARTS * BLOCK):
        at = start + tl.arange(0, BLOCK)
        bits, other_bits = load(slab, offset, kind, at, size), load(slab, other_offset, other_kind, at, size)
        theirs = widened(other_bits, other_kind).to(tl.float64)
        gap = tl.abs(widened(bits, kind).to(tl.float64) - theirs)
        differs = tl.where(relation == _SAME_BITS, bits != other_bits, gap > tl.abs(theirs) * rtol + atol)
        differing += differs.to(tl.int32)
        odd |= ((gap != gap) | (gap == float("inf"))).to(tl.int32)
        largest, relative = tl.maximum(largest, gap), tl.maximum(relative, tl.where(gap > 0, gap / tl.abs(theirs), 0.0))
    results = _results(out, 4)
    tl.store(results, tl.sum(differing).to(tl.float64))
    tl.store(results + 1, tl.max(largest))
    tl.store(results + 2, tl.max(relative))
    tl.store(results + 3, tl.max(odd).to(tl.float64))

"""Implements the formulas. The programs of one job take its blocks in turn, and read it as `Job.record` lays it out."""

import triton
import triton.language as tl

from ckpttool.core.arrays import fp4
from ckpttool.engine.cuda.fused.bits import BLOCK, FLOAT32, FLOAT64, load, rounded, widened

_INFINITY, _MAGNITUDE = tl.constexpr(0x7F80_0000), tl.constexpr(0x7FFF_FFFF)
_GROUP, _GROUPS = tl.constexpr(fp4.GROUP), tl.constexpr(128)


@triton.jit
def _job(slab, table, out):
    """Returns the size, the place and the type of the result, the operands, and the formula's numbers."""
    job = (slab + _whole(table, tl.program_id(0))).to(tl.pointer_type(tl.float64))
    return _whole(job, 0), out + _whole(job, 1), _whole(job, 2), job + 4, job + 4 + 3 * _whole(job, 3)


@triton.jit
def _whole(numbers, index):
    return tl.load(numbers + index).to(tl.int32)


@triton.jit
def _values(slab, operand, at, size):
    kind = _whole(operand, 1)
    return widened(load(slab, _whole(operand, 0), kind, at, size), kind)


@triton.jit
def _magnitudes(values):
    return values.to(tl.int32, bitcast=True) & _MAGNITUDE


@triton.jit
def _store(target, kind, at, size, values):
    """Rounds and stores float32 values, and returns where they are not finite, before or after."""
    bits = rounded(values, kind)
    if kind == FLOAT32:
        tl.store(target.to(tl.pointer_type(tl.int32)) + at, bits, at < size)
    else:
        tl.store(target.to(tl.pointer_type(tl.int16)) + at, bits.to(tl.int16), at < size)
    return tl.maximum(_magnitudes(values), _magnitudes(widened(bits, kind))) >= _INFINITY


@triton.jit
def _report(finite, odd):
    if tl.max(odd) != 0:
        tl.store(finite + tl.program_id(0), 0)


@triton.jit
def _term(slab, operand, at, size):
    if _whole(operand, 1) == FLOAT64:
        wide = tl.load((slab + _whole(operand, 0)).to(tl.pointer_type(tl.float64)) + at, at < size, 0.0)
    else:
        wide = _values(slab, operand, at, size).to(tl.float64)
    return wide * tl.load(operand + 2)


@triton.jit
def mean(slab, table, out, finite):
    size, target, kind, operands, numbers = _job(slab, table, out)
    odd = tl.zeros([BLOCK], tl.int32)
    for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        total = _term(slab, operands, at, size)  # the host starts from -0.0, which Triton would turn into 0.0
        for index in range(1, _whole(operands, -1)):
            total += _term(slab, operands + 3 * index, at, size)
        total /= tl.load(numbers)
        if kind == FLOAT64:
            tl.store(target.to(tl.pointer_type(tl.float64)) + at, total, at < size)
            is_odd = (total != total) | (tl.abs(total) == float("inf"))
        else:
            is_odd = _store(target, kind, at, size, total.to(tl.float32))
        odd |= (is_odd & (at < size)).to(tl.int32)
    _report(finite, odd)


@triton.jit
def merge(slab, table, out, finite):
    size, target, kind, operands, _ = _job(slab, table, out)
    scale, odd = tl.load(operands + 5).to(tl.float32), tl.zeros([BLOCK], tl.int32)
    for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        total = _values(slab, operands, at, size) + _values(slab, operands + 3, at, size) * scale
        odd |= (_store(target, kind, at, size, total) & (at < size)).to(tl.int32)
    _report(finite, odd)


@triton.jit
def fp8(slab, table, out, finite):
    """Rounds in integers, since Triton's casts to FP8 differ between GPUs and lack two of the types."""
    size, target, _, operands, numbers = _job(slab, table, out)
    columns, cells_in_a_row = _whole(numbers, 0), _whole(numbers, 1)
    height, above, width, before = _whole(numbers, 2), _whole(numbers, 3), _whole(numbers, 4), _whole(numbers, 5)
    top, digits, bias = _magnitudes(tl.load(numbers + 6).to(tl.float32)), _whole(numbers, 7), _whole(numbers, 8)
    has_negative_zero = _whole(numbers, 9) != 0
    grid, odd = (slab + _whole(operands, 3)).to(tl.pointer_type(tl.float32)), tl.zeros([BLOCK], tl.int32)
    for start in range(tl.program_id(1) * BLOCK, size, tl.num_programs(1) * BLOCK):
        at = start + tl.arange(0, BLOCK)
        cells = (at // columns + above) // height * cells_in_a_row + (at % columns + before) // width
        values, scales = _values(slab, operands, at, size), tl.load(grid + cells, at < size, 1.0)
        values = tl.where(scales != 0, tl.div_rn(values, scales), values)
        odd |= (_magnitudes(values) > _INFINITY).to(tl.int32)
        bits = tl.minimum(_magnitudes(values), top)
        too_small_by = tl.maximum(128 - bias - (bits >> 23), 0)
        bits -= (127 - bias - too_small_by) << 23
        dropped = tl.minimum(23 - digits + too_small_by, 25)
        codes = (bits + (1 << (dropped - 1)) - 1 + ((bits >> dropped) & 1)) >> dropped
        is_negative = (values.to(tl.int32, bitcast=True) < 0) & ((codes != 0) | has_negative_zero)
        tl.store(target + at, tl.where(is_negative, codes | 0x80, codes).to(tl.uint8), at < size)
    _report(finite, odd)


@triton.jit
def mxfp4(slab, table, out, finite):
    """A lane takes one group. Its values lie in one column, so that neighbouring lanes read neighbouring values."""
    size, target, _, operands, numbers = _job(slab, table, out)
    count, columns, odd = size // (_GROUP // 2), _whole(numbers, 0), tl.zeros([_GROUPS], tl.int32)
    for start in range(tl.program_id(1) * _GROUPS, count, tl.num_programs(1) * _GROUPS):
        at = start + tl.arange(0, _GROUPS)
        first, largest = at // columns * columns * _GROUP + at % columns, tl.zeros([_GROUPS], tl.int32)
        for index in range(_GROUP):
            largest = tl.maximum(largest, _magnitudes(_values(slab, operands, first + index * columns, 2 * size)))
        odd |= (largest >= _INFINITY).to(tl.int32)
        exponent = tl.maximum((largest >> 23) - 129 + ((largest & 0x7F_FFFF) > 0x40_0000).to(tl.int32), -127)
        scale = ((127 - exponent) << 23).to(tl.float32, bitcast=True)
        codes = target + (at % columns * (count // columns) + at // columns) * (_GROUP // 2)
        for index in range(_GROUP // 2):
            low = _fp4(_values(slab, operands, first + 2 * index * columns, 2 * size), scale)
            high = _fp4(_values(slab, operands, first + (2 * index + 1) * columns, 2 * size), scale)
            tl.store(codes + index, (low | high << 4).to(tl.uint8), at < count)
    _report(finite, odd)


@triton.jit
def _fp4(values, scale):
    """Counts the midpoints that a value has passed. On one, it goes to the even code."""
    x = tl.abs(values) * scale
    code = (x > 0.25).to(tl.int32) + (x >= 0.75).to(tl.int32) + (x > 1.25).to(tl.int32) + (x >= 1.75).to(tl.int32)
    code += (x > 2.5).to(tl.int32) + (x >= 3.5).to(tl.int32) + (x > 5.0).to(tl.int32)
    return code | (values.to(tl.int32, bitcast=True) >> 28) & 8

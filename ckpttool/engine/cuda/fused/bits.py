"""Loads and converts values as bits, so that one kernel serves every type."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(1024)
FLOAT32, BFLOAT16, FLOAT64 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(3)


@triton.jit
def load(slab, offset, kind, at, size):
    """Returns the bits as signed 32-bit integers, and zeros beyond the end."""
    if kind == FLOAT32:
        bits = tl.load((slab + offset).to(tl.pointer_type(tl.int32)) + at, at < size, 0)
    else:
        bits = tl.load((slab + offset).to(tl.pointer_type(tl.int16)) + at, at < size, 0).to(tl.int32)
    return bits


@triton.jit
def widened(bits, kind):
    if kind == FLOAT32:
        values = bits.to(tl.float32, bitcast=True)
    elif kind == BFLOAT16:
        values = (bits << 16).to(tl.float32, bitcast=True)
    else:
        values = bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    return values


@triton.jit
def rounded(values, kind):
    """Returns the bits of float32 values in a type, as `load` would. Those of a NaN mean nothing."""
    bits = values.to(tl.int32, bitcast=True)
    if kind == FLOAT32:
        narrow = bits
    elif kind == BFLOAT16:
        narrow = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16
    else:
        narrow = values.to(tl.float16).to(tl.int16, bitcast=True).to(tl.int32)
    return narrow

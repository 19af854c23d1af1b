"""Decodes weights that bitsandbytes stores in 4 bits, as NF4 or FP4.

`W` is one column of codes, two in a byte with the earlier in the high bits. A code is an index into `W.quant_map`, and
`W.absmax` scales each block of the flattened weight. Under double quantisation `W.absmax` has 8-bit codes of the same
kind, to which an offset is added. `W.quant_state.bitsandbytes__nf4` has the shape, the type and the sizes, as JSON.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import partial
from math import prod
from typing import Annotated

import msgspec
import numpy as np

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values, dtype_named
from ckpttool.core.arrays.generated import repeated
from ckpttool.core.arrays.lazy import Array, Computed, Generated, Read, files_of
from ckpttool.core.arrays.reshaping import flatten, reshape
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import fetch

_STATE = re.compile(r"(.+)\.quant_state\.bitsandbytes__(?:nf4|fp4)")
_TABLES = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_LONGEST_STATE = 1 << 16

_Size = Annotated[int, msgspec.Meta(gt=0)]


class _State(msgspec.Struct, frozen=True):
    shape: tuple[_Size, ...]
    dtype: str
    blocksize: _Size
    nested_blocksize: _Size | None = None
    nested_offset: float = 0.0


def has_4_bits(weights: Mapping[str, Tensor]) -> bool:
    return any(map(_STATE.fullmatch, weights))


def decoded(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Returns each packed weight in the type that it had before, as bitsandbytes does, and leaves its tables out."""
    states = {match[1]: weights[match[0]] for match in map(_STATE.fullmatch, weights) if match}
    used = {f"{name}.{table}" for name in states for table in _TABLES} | {state.name for state in states.values()}
    whole = {name: Tensor(Role.MODEL, name, _decoded(name, state, weights)) for name, state in states.items()}
    return {name: whole.get(name, weight) for name, weight in weights.items() if name not in used}


def _decoded(name: str, described: Tensor, weights: Mapping[str, Tensor]) -> Array:
    file = next(iter(files_of(described.array)), None)
    try:
        state = msgspec.json.decode(fetch(described.array, _start_of(described.array)).tobytes(), type=_State)
    except msgspec.DecodeError as error:
        raise damaged(Code.FILE_CORRUPT, f"{described.name} is not readable: {error}", file) from None

    def stored(suffix: str, count: int | None = None) -> Array:
        if (tensor := weights.get(name + suffix)) is None:
            raise damaged(Code.TENSOR_MISSING, f"a 4-bit weight lacks {name}{suffix}", file)
        if count not in (None, tensor.array.size):
            raise damaged(Code.LAYOUT_MISMATCH, f"{tensor.name} has {tensor.array.size} elements, not {count}", file)
        return flatten(tensor.array)

    def scaled(codes: Array, table: Array, scales: Array, block: int, offset: float = 0.0) -> Array:
        kernel = partial(_look_up, fetch(cast(table, FLOAT32)), np.float32(offset) if offset else None)
        return Computed(FLOAT32, kernel, codes, repeated(cast(scales, FLOAT32), (block,), codes.shape))

    size = prod(state.shape)
    packed = stored("", -(-size // (2 * stored("").dtype.itemsize)))
    scales = stored(".absmax", -(-size // state.blocksize))
    if (scales.dtype is UINT8) != bool(block := state.nested_blocksize):
        raise damaged(Code.LAYOUT_MISMATCH, f"{name}.absmax is {scales.dtype}, which its state contradicts", file)
    if block:
        nested = stored(".nested_absmax", -(-scales.size // block))
        scales = scaled(scales, stored(".nested_quant_map", 256), nested, block, state.nested_offset)
    codes = Generated(UINT8, (size,), partial(_unpack, packed), packed)
    values = scaled(codes, stored(".quant_map", 16), scales, state.blocksize)
    return cast(reshape(values, state.shape), dtype_named(state.dtype))


def _start_of(array: Array) -> Box:
    return Box.whole(tuple(min(size, _LONGEST_STATE) if axis == 0 else 1 for axis, size in enumerate(array.shape)))


def _unpack(packed: Array, out: Values, box: Box, read: Read) -> None:
    each = 2 * packed.dtype.itemsize
    first, skipped = divmod(box.start[0], each)
    pairs = read(packed, Box((first,), (-(-(skipped + box.size) // each),))).view(np.uint8)
    out[:] = np.stack([pairs >> 4, pairs & 15], axis=-1).reshape(-1)[skipped : skipped + box.size]


def _look_up(table: Values, offset: np.float32 | None, out: Values, codes: Values, scales: Values) -> None:
    with np.errstate(all="ignore"):
        np.multiply(table.take(codes), scales, out=out)
        if offset is not None:
            out += offset

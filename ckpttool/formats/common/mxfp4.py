"""Decodes and encodes MXFP4 as gpt-oss stores it: 32 values of four bits share a power of two.

Experts that are `[experts, in, out]` in memory become `<name>_blocks` of `[experts, out, in / 32, 16]` bytes, with the
earlier value in the low bits, and `<name>_scales` of `[experts, out, in / 32]` biased exponents.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape, bands
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.lazy import Array, Generated, Read, files_of
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor

BLOCKS, SCALES, GROUP = "_blocks", "_scales", 32
_BIAS, _GROUPS_AT_ONCE = 127, 4096
_MAGNITUDES = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6], np.float32)
_VALUES = np.concatenate([_MAGNITUDES, -_MAGNITUDES])
_PAIRS = np.stack([_VALUES[np.arange(256) & 15], _VALUES[np.arange(256) >> 4]], axis=-1)
_MIDPOINTS = (_MAGNITUDES[:-1] + _MAGNITUDES[1:]) / 2


def packed_in(weights: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, Tensor | None]]:
    """Returns the blocks and the scales of each MXFP4 weight, by the name that it has when it is decoded."""
    blocks = (w for w in weights.values() if w.name.endswith(BLOCKS) and w.dtype is UINT8 and len(w.shape) == 4)
    return {(name := w.name.removesuffix(BLOCKS)): (w, weights.get(name + SCALES)) for w in blocks}


def packing_faults(weights: Mapping[str, Tensor]) -> Iterator[Finding]:
    for blocks, scales in packed_in(weights).values():
        file = next(iter(files_of(blocks.array)), None)
        if scales is None:
            yield Finding(Code.TENSOR_MISSING, "an MXFP4 weight has no scales", file, (blocks.key,))
        elif (*scales.shape, GROUP // 2) != blocks.shape:
            message = f"scales of shape {list(scales.shape)} do not fit MXFP4 blocks of {list(blocks.shape)}"
            yield Finding(Code.LAYOUT_MISMATCH, message, file, (scales.key,))


def decoded_shape(blocks: Array) -> Shape:
    experts, rows, groups, _ = blocks.shape
    return experts, groups * GROUP, rows


def decoded(blocks: Array, scales: Array) -> Array:
    return Generated(FLOAT32, decoded_shape(blocks), partial(_decode, blocks, scales), blocks, scales)


def _decode(blocks: Array, scales: Array, out: Values, box: Box, read: Read) -> None:
    (expert, start, row), (experts, length, rows) = box.start, box.shape
    first = start // GROUP
    groups = Box((expert, row, first), (experts, rows, -(-(start + length) // GROUP) - first))
    pairs = _PAIRS.take(read(blocks, Box((*groups.start, 0), (*groups.shape, GROUP // 2))), axis=0)
    with np.errstate(all="ignore"):
        values = pairs * read(scales, groups).view("float8_e8m0fnu").astype(np.float32)[..., None, None]
    out[...] = values.reshape(experts, rows, -1)[..., start % GROUP :][..., :length].transpose(0, 2, 1)


def encoded(weight: Tensor) -> tuple[Array, Array]:
    """Returns the blocks and the scales. Values that MXFP4 can hold stay as they are."""
    experts, length, rows = weight.shape
    grid = (experts, rows, length // GROUP)
    blocks = Generated(UINT8, (*grid, GROUP // 2), partial(_encode, weight, _codes), weight.array)
    return blocks, Generated(UINT8, grid, partial(_encode, weight, lambda v: _exponents(v) + _BIAS), weight.array)


def _encode(weight: Tensor, encode: Callable[[Values], Values], out: Values, box: Box, read: Read) -> None:
    groups = Box(box.start[:3], box.shape[:3])
    # The source is transposed, so it is read in large parts, and worked on in small ones.
    for part in bands(groups, 32 * _GROUPS_AT_ONCE):
        (expert, row, first), (experts, rows, count) = part.start, part.shape
        values = read(weight.array, Box((expert, first * GROUP, row), (experts, count * GROUP, rows)))
        values = values.transpose(0, 2, 1).reshape(*part.shape, GROUP)
        for band in bands(part, _GROUPS_AT_ONCE):
            wide = values[band.relative_to(part.start).slices].astype(np.float32)
            if not np.isfinite(wide).all():
                raise UsageError(f"{weight.key} has NaN or infinity, which MXFP4 cannot hold")
            out[band.relative_to(groups.start).slices] = encode(wide)[(slice(None),) * 3 + box.slices[3:]]


def _exponents(values: Values) -> Values:
    """Returns for each group the least exponent under which no value is above 6, which is 0.75 * 2**3."""
    fraction, exponent = np.frexp(np.abs(values).max(axis=-1))
    return np.clip(np.where(fraction == 0, -_BIAS, exponent - 3 + (fraction > 0.75)), -_BIAS, _BIAS)


def _codes(values: Values) -> Values:
    """Rounds to the nearest value, and from a midpoint to the even code."""
    scaled = np.abs(values) * np.ldexp(np.float32(1), -_exponents(values))[..., None]
    codes = np.signbit(values).view(np.uint8) << 3
    for code, midpoint in enumerate(_MIDPOINTS):
        codes += scaled >= midpoint if code % 2 else scaled > midpoint
    packed: Values = codes[..., 0::2] | codes[..., 1::2] << 4
    return packed

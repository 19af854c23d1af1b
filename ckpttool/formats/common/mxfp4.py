"""Finds and decodes MXFP4 as gpt-oss stores it: 32 values of four bits share a power of two.

Experts that are `[experts, in, out]` in memory become `<name>_blocks` of `[experts, out, in / 32, 16]` bytes, with the
earlier value in the low bits, and `<name>_scales` of `[experts, out, in / 32]` biased exponents.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.fp4 import GROUP, MAGNITUDES
from ckpttool.core.arrays.lazy import Array, Generated, Read, files_of
from ckpttool.core.arrays.views import permute
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor

BLOCKS, SCALES = "_blocks", "_scales"
_VALUES = np.concatenate([MAGNITUDES, -MAGNITUDES])
_PAIRS = np.stack([_VALUES[np.arange(256) & 15], _VALUES[np.arange(256) >> 4]], axis=-1)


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


def decoded_by_rows(blocks: Array, scales: Array) -> Array:
    """Gives the same values as a view of them in the files' order, for a reader that follows that order."""
    experts, length, rows = decoded_shape(blocks)

    def decode(out: Values, box: Box, read: Read) -> None:
        start, shape = ((own[0], own[2], own[1]) for own in box)
        _decode(blocks, scales, out.transpose(0, 2, 1), Box(start, shape), read)

    return permute(Generated(FLOAT32, (experts, rows, length), decode, blocks, scales), (0, 2, 1))


def _decode(blocks: Array, scales: Array, out: Values, box: Box, read: Read) -> None:
    (expert, start, row), (experts, length, rows) = box.start, box.shape
    first = start // GROUP
    groups = Box((expert, row, first), (experts, rows, -(-(start + length) // GROUP) - first))
    pairs = _PAIRS.take(read(blocks, Box((*groups.start, 0), (*groups.shape, GROUP // 2))), axis=0)
    with np.errstate(all="ignore"):
        values = pairs * read(scales, groups).view("float8_e8m0fnu").astype(np.float32)[..., None, None]
    out[...] = values.reshape(experts, rows, -1)[..., start % GROUP :][..., :length].transpose(0, 2, 1)

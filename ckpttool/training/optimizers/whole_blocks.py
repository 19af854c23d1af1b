"""Traces a view of quantised state back to its codes, which can move bit for bit if each block stays whole."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import lru_cache
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from ckpttool.containers.torch.quantised import Blocks, Dequantised
from ckpttool.core.arrays.boxes import Box, is_row_major, row_major_strides
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.lazy import Array, Piece, Stored, Watched, constant, is_zeros, zeros
from ckpttool.core.arrays.records import Record
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.engine.fetch import fetch


class CutBlockError(Exception):
    """A block of the view would not be one of the source's, so no one scale fits it."""


class _Run(NamedTuple):
    """These are consecutive elements of a view. Without `blocks` they are padding, or else plain values."""

    length: int
    blocks: Blocks | None = None
    start: int = 0
    is_padding: bool = False


def blocks_of(array: Array) -> Blocks | None:
    """Returns the array as codes, or None if no part of it is quantised. Reads only the tables of the codes."""
    runs = list(_runs(array, 0, array.size))
    if (first := next((run.blocks for run in runs if run.blocks), None)) is None:
        return None
    codes, scales, at, block, packed = list[Array](), list[Array](), 0, first.block, first.in_a_byte
    current: tuple[Blocks, int] | None = None  # the source's block that the view's present one is
    for length, blocks, start, is_padding in runs:
        begun = -(-(at + length) // block) - -(-at // block)
        if length % packed or not (blocks or is_padding):
            raise CutBlockError
        if blocks is None:
            codes.append(_zero_codes(first, length // packed))
            scales.append(zeros(first.scales.dtype, (begun,)))
            current = None if begun else current
        else:
            goes_on = at % block == 0 or current == (blocks, start // block)
            if not (goes_on and at % block == start % block and _scheme(blocks) == _scheme(first)):
                raise CutBlockError
            codes.append(narrow(blocks.codes, 0, start // packed, (start + length) // packed))
            scales.append(narrow(blocks.scales, 0, -(-start // block), -(-start // block) + begun))
            current = blocks, (start + length - 1) // block
        at += length
    return replace(first, size=array.size, codes=concatenate(codes), scales=concatenate(scales))


@lru_cache(maxsize=4096)
def _scheme(blocks: Blocks) -> tuple[object, ...]:
    table = blocks.table and fetch(blocks.table).tobytes()
    return blocks.block, blocks.codes.dtype, blocks.scales.dtype, blocks.subclass, table


def _zero_codes(blocks: Blocks, count: int) -> Array:
    """Repeats the code to which the library rounds a zero."""
    if blocks.table is None:
        return zeros(blocks.codes.dtype, (count,))
    code = int(np.abs(fetch(blocks.table)).argmin())
    byte = constant(np.array(code if blocks.in_a_byte == 1 else code << 4 | code, np.uint8))
    assert isinstance(byte, Stored)
    return Stored(byte.dtype, (count,), byte.record, strides=(0,))


def _runs(array: Array, start: int, stop: int) -> Iterator[_Run]:
    for part, box in array.runs(start, stop) if start < stop else ():
        rows = (row for piece in part.pieces(box) for row in _contiguous(piece, box))
        for row in sorted(rows, key=lambda row: row.box.start):
            if isinstance(row.origin, Dequantised):
                yield _Run(row.box.size, row.origin.blocks, row.offset)
            elif isinstance(row.origin, Cast | Watched):
                yield from _runs(row.origin.inputs[0], row.offset, row.offset + row.box.size)
            else:
                yield _Run(row.box.size, is_padding=is_zeros(row))


def _contiguous(piece: Piece, within: Box) -> Iterator[Piece]:
    """Cuts a piece of computed values into parts that are consecutive both in `within` and in their origin."""
    if isinstance(piece.origin, Record) and not is_zeros(piece):
        yield piece
        return
    shape, places = piece.box.shape, row_major_strides(within.shape)

    def is_one_run(axis: int) -> bool:
        in_order = is_zeros(piece) or is_row_major(shape[axis:], piece.strides[axis:])
        return in_order and is_row_major(shape[axis:], places[axis:])

    outer = next(filter(is_one_run, range(len(shape) + 1)))
    if prod(shape[outer:]) == 1 < piece.box.size:  # transposed, so that no two neighbours stay together
        raise CutBlockError
    inner = (0,) * (len(shape) - outer)
    for index in itertools.product(*map(range, shape[:outer])):
        box = Box((*index, *inner), (1,) * outer + shape[outer:]).shifted(piece.box.start)
        yield Piece(box, piece.origin, piece.offset + sum(map(mul, index, piece.strides)), piece.strides)

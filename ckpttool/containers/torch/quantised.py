"""Reads optimizer state that is stored as codes, with a scale for each block of them, and spells it as torchao does.

It is read as the values that it stands for. A DCP index describes torchao's so too, with a float's dtype and shape.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import prod
from typing import Any

import numpy as np

from ckpttool.containers.compressed import Inflated, in_one_pass, preview_of
from ckpttool.containers.pickle.inert import Global, Size, named
from ckpttool.core.arrays.boxes import Box, Shape, row_major_strides
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, DType, Values
from ckpttool.core.arrays.lazy import Array, Generated, Read
from ckpttool.core.arrays.records import Record
from ckpttool.core.arrays.reshaping import flatten, reshape

CODES_IN_A_BYTE = {"OptimState8bit": 1, "OptimStateFp8": 1, "OptimState4bit": 2}


@dataclass(frozen=True, eq=False)
class Blocks:
    """These are `size` values in row-major order. Each is its code's entry in `table`, times its block's scale."""

    size: int
    block: int
    """The last one may be short."""
    codes: Array
    scales: Array
    table: Array | None
    """None where the codes are numbers themselves."""
    subclass: Global | None = None
    marks: Mapping[str, Any] = field(default_factory=dict)
    """torchao's class, and its attributes that are no tensors."""

    @property
    def in_a_byte(self) -> int:
        return self.size // self.codes.size

    def fill(self, out: Values, box: Box, read: Read) -> None:
        (start,), (stop,) = box.start, box.stop

        def covering(array: Array, each: int) -> tuple[Values, int]:
            """Returns the part of an array that stands for the box, and how many values lie before the box in it."""
            return read(array, Box((start // each,), ((stop - 1) // each + 1 - start // each,))), start % each

        values, skipped = covering(self.codes, self.in_a_byte)
        if self.in_a_byte == 2:  # the high half of a byte comes first
            values = np.stack([values >> 4, values & 15], -1).ravel()
        values = values[skipped : skipped + len(out)]
        values = read(self.table, self.table.box).take(values) if self.table else values
        scales, skipped = covering(self.scales, self.block)
        factors = scales.take((np.arange(len(out)) + skipped) // self.block)
        with np.errstate(all="ignore"):
            np.multiply(values.astype(np.float32), factors.astype(np.float32), out=out)


class Dequantised(Generated):
    __slots__ = ("blocks",)

    def __init__(self, blocks: Blocks) -> None:
        sources = filter(None, (blocks.codes, blocks.scales, blocks.table))
        super().__init__(FLOAT32, (blocks.size,), blocks.fill, *sources)
        self.blocks = blocks


def is_quantised(array: Array) -> bool:
    """Tells by the first element, so that one chunk is opened at most."""
    if not array.size:
        return False
    first = Box.whole((1,) * len(array.shape))
    with in_one_pass():
        origin = next(array.pieces(first)).origin
    if (preview := preview_of(origin)) and preview.is_plain:
        return False
    if isinstance(origin, Record) and isinstance(origin.source, Inflated):
        origin = next(array.pieces(first)).origin
    return any(isinstance(made, Dequantised) for made in (origin, *getattr(origin, "inputs", ())))


def from_torchao(subclass: Global, dtype: DType, shape: Shape, attributes: dict[str, Any]) -> Array | None:
    """Returns the values, or None unless the attributes are those that torchao's class of this name has."""
    codes, scales, table = (attributes.get(name) for name in ("codes", "scale", "qmap"))
    size, in_a_byte = prod(shape), CODES_IN_A_BYTE[subclass.name]
    if not (isinstance(codes, Array) and isinstance(scales, Array) and dtype.is_float and scales.dtype.is_float):
        return None
    if not size or not scales.size or codes.size * in_a_byte != size or size % scales.size:
        return None
    is_lookup = isinstance(table, Array) and codes.dtype is UINT8 and table.shape == (2 ** (8 // in_a_byte),)
    if not (is_lookup or (table is None and codes.dtype.is_float and in_a_byte == 1)):
        return None
    marks = {key: value for key, value in attributes.items() if isinstance(value, int)}
    blocks = Blocks(size, size // scales.size, flatten(codes), flatten(scales), table, subclass, marks)
    return reshape(cast(Dequantised(blocks), dtype), shape)


def as_torchao(blocks: Blocks, dtype: DType, shape: Shape) -> Any:
    """Returns the call that rebuilds torchao's tensor. `dtype` is only the one that it pretends to have."""
    attributes = {"codes": blocks.codes, "scale": blocks.scales, **({"qmap": blocks.table} if blocks.table else {})}
    shaped = {"codes": reshape(blocks.codes, shape)} if blocks.in_a_byte == 1 else {"_shape": Size(shape)}
    layout, cpu = named("torch.serialization", "_get_layout")("torch.strided"), named("torch", "device")("cpu")
    outer = (blocks.subclass, named("torch", dtype.name), Size(shape), row_major_strides(shape), 0, layout, cpu, False)
    rebuild, wrapper = (
        named("torch._tensor", "_rebuild_from_type_v2"),
        named("torch._utils", "_rebuild_wrapper_subclass"),
    )
    return rebuild(wrapper, blocks.subclass, outer, {**attributes, **shaped, **blocks.marks})

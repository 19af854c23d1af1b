"""Lowers what a rank wants to windows on the files' records, which any other rank can read for it."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch

from ckpttool.containers.compressed import Codec, Inflated
from ckpttool.containers.tar import Member
from ckpttool.core.arrays.boxes import Box, Shape, bands, even_split, is_row_major, replaced, row_major_strides, span
from ckpttool.core.arrays.casting import Cast
from ckpttool.core.arrays.dtypes import BFLOAT16, DTYPES, FLOAT16, FLOAT32, DType
from ckpttool.core.arrays.lazy import Array, Computed, Piece
from ckpttool.core.arrays.records import Record, Source
from ckpttool.engine.collective.computed import Computation
from ckpttool.engine.gather import BAND, Gatherer
from ckpttool.engine.strided import Border, multiples_of, readable_parts

ALIGNMENT = 16
"""Of everything in a buffer, so that it can be viewed as any dtype."""


class Target(NamedTuple):
    """A tensor of the job that is to hold one box of an array."""

    array: Array
    box: Box
    tensor: Any


class Packing(NamedTuple):
    """This says how stored bytes become a stream, and how long that is."""

    codec: Codec
    size: int


class Place(NamedTuple):
    """This is a `Record` as all ranks know it: its file is a position in their list."""

    file: int
    offset: int
    length: int
    crc: int | None
    packing: Packing | None = None
    """With one, the record is the stream that these bytes become."""


class Window(NamedTuple):
    """Strided elements in some bytes: at first a record's, and then a buffer's."""

    dtype: str
    start: int
    """In bytes. The strides count elements."""
    shape: Shape
    strides: Shape

    @property
    def itemsize(self) -> int:
        return DTYPES[self.dtype].itemsize

    @property
    def stop(self) -> int:
        return self.start + span(self.shape, self.strides) * self.itemsize

    @property
    def packed_size(self) -> int:
        return aligned(prod(self.shape) * self.itemsize)

    def packed(self, start: int) -> Window:
        """Returns where the same elements lie in a message."""
        return Window(self.dtype, start, self.shape, row_major_strides(self.shape))

    def part(self, index: int, parts: int) -> tuple[Window, Box]:
        """Cuts the longest axis evenly. Also returns where that part lies in the whole."""
        whole = Box.whole(self.shape)
        if parts == 1:
            return self, whole
        axis = self.shape.index(max(self.shape))
        low, high = even_split(self.shape[axis], parts, index)
        start, shape = self.start + low * self.strides[axis] * self.itemsize, replaced(self.shape, axis, high - low)
        return Window(self.dtype, start, shape, self.strides), whole.along(axis, low, high)

    def of(self, buffer: Any) -> Any:
        """Views a tensor of bytes."""
        return buffer[self.start : self.stop].view(getattr(torch, self.dtype)).as_strided(self.shape, self.strides)


class Wish(NamedTuple):
    """A window on a record, and the part of a job's tensor that it fills."""

    place: Place
    window: Window
    tensor: Any

    @property
    def memory(self) -> memoryview | None:
        """Returns the tensor's bytes, if they are on the host and just as the record has them."""
        window, tensor = self.window, self.tensor
        is_plain = type(tensor) is torch.Tensor and tensor.is_cpu and tensor.dtype is getattr(torch, window.dtype)
        if not (is_plain and tensor.is_contiguous() and is_row_major(window.shape, window.strides)):
            return None
        data: memoryview = tensor.as_strided([tensor.numel()], [1]).view(torch.uint8).numpy().data
        return data


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


class Need(NamedTuple):
    """A piece of a record with no wide gaps, and the part of a job's tensor that it fills."""

    place: Place
    piece: Piece
    dtype: DType
    tensor: Any
    corner: Shape
    """Where `tensor` starts, in the coordinates of the piece."""

    @property
    def extent(self) -> tuple[int, int]:
        box, _, offset, strides = self.piece
        return offset * self.dtype.itemsize, (offset + span(box.shape, strides)) * self.dtype.itemsize

    def wishes(self, block: int, next_border: Border) -> Iterator[Wish]:
        for box, _, offset, strides in readable_parts(self.piece, self.dtype.itemsize, block, next_border):
            window = Window(self.dtype.name, offset * self.dtype.itemsize, box.shape or (1,), strides or (1,))
            yield Wish(self.place, window, self.tensor[box.relative_to(self.corner).slices if box.shape else None])


def lowered(target: Target, files: Mapping[Source, int], block: int) -> Iterator[Need | Target]:
    """Yields targets for what is in none of the `files`."""
    array, box, tensor = target
    for piece in array.pieces(box) if box.size else ():
        origin, slices = piece.origin, piece.box.relative_to(box.start).slices
        if isinstance(origin, Cast) and _is_exact(origin) and (inner := origin.box_of(piece)):
            yield from lowered(Target(origin.inputs[0], inner, tensor[slices].view(inner.shape)), files, block)
        elif place := _place_of(origin, files):
            length = place.packing.size if place.packing else place.length
            for part in readable_parts(piece, array.dtype.itemsize, block, multiples_of(length)):
                yield Need(place, part, array.dtype, tensor, box.start)
        else:
            yield Target(array, piece.box, tensor[slices])


def _place_of(origin: Record | Computed, files: Mapping[Source, int]) -> Place | None:
    if isinstance(origin, Computed):
        origin = Record(Computation(origin), 0, origin.nbytes)
    (source, offset, length, crc), packing = origin, None
    if isinstance(source, Inflated) and length == source.size and source.packed.length:
        packing, (source, offset, length, _) = Packing(source.codec, length), source.packed
    if isinstance(source, Member):
        offset, source = source.start + offset, source.archive
    return Place(files[source], offset, length, crc, packing) if source in files else None


def _is_exact(cast: Cast) -> bool:
    """A cast that loses nothing can be left to the last copy, on the device."""
    return cast.dtype is FLOAT32 and cast.inputs[0].dtype in (FLOAT16, BFLOAT16)


def fill_alone(target: Target, gatherer: Gatherer) -> None:
    """Fills a tensor by way of the host, with values that lie in no file as such: zeros, and counters."""
    array, box, tensor = target
    for band in bands(box, BAND // array.dtype.itemsize):
        with gatherer.values(array, band) as values:
            found = torch.from_numpy(values.view(np.uint8)).view(getattr(torch, array.dtype.name))
            tensor[band.relative_to(box.start).slices].detach().copy_(found.view(band.shape))

"""Defines lazy arrays, which have a dtype, a shape, and a way to say where the elements of any box lie.

An array holds no values and reads none. `pieces` lowers a box, through any stack of views, to strided windows on
records; the engine does the rest. Arrays are immutable and compare by identity.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from math import prod
from operator import mul
from typing import NamedTuple

import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape, flat_boxes, row_major_strides, span
from ckpttool.core.arrays.dtypes import DType, Values, dtype_of
from ckpttool.core.arrays.records import InMemory, Record, Source
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code


class Piece(NamedTuple):
    """A piece says where the elements of one box of an array are. Offset and strides count elements of `origin`."""

    box: Box
    origin: Record | Computed
    offset: int
    strides: Shape

    def placed(self, box: Box) -> Piece:
        return Piece(box, self.origin, self.offset, self.strides)

    def narrowed(self, box: Box) -> Piece:
        """Returns the part of this piece in `box`, which must lie inside it."""
        skipped = sum(map(mul, box.relative_to(self.box.start).start, self.strides))
        return Piece(box, self.origin, self.offset + skipped, self.strides)


class Array(ABC):
    __slots__ = ("dtype", "shape")

    def __init__(self, dtype: DType, shape: Iterable[int]) -> None:
        self.dtype = dtype
        self.shape: Shape = tuple(shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def box(self) -> Box:
        return Box.whole(self.shape)

    @property
    def parents(self) -> Iterable[Array]:
        """Returns the arrays that this one is made of, as far as the index knows them."""
        return ()

    @abstractmethod
    def pieces(self, box: Box) -> Iterator[Piece]:
        """Yields pieces that cover a non-empty box exactly once."""

    def runs(self, start: int, stop: int) -> Iterator[tuple[Array, Box]]:
        """Yields a row-major range as consecutive boxes. Views that keep the order hand this on, at no cost."""
        return ((self, box) for box in flat_boxes(self.shape, start, stop))

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.dtype} {list(self.shape)}>"


class View(Array):
    """A view has elements of one other array, in another arrangement."""

    __slots__ = ("parent",)

    def __init__(self, parent: Array, shape: Shape) -> None:
        super().__init__(parent.dtype, shape)
        self.parent = parent

    @property
    def parents(self) -> Iterable[Array]:
        return (self.parent,)


class Stored(Array):
    """This array is a strided window on one record."""

    __slots__ = ("offset", "record", "strides")

    def __init__(
        self, dtype: DType, shape: Iterable[int], record: Record, offset: int = 0, strides: Shape | None = None
    ) -> None:
        super().__init__(dtype, shape)
        self.record, self.offset = record, offset
        self.strides = row_major_strides(self.shape) if strides is None else strides
        numbers = (offset, *self.shape, *self.strides)
        valid = len(self.strides) == len(self.shape) and all(type(n) is int and n >= 0 for n in numbers)
        if not valid or (self.size and (offset + span(self.shape, self.strides)) * dtype.itemsize > record.length):
            message = f"a {dtype} tensor of shape {list(self.shape)} does not fit its {record.length} stored bytes"
            raise damaged(Code.FILE_CORRUPT, message, record.source.path)

    def moved_to(self, record: Record) -> Stored:
        """Returns the same window on another record of the same length, which needs no check."""
        moved = Stored.__new__(Stored)
        moved.dtype, moved.shape, moved.offset, moved.strides = self.dtype, self.shape, self.offset, self.strides
        moved.record = record
        return moved

    def pieces(self, box: Box) -> Iterator[Piece]:
        yield Piece(box, self.record, self.offset + sum(map(mul, box.start, self.strides)), self.strides)


class Unopened(Record):
    """This is the container of a `Deferred` array. A piece on it counts elements as if the array were row-major."""

    open: Callable[[memoryview | None], Array]
    """Returns the array. Whoever has read the container's bytes passes them."""


_LEAVES_UNOPENED = ContextVar("leaves unopened", default=False)


@contextmanager
def leaving_unopened() -> Iterator[None]:
    """Inside the block, `pieces` stops at containers, and so tells the file of each piece without a read."""
    token = _LEAVES_UNOPENED.set(True)
    try:
        yield
    finally:
        _LEAVES_UNOPENED.reset(token)


class Deferred(Array):
    """This array is described by the index, and its bytes are located when they are first wanted."""

    __slots__ = ("_container", "_locate")

    def __init__(
        self, dtype: DType, shape: Shape, locate: Callable[..., Array], container: Record | None = None
    ) -> None:
        """`locate` must check that what it finds has this dtype and shape, and should remember it.

        If the array has a `container` to itself, `locate` serves as its `Unopened.open`.
        """
        super().__init__(dtype, shape)
        self._locate, self._container = locate, container

    def pieces(self, box: Box) -> Iterator[Piece]:
        if self._container is None or not _LEAVES_UNOPENED.get():
            return self._locate().pieces(box)
        origin, strides = Unopened(*self._container), row_major_strides(self.shape)
        origin.open = self._locate
        return iter([Piece(box, origin, sum(map(mul, box.start, strides)), strides)])


class Computed(Array):
    """This array is an elementwise function of arrays of one shape. To views it looks like a row-major record."""

    __slots__ = ("inputs", "kernel")

    def __init__(self, dtype: DType, kernel: Callable[..., object], *inputs: Array) -> None:
        """`kernel(out, *values)` fills `out`; all are one-dimensional."""
        super().__init__(dtype, inputs[0].shape)
        if any(array.shape != self.shape for array in inputs):
            raise ValueError(f"inputs of different shapes: {inputs}")
        self.kernel, self.inputs = kernel, inputs

    @property
    def parents(self) -> Iterable[Array]:
        return self.inputs

    def pieces(self, box: Box) -> Iterator[Piece]:
        strides = row_major_strides(self.shape)
        yield Piece(box, self, sum(map(mul, box.start, strides)), strides)

    def box_of(self, piece: Piece) -> Box | None:
        """Returns the box that has a piece's elements in their order, or None if a view has reordered them."""
        wanted = [axis for axis in zip(piece.box.shape, piece.strides, strict=True) if axis[0] > 1]
        start, shape, rest = [], [], piece.offset
        for size, stride in zip(self.shape, row_major_strides(self.shape), strict=True):
            first, rest = divmod(rest, stride)
            fits = wanted and wanted[0][1] == stride and first + wanted[0][0] <= size
            start.append(first)
            shape.append(wanted.pop(0)[0] if fits else 1)
        return None if wanted else Box(tuple(start), tuple(shape))


class Watched(Computed):
    """This array has the values of its first input. `kernel(*values)` sees them on their way, beside the others'."""

    __slots__ = ()


Read = Callable[[Array, Box], Values]
"""Gives the values of a box of an array, in the box's shape."""


class Generated(Computed):
    """This array is a function of whichever parts of its sources it asks for. It has no elementwise inputs."""

    __slots__ = ("sources",)

    def __init__(
        self, dtype: DType, shape: Shape, kernel: Callable[[Values, Box, Read], None], *sources: Array
    ) -> None:
        """`kernel(out, box, read)` fills `out`, which has the shape of `box`."""
        Array.__init__(self, dtype, shape)
        self.kernel, self.inputs, self.sources = kernel, (), sources

    @property
    def parents(self) -> Iterable[Array]:
        return self.sources


def constant(values: Values) -> Array:
    """Returns a small array from memory, such as a step counter."""
    data = np.asarray(values).tobytes()
    return Stored(dtype_of(values.dtype), values.shape, Record(InMemory(data), 0, len(data)))


_ZERO = Record(InMemory(bytes(16)), 0, 16)


def zeros(dtype: DType, shape: Shape) -> Array:
    return Stored(dtype, shape, _ZERO, strides=(0,) * len(shape))


def is_zeros(piece: Piece) -> bool:
    """Tells whether a piece comes from `zeros`, as padding does."""
    return piece.origin is _ZERO


def raw_bytes(source: Source, offset: int = 0, length: int | None = None) -> Array:
    """Returns a file, or a part of one, to be copied as it is."""
    length = source.size - offset if length is None else length
    return Stored(dtype_of(np.dtype("uint8")), (length,), Record(source, offset, length))


def files_of(array: Array, box: Box | None = None) -> list[str]:
    """Returns the files that hold a box of an array."""
    box = array.box if box is None else box
    paths: dict[str, None] = {}
    for piece in array.pieces(box) if box.size else ():
        if isinstance(piece.origin, Generated):
            paths.update(dict.fromkeys(path for source in piece.origin.sources for path in files_of(source)))
        elif isinstance(piece.origin, Computed):
            stop = piece.offset + span(piece.box.shape, piece.strides)
            for parent, part in piece.origin.inputs[0].runs(piece.offset, stop):
                paths.update(dict.fromkeys(files_of(parent, part)))
        elif not isinstance(piece.origin.source, InMemory):
            paths[piece.origin.source.path] = None
    return list(paths)

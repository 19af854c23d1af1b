"""Fills memory with the elements of lazy arrays, by positioned reads. Threads may share a gatherer."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial

import numpy as np

from ckpttool.core.arrays.boxes import Box, bands, flat_boxes, is_row_major, span
from ckpttool.core.arrays.dtypes import UINT8, DType, Values
from ckpttool.core.arrays.lazy import Array, Computed, Generated, Piece, Watched
from ckpttool.core.arrays.records import Record
from ckpttool.core.grouping import in_groups
from ckpttool.engine.batches import Batch
from ckpttool.engine.buffers import page_aligned
from ckpttool.engine.checksums.ledger import Ledger
from ckpttool.engine.kernels import NUMPY
from ckpttool.engine.shared_blocks import BLOCK, SharedBlocks
from ckpttool.engine.strided import is_sparse, multiples_of, readable_parts

WINDOW = 1 << 20
"""Bytes handled at a time: they stay in a core's cache between the read, the CRC and whatever follows."""
BAND = 2 * WINDOW
"""Bytes for which Python does its share once: finding the pieces, and calling the kernels."""


Wanted = tuple[Array, int, Values]
"""An array, a row-major position in it, and the flat memory to fill from there."""


class _OfThread(threading.local):
    def __init__(self) -> None:
        self.buffers: list[Values] = []
        self.reads_for_others = False


class _Loan:
    __slots__ = ("_buffer", "_spare", "_values")

    def __init__(self, spare: list[Values], dtype: DType, count: int) -> None:
        size, buffer = count * dtype.itemsize, spare.pop() if spare else None
        self._buffer = page_aligned(max(size, BAND)) if buffer is None or len(buffer) < size else buffer
        self._spare, self._values = spare, self._buffer[:size].view(dtype.numpy)

    def __enter__(self) -> Values:
        return self._values

    def __exit__(self, *_: object) -> None:
        self._spare.append(self._buffer)


class Gatherer:
    band, has_device = BAND, False

    def __init__(self, summing: bool = True, shared_bytes: int = 0) -> None:
        """Without `summing`, reads leave no trace in the ledger. `shared_bytes` is memory for `SharedBlocks`."""
        self._shared = SharedBlocks(shared_bytes, self.read) if shared_bytes else None
        self.ledger, self._summing = Ledger(), summing
        self.kernels, self._mine = NUMPY, _OfThread()

    @contextmanager
    def sharing(self, shared_bytes: int) -> Iterator[None]:
        """Gives `SharedBlocks` another amount of memory for a while. No thread may read as that begins or ends."""
        usual, self._shared = self._shared, SharedBlocks(shared_bytes, self.read)
        try:
            yield
        finally:
            self._shared = usual

    def scratch(self, dtype: DType, count: int) -> AbstractContextManager[Values]:
        """Lends a flat array from this thread's reused buffers."""
        return _Loan(self._mine.buffers, dtype, count)

    @contextmanager
    def values(self, array: Array, box: Box) -> Iterator[Values]:
        """Gives the elements of a box as a flat array, which is valid inside the `with` block."""
        with self.scratch(array.dtype, box.size) as out:
            self.fill(array, box, out.reshape(box.shape))
            yield out

    def fill(self, array: Array, box: Box, out: Values) -> None:
        """Copies a box into `out`, which has its shape and the array's dtype."""
        if box.size:
            bits = out.view(array.dtype.bits)
            for piece in array.pieces(box):
                target = bits[piece.box.relative_to(box.start).slices] if box.shape else bits
                self.fill_piece(piece, array.dtype, target)

    def fill_range(self, array: Array, start: int, out: Values) -> None:
        """Copies the row-major elements from `start` on into the flat `out`."""
        position = 0
        for part, box in array.runs(start, start + len(out)):
            self.fill(part, box, out[position : position + box.size].reshape(box.shape))
            position += box.size

    def fill_ranges(self, wanted: Sequence[Wanted]) -> None:
        """Fills a band of an output file. This is where a device does its share of a write."""
        for array, start, out in wanted:
            self.fill_range(array, start, out)

    def batch(self) -> AbstractContextManager[Batch]:
        """Gives this thread a batch, whose questions have all been answered at the end of the `with` block."""
        return nullcontext(Batch(self.scratch))

    def batched(self, jobs: Iterable[tuple[int, Callable[[Batch], None]]]) -> Iterator[Callable[[], None]]:
        """Makes tasks of jobs that each read so many bytes. A device takes a slab's worth of them at once."""

        def run(own: Sequence[Callable[[Batch], None]]) -> None:
            with self.batch() as batch:
                for job in own:
                    job(batch)

        for own in in_groups(jobs, self.band if self.has_device else 0):
            yield partial(run, own)

    def read(self, record: Record, start: int, buffer: memoryview) -> None:
        for at in range(0, len(buffer), WINDOW):
            window = buffer[at : at + WINDOW]
            record.source.read_into(record.offset + start + at, window)
            if self._summing:
                self.ledger.note(record, start + at, window)

    def skip(self, record: Record, start: int, stop: int) -> None:
        """Reads a range for the ledger alone."""
        with self.scratch(UINT8, WINDOW) as window:
            for at in range(start, stop, WINDOW):
                self.read(record, at, window.data[: stop - at])

    def fill_piece(self, piece: Piece, dtype: DType, out: Values) -> None:
        """Copies a piece into `out`, which has the shape of its box and the type's bits."""
        if out.flags.c_contiguous and is_row_major(piece.box.shape, piece.strides):
            self._fill_run(piece.origin, dtype, piece.offset, out.reshape(-1))
            return
        if isinstance(origin := piece.origin, Computed) and origin.inputs and origin.box_of(piece):
            self._compute_piece(piece, origin, out)
            return
        strides = [stride * dtype.itemsize for stride in piece.strides]

        def copy(part: Piece, data: memoryview) -> None:
            values = np.ndarray(part.box.shape, out.dtype, data, 0, strides)
            out[part.box.relative_to(piece.box.start).slices] = values

        if self._shared and isinstance(origin, Record) and is_sparse(piece):
            for part in readable_parts(piece, dtype.itemsize, BLOCK, multiples_of(BLOCK)):
                copy(part, self._shared.bytes_from(origin, part.offset * dtype.itemsize))
            return
        for part in readable_parts(piece, dtype.itemsize, WINDOW):
            with self.scratch(dtype, span(part.box.shape, part.strides)) as run:
                self._fill_span(part, dtype, run)
                copy(part, run.view(np.uint8).data)

    def _fill_span(self, piece: Piece, dtype: DType, out: Values) -> None:
        """Copies everything from a piece's first element to its last."""
        outer = self._mine.reads_for_others
        self._mine.reads_for_others = outer or is_sparse(piece)
        try:
            self._fill_run(piece.origin, dtype, piece.offset, out)
        finally:
            self._mine.reads_for_others = outer

    def _fill_run(self, origin: Record | Computed, dtype: DType, start: int, out: Values) -> None:
        if not isinstance(origin, Computed):
            read = self._shared.read if self._shared and self._mine.reads_for_others else self.read
            read(origin, start * dtype.itemsize, out.view(np.uint8).data)
            return
        if isinstance(origin, Generated):
            self._generate(origin, start, out.view(dtype.numpy))
            return
        for at in range(0, len(out), step := _step(origin)):
            self._compute(origin, start + at, out[at : at + step].view(dtype.numpy))

    def _compute_piece(self, piece: Piece, origin: Computed, out: Values) -> None:
        """Computes only the piece's own elements, so that each file of a column split does not compute whole rows."""
        for band in bands(piece.box, _step(origin)):
            box, target = origin.box_of(piece.narrowed(band)), out[band.relative_to(piece.box.start).slices]
            assert box is not None  # a part of a box is a box
            if target.flags.c_contiguous:
                self._compute(origin, box, target.reshape(-1).view(origin.dtype.numpy))
            else:
                with self.scratch(origin.dtype, band.size) as values:
                    self._compute(origin, box, values)
                    target[...] = values.view(out.dtype).reshape(band.shape)

    def _compute(self, origin: Computed, where: Box | int, out: Values) -> None:
        """Computes a box, or the elements from a row-major position on, into the flat `out`."""
        with ExitStack() as stack:
            buffers = origin.inputs[1:] if isinstance(origin, Watched) else origin.inputs
            values = [out, *(stack.enter_context(self.scratch(array.dtype, len(out))) for array in buffers)]
            for array, filled in zip(origin.inputs, values[-len(origin.inputs) :], strict=True):
                if isinstance(where, Box):
                    self.fill(array, where, filled.reshape(where.shape))
                else:
                    self.fill_range(array, where, filled)
            origin.kernel(*values)

    def _generate(self, origin: Generated, start: int, out: Values) -> None:
        def read(array: Array, box: Box) -> Values:
            self.fill(array, box, values := np.empty(box.shape, array.dtype.numpy))
            return values

        position = 0
        for box in flat_boxes(origin.shape, start, start + len(out)):
            for band in bands(box, WINDOW // origin.dtype.itemsize):
                origin.kernel(out[position : position + band.size].reshape(band.shape), band, read)
                position += band.size


def _step(origin: Computed) -> int:
    return BAND // max(array.dtype.itemsize for array in (origin, *origin.inputs))

"""Gathers with a device's help. A byte goes there only if it is to stay there, or to be computed with or transposed."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch

from ckpttool.core.arrays.boxes import bands
from ckpttool.core.arrays.dtypes import DType, Values
from ckpttool.core.arrays.lazy import Array, Piece
from ckpttool.core.errors import DamagedError
from ckpttool.engine.cuda.batch import SlabBatch
from ckpttool.engine.cuda.formulas import Lowering, as_bits, has_formula, stored_order
from ckpttool.engine.cuda.passes import Passes
from ckpttool.engine.cuda.slab import PART, SLAB, Later, Slab, aligned
from ckpttool.engine.cuda.streams import select
from ckpttool.engine.cuda.uploads import AlreadyUploaded, Uploads
from ckpttool.engine.gather import Gatherer, Wanted


class Slabs(threading.local):
    """This gives each thread a slab. `caller` is the one thread that is not ours, and so keeps its current device."""

    def __init__(self, device: Any, caller: threading.Thread) -> None:
        """Runs again on each thread, at its first use."""
        if threading.current_thread() is not caller:
            select(device)
        self.device = device
        self._slab: Slab | None = None

    @property
    def mine(self) -> Slab:
        self._slab = self._slab or Slab(self.device)
        return self._slab


class _Part(NamedTuple):
    """A piece that the device works on, and where it is to go: an array on the host, or a tensor on the device."""

    piece: Piece
    dtype: DType
    out: Any
    bits: Later
    finite: Sequence[Later]


class TorchGatherer(Gatherer):
    band, has_device = SLAB, True

    def __init__(self, slabs: Slabs, passes: Callable[[], Passes], summing: bool = True, shared_bytes: int = 0) -> None:
        super().__init__(summing, shared_bytes)
        self.slabs, self._passes, self._uploads = slabs, passes, Uploads()

    @contextmanager
    def batch(self) -> Iterator[SlabBatch]:
        passes, slab = self._passes(), self.slabs.mine
        try:
            try:
                yield SlabBatch(slab, passes)
            except DamagedError:
                slab.send()  # what was read before the damage is judged, as it is on the host
                raise
            slab.send()
        finally:
            slab.clear()
            slab.before_sending = None  # a cycle would keep the memory pinned after the thread has ended

    def fill_ranges(self, wanted: Sequence[Wanted]) -> None:
        for part in self.attempt(wanted):
            self.fill_piece(part.piece, part.dtype, part.out)

    def attempt(self, wanted: Sequence[Wanted]) -> list[_Part]:
        """Fills the ranges, and returns the parts that the host has to do again."""
        with self.batch() as batch:
            parts: list[_Part] = []
            for piece, dtype, out in (each for own in wanted for each in _pieces(*own)):
                order = stored_order(piece)
                if not has_formula(piece.origin) and order[-1:] == sorted(order)[-1:]:
                    self.fill_piece(piece, dtype, out)
                    continue
                for part, target in _parts(piece, dtype, out):
                    try:
                        parts.append(_lowered(part, dtype, target, Lowering(self, batch, self._uploads.claim)))
                    except AlreadyUploaded:
                        self.fill_piece(part, dtype, target)
            self._fetch(parts, batch.slab)
            return _doubtful(parts, batch.slab)

    def tensors(self, arrays: Sequence[Array]) -> list[Any]:
        """Returns whole arrays as new tensors on the device. Host memory stays fixed."""
        found, parts = [], list[_Part]()
        with self.batch() as batch:
            for array in arrays:
                data, dtype = batch.slab.stream.empty_for_caller(array.nbytes), getattr(torch, array.dtype.name)
                found.append(
                    data.view(dtype).view(array.shape) if array.size else data.new_empty(array.shape, dtype=dtype)
                )
                for piece in array.pieces(array.box) if array.size else ():
                    out = as_bits(data, array.dtype).view(array.shape)[piece.box.slices]
                    for own, target in _parts(piece, array.dtype, out):
                        part = _lowered(own, array.dtype, target, Lowering(self, batch))
                        parts.append(part._replace(bits=batch.slab.later(part.out.copy_, part.bits)))
            doubtful = _doubtful(parts, batch.slab)
        if doubtful:
            with self.batch() as batch:
                for piece, dtype, out, _, _ in doubtful:
                    batch.slab.later(out.copy_, Lowering(self, batch).staged(piece, dtype))
        return found

    def _fetch(self, parts: Sequence[_Part], slab: Slab) -> None:
        """Brings all parts back in one transfer."""
        places, size = [], 0
        for part in parts:
            places.append(slice(size, size + part.out.nbytes))
            size += aligned(part.out.nbytes)

        def packed(*found: Any) -> Any:
            data = found[0].new_empty(size, dtype=torch.uint8)
            for part, place, bits in zip(parts, places, found, strict=True):
                as_bits(data[place], part.dtype).view(bits.shape).copy_(bits)
            return data

        def unpack(data: Values) -> None:
            for part, place in zip(parts, places, strict=True):
                part.out[...] = data[place].view(part.out.dtype).reshape(part.out.shape)

        if parts:
            slab.fetch(slab.later(packed, *(part.bits for part in parts)), size, unpack)


def _pieces(array: Array, start: int, out: Values) -> Iterator[tuple[Piece, DType, Values]]:
    """Yields the pieces of a row-major range, each with the bits that it fills."""
    position = 0
    for part, box in array.runs(start, start + len(out)):
        bits = out[position : position + box.size].view(array.dtype.bits).reshape(box.shape)
        position += box.size
        for piece in part.pieces(box) if box.size else ():
            yield piece, array.dtype, bits[piece.box.relative_to(box.start).slices] if box.shape else bits


def _parts(piece: Piece, dtype: DType, out: Any) -> Iterator[tuple[Piece, Any]]:
    """Cuts a piece, and what it fills, to fit a slab. Most formulas compute in float32, whatever they end in."""
    for band in bands(piece.box, PART // max(dtype.itemsize, 4)):
        yield piece.narrowed(band), out[band.relative_to(piece.box.start).slices] if band.shape else out


def _lowered(piece: Piece, dtype: DType, out: Any, lowering: Lowering) -> _Part:
    return _Part(piece, dtype, out, lowering.piece(piece, dtype, dtype), lowering.finite)


def _doubtful(parts: Sequence[_Part], slab: Slab) -> list[_Part]:
    """Returns a list that, once the slab has been sent, has the parts in which a result was not finite."""
    owners, doubtful = [number for number, part in enumerate(parts) for _ in part.finite], list[_Part]()

    def note(finite: Values) -> None:
        doubtful.extend(parts[n] for n in sorted({n for n, is_so in zip(owners, finite, strict=True) if not is_so}))

    if owners:
        flags = slab.later(lambda *each: torch.stack(each).view(torch.uint8), *(f for p in parts for f in p.finite))
        slab.fetch(flags, len(owners), note)
    return doubtful

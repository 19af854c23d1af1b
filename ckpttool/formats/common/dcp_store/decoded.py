"""Gives the values of a compressed or quantised chunk as a stream, which costs one pass over the stored bytes.

A zip's directory comes last. So a large chunk's values are found from its start, and its end must then confirm them.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from math import prod
from typing import Any

import numpy as np
from zlib_ng import zlib_ng

from ckpttool.containers.compressed import Inflated, Measuring, Previewed, unzstd
from ckpttool.containers.pickle.walk import is_tensor_object
from ckpttool.containers.torch.read import checksum_finding, read_torch
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.containers.zip.remains import start_of, surviving_records
from ckpttool.core.arrays.boxes import Shape, bands, is_row_major
from ckpttool.core.arrays.dtypes import DTYPES, DType
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.records import InMemory, Record, Remains, read_bytes
from ckpttool.core.errors import CkpttoolError, DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.engine.gather import BAND, Gatherer

_HELD = 64 << 20
"""Bytes held of a compressed chunk whose values lie in another order. A larger one takes a pass for each such part."""
_LAST_BLOCKS = (128 + 8) << 10
"""Bytes of zstd's largest block, and of one more with the rest of a zip's directory."""


def as_indexed(found: Any, key: str, dtype: DType, shape: Shape, path: str) -> Array:
    """Returns what a chunk holds, if that is what the index says."""
    if isinstance(found, Array) and found.dtype is dtype and found.shape == shape:
        return found
    if is_tensor_object(found):
        raise UnsupportedError(f"{path} holds {key} as a kind of tensor that is not read")
    held = f"{found.dtype} {list(found.shape)}" if isinstance(found, Array) else "no such tensor"
    raise damaged(Code.LAYOUT_MISMATCH, f"holds {held} where the index expects {dtype} {list(shape)}", path, key)


def decoded(key: str, dtype: DType, shape: Shape, chunk: Record, is_compressed: bool) -> Array:
    size = dtype.itemsize * prod(shape)
    values = _Values(key, dtype.name, shape, size, is_compressed)
    return Stored(dtype, shape, Record((_Compressed if is_compressed else Inflated)(chunk, values, size), 0, size))


class _Compressed(Previewed):
    codec: _Values

    @property
    def is_plain(self) -> bool:
        return self._start[0]

    @cached_property
    def mark(self) -> object | None:
        """The last blocks hold the zip's directory, and with it the CRCs, unless torch was told to leave those out."""
        source, offset, length, _ = self.packed
        if length > _LAST_BLOCKS and not self._start[1]:
            return None
        last = min(length, _LAST_BLOCKS)
        return length, hashlib.sha256(read_bytes(source, offset + length - last, last)).digest()

    @cached_property
    def _start(self) -> tuple[bool, bool]:
        """Tells whether the values are plain, and whether the zip has CRCs."""
        with suppress(DamagedError):  # whoever reads the chunk names that
            head = next(unzstd(self.packed), b"")
            records = surviving_records(Record(_Start(head), 0, len(head))).values()
            return self.codec.start_of_values(head) is not None, any(record.crc for record in records)
        return False, False


class _Start(InMemory, Remains):
    is_borrowed = False


@dataclass(frozen=True)
class _Values:
    """This codec yields a chunk's row-major bytes, and the last of them only once the chunk is known to be sound."""

    key: str
    dtype: str
    shape: Shape
    size: int
    is_compressed: bool

    def __call__(self, chunk: Record) -> Iterator[bytes]:
        try:
            parts = self._decompressed(chunk) if self.is_compressed else self._gathered(chunk, BAND)
            held = next(parts)
            for part in parts:
                yield held
                held = part
        except DamagedError as error:
            raise DamagedError(*(replace(finding, tensors=(self.key,)) for finding in error.findings)) from error
        yield held

    def _opened(self, whole: Record) -> Array:
        found = read_torch(whole.source, whole.offset, whole.length).value
        return as_indexed(found, self.key, DTYPES[self.dtype], self.shape, whole.source.path)

    def _decompressed(self, packed: Record) -> Iterator[bytes]:
        stream = Measuring(packed, unzstd, self.size)
        head = next(stream, b"")
        if self.size < BAND or (start := self.start_of_values(head)) is None:
            stream.kept = _HELD
            yield from self._gathered(stream.whole(), _HELD)
            return
        position = crc = 0
        for data in chain([head], stream):
            if part := data[max(0, start - position) : max(0, start + self.size - position)]:
                crc = zlib_ng.crc32(part, crc)
                yield part
            position += len(data)
        if (record := _plain_record(self._opened(stream.whole()))) is None or record.offset != start:
            raise damaged(Code.FILE_CORRUPT, "has a zip directory that belies its headers", packed.source.path)
        if record.crc not in (crc, None):
            raise DamagedError(checksum_finding(record))

    def start_of_values(self, head: bytes) -> int | None:
        """Returns None for all that is unusual. If it is damage, the full parse names it."""
        with suppress(CkpttoolError):
            whole = Record(_Start(head), 0, len(head))
            return start_of(whole, "data/0") if _plain_record(self._opened(whole)) else None
        return None

    def _gathered(self, whole: Record, band: int) -> Iterator[bytes]:
        array, gatherer = self._opened(whole), Gatherer()
        for box in bands(array.box, band // array.dtype.itemsize):
            gatherer.fill(array, box, values := np.empty(box.shape, array.dtype.numpy))
            data = values.reshape(-1).view(np.uint8)
            yield from (data[at : at + BAND].tobytes() for at in range(0, len(data), BAND))
        for record in gatherer.ledger.unfinished():
            for start, stop in gatherer.ledger.unread(record):
                gatherer.skip(record, start, stop)
        if bad := gatherer.ledger.mismatches():
            raise DamagedError(*map(checksum_finding, bad))


def _plain_record(array: Array) -> Record | None:
    """Returns the record that is just the array's row-major bytes."""
    data = array.data if isinstance(array, TorchTensor) else array
    if isinstance(data, Stored) and data.nbytes == data.record.length and is_row_major(data.shape, data.strides):
        return data.record
    return None

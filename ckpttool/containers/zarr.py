"""Reads a zarr array, of version 2 or 3, as a lazy array. Its chunks may be plain or compressed with zstd."""

from __future__ import annotations

import itertools
import struct
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache, partial
from math import prod
from typing import Any

import numpy as np

from ckpttool.containers.compressed import SideBySide, unzstd
from ckpttool.containers.nesting import parse_json
from ckpttool.containers.pickle.read import integers
from ckpttool.containers.signatures import wrong_content
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.dtypes import DTYPES, DType, dtype_of
from ckpttool.core.arrays.generated import grid_of
from ckpttool.core.arrays.lazy import Array, Deferred, Stored, zeros
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.arrays.tiling import Tiled
from ckpttool.core.arrays.views import crop
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import INFLATED_BYTES, PIECES, TEXT_BYTES, check_shape

HEADERS = (".zarray", "zarr.json")
_ABSENT = (1 << 64) - 1
_LITTLE_ENDIAN = ({"name": "bytes"}, {"name": "bytes", "configuration": {"endian": "little"}})
_MISSING_NAMED = 8


@dataclass(frozen=True)
class Header:
    dtype: DType
    shape: Shape
    chunk: Shape
    """Every chunk is stored in this shape, also one that reaches beyond the array."""
    is_compressed: bool
    separator: str
    prefix: tuple[str, ...] = ()
    """What a chunk's key has before its position."""
    inner: Shape | None = None
    """Each chunk is a shard, with an index of its own chunks of this shape."""
    is_column_major: bool = False

    def key_of(self, cell: Shape) -> str:
        return self.separator.join((*self.prefix, *map(str, cell))) or "0"

    @property
    def cells(self) -> Iterator[Shape]:
        return itertools.product(*map(range, grid_of(self.shape, self.chunk)))


@dataclass(frozen=True)
class Zarr:
    array: Tiled
    keys: list[str]
    """Those of its header and its chunks."""
    faults: list[Finding]


def read_zarr(name: str, values: Mapping[str, Record], path_of: Callable[[str], str], is_sparse: bool = False) -> Zarr:
    """Takes the values below the array's own key. If it `is_sparse`, its writer left out chunks of zeros."""
    own = next((key for key in HEADERS if key in values), None)
    if own is None:
        raise damaged(Code.FILE_MISSING, "lacks the header of an array", path_of(HEADERS[0]), name)
    header = _read_header(values[own])
    keys = list(map(header.key_of, header.cells))
    absent = () if is_sparse else itertools.islice((key for key in keys if key not in values), _MISSING_NAMED)
    faults = [Finding(Code.FILE_MISSING, f"the chunk {key} is missing", path_of(key), (name,)) for key in absent]
    faults += (fault for key in keys if key in values for fault in _size_faults(header, values[key], name))

    def chunk(number: int) -> Array:
        if (record := values.get(keys[number])) is None:
            if not is_sparse:
                raise damaged(Code.FILE_MISSING, f"the chunk {keys[number]} is missing", path_of(keys[number]), name)
            return zeros(header.dtype, header.chunk)
        if header.inner is None:
            return _decoded(header, header.chunk, record)
        return Deferred(header.dtype, header.chunk, cache(partial(_shard, header, record, is_sparse)))

    return Zarr(
        _grid(header.dtype, header.shape, header.chunk, chunk), [own, *filter(values.__contains__, keys)], faults
    )


def _grid(dtype: DType, shape: Shape, chunk: Shape, made: Callable[[int], Array]) -> Tiled:
    counts = grid_of(shape, chunk)
    starts = np.indices(counts, np.int64).reshape(len(shape), prod(counts)).T * np.array(chunk, np.int64)
    stops = np.minimum(starts + np.array(chunk, np.int64), np.array(shape, np.int64))

    @cache  # a compressed stream is known by its identity
    def tile(number: int) -> Array:
        return crop(made(number), Box.whole(tuple((stops[number] - starts[number]).tolist())))

    return Tiled(dtype, shape, starts, stops, tile)


def _size_faults(header: Header, record: Record, name: str) -> Iterator[Finding]:
    needed = prod(header.chunk) * header.dtype.itemsize
    if not record.length:
        yield Finding(Code.FILE_SHORT, "is empty", record.source.path, (name,))
    elif not (header.is_compressed or header.inner is not None) and record.length != needed:
        code = Code.FILE_SHORT if record.length < needed else Code.FILE_CORRUPT
        yield Finding(code, f"has {record.length} bytes, and needs {needed}", record.source.path, (name,))


def _decoded(header: Header, shape: Shape, record: Record) -> Array:
    if header.is_compressed:
        size = prod(shape) * header.dtype.itemsize
        record = Record(SideBySide(record, unzstd, size), 0, size)
    elif record.length > prod(shape) * header.dtype.itemsize:
        raise damaged(Code.FILE_CORRUPT, f"has {record.length} bytes for {list(shape)} elements", record.source.path)
    strides = tuple(prod(shape[:axis]) for axis in range(len(shape))) if header.is_column_major else None
    return Stored(header.dtype, shape, record, strides=strides)


def _shard(header: Header, record: Record, is_sparse: bool) -> Array:
    """A shard ends with an offset and a length for each of its chunks, and the CRC-32C of those."""
    assert header.inner is not None
    inner, length, path = header.inner, 16 * prod(grid_of(header.chunk, header.inner)) + 4, record.source.path
    index = (
        read_bytes(record.source, record.offset + record.length - length, length) if length <= record.length else b""
    )
    if not index or _crc32c(index[:-4]) != int.from_bytes(index[-4:], "little"):
        raise damaged(Code.FILE_CORRUPT, "the index of a shard does not match its CRC-32C", path)

    def chunk(number: int) -> Array:
        offset, size = struct.unpack_from("<QQ", index, 16 * number)
        if offset == _ABSENT and is_sparse:
            return zeros(header.dtype, inner)
        if offset + size > record.length - length:
            raise damaged(Code.COVERAGE_GAP, "a shard lacks one of its chunks", path)
        return _decoded(header, inner, Record(record.source, record.offset + offset, size))

    return _grid(header.dtype, header.chunk, inner, chunk)


def _crc32c(data: bytes) -> int:
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ 0x82F63B78 * (crc & 1)
    return crc ^ 0xFFFFFFFF


def _read_header(record: Record) -> Header:
    path = record.source.path
    if finding := wrong_content(record):
        raise DamagedError(finding)
    with _as_corrupt(path):
        saved = parse_json(read_bytes(record.source, record.offset, TEXT_BYTES.check(record.length, path)), path)
        header = {2: _version_2, 3: _version_3}[saved["zarr_format"]](saved, path)
        inner = header.chunk if header.inner is None else header.inner
        if min(header.shape, default=0) < 0 or min((*header.chunk, *inner), default=1) < 1:
            raise ValueError("a size is out of range")
        check_shape(header.shape, path)
        PIECES.check(prod(grid_of(header.shape, header.chunk)) * prod(grid_of(header.chunk, inner)), path)
    INFLATED_BYTES.check(prod(header.chunk) * header.dtype.itemsize, path)
    return header


@contextmanager
def _as_corrupt(path: str) -> Iterator[None]:
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise damaged(Code.FILE_CORRUPT, f"has no valid zarr header: {error!r:.200}", path) from error


def _version_2(saved: Mapping[str, Any], path: str) -> Header:
    codecs = [codec["id"] for codec in (*(saved["filters"] or ()), saved["compressor"]) if codec]
    dtype, shape, chunk = _dtype(saved["dtype"], path), integers(saved["shape"]), integers(saved["chunks"])
    separator, is_column_major = str(saved.get("dimension_separator") or "."), {"C": False, "F": True}[saved["order"]]
    _require_zero(saved["fill_value"], path)
    return Header(dtype, shape, chunk, _is_zstd(codecs, path), separator, is_column_major=is_column_major)


def _version_3(saved: Mapping[str, Any], path: str) -> Header:
    codecs, inner, encoding = saved["codecs"], None, saved["chunk_key_encoding"]
    if [codec["name"] for codec in codecs] == ["sharding_indexed"]:
        sharding = codecs[0]["configuration"]
        plain, *summed = sharding["index_codecs"]
        if plain not in _LITTLE_ENDIAN or summed != [{"name": "crc32c"}] or sharding.get("index_location") == "start":
            raise UnsupportedError(f"{path} has shards with an unusual index, which is not read")
        codecs, inner = sharding["codecs"], integers(sharding["chunk_shape"])
    after = [codec["name"] for codec in (codecs[1:] if codecs[0] in _LITTLE_ENDIAN else codecs)]
    prefix, separator = {"default": (("c",), "/"), "v2": ((), ".")}[encoding["name"]]
    separator = str(encoding.get("configuration", {}).get("separator", separator))
    shape, chunk = integers(saved["shape"]), integers(saved["chunk_grid"]["configuration"]["chunk_shape"])
    _require_zero(saved["fill_value"], path)
    return Header(_dtype(saved["data_type"], path), shape, chunk, _is_zstd(after, path), separator, prefix, inner)


def _is_zstd(codecs: list[str], path: str) -> bool:
    if codecs not in ([], ["zstd"]):
        raise UnsupportedError(f"{path} has an array that is encoded with {codecs!s:.80}, and only zstd is read")
    return bool(codecs)


def _require_zero(fill: Any, path: str) -> None:
    if fill and fill != [0, 0]:
        raise UnsupportedError(f"{path} has an array with the fill value {fill!r:.40}, which is not read")


def _dtype(name: str, path: str) -> DType:
    if name in DTYPES:
        return DTYPES[name]
    if name[:1] not in ("<", "|") or name[1:2] not in "biufc":
        raise UnsupportedError(f"{path} has an array of the type {name!r:.40}, which is not read")
    return dtype_of(np.dtype(name))

"""Reads and writes safetensors files.

    8 bytes   length of the header, little-endian
    header    JSON: {name: {dtype, shape, data_offsets}, "__metadata__": {str: str}}
    data      row-major tensors with no gap between them; offsets count from here

There is no checksum.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any

from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.signatures import not_a, wrong_content
from ckpttool.core.arrays.dtypes import DTYPES
from ckpttool.core.arrays.lazy import Array, Stored
from ckpttool.core.arrays.records import Record, Remains, Source, read_bytes
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import HEADER_BYTES, NESTING, check_shape
from ckpttool.core.output_files import Segment

_METADATA = "__metadata__"
_CODES = {
    "bool": "BOOL",
    "uint8": "U8",
    "uint16": "U16",
    "uint32": "U32",
    "uint64": "U64",
    "int8": "I8",
    "int16": "I16",
    "int32": "I32",
    "int64": "I64",
    "float16": "F16",
    "bfloat16": "BF16",
    "float32": "F32",
    "float64": "F64",
    "complex64": "C64",
    "float8_e4m3fn": "F8_E4M3",
    "float8_e4m3fnuz": "F8_E4M3FNUZ",
    "float8_e5m2": "F8_E5M2",
    "float8_e5m2fnuz": "F8_E5M2FNUZ",
    "float8_e8m0fnu": "F8_E8M0",
}
_DTYPES = {code: DTYPES[name] for name, code in _CODES.items()}
_SUB_BYTE_CODES = ("F4", "F6_E2M3", "F6_E3M2")


@dataclass(frozen=True)
class Safetensors:
    arrays: Mapping[str, Stored]
    metadata: Mapping[str, str]


def is_safetensors(source: Source, offset: int = 0) -> bool:
    return source.size > offset + 9 and read_bytes(source, offset + 4, 5) == b"\0\0\0\0{"


def read_safetensors(source: Source, offset: int = 0) -> Safetensors:
    """Reads the header of an image that runs from `offset` to the end of the file."""
    note_parsed(source.path)
    whole = Record(source, offset, max(0, source.size - offset))
    if whole.length < 8:
        raise damaged(Code.FILE_SHORT, f"has only {source.size} bytes" if source.size else "is empty", source.path)
    length = int.from_bytes(read_bytes(source, offset, 8), "little")
    if HEADER_BYTES.most < length <= whole.length - 8 and _is_text(whole, 8 + HEADER_BYTES.most):
        raise HEADER_BYTES.exceeded(source.path)
    if not 2 <= length <= HEADER_BYTES.most:
        raise not_a("safetensors file", whole)
    if 8 + length > whole.length:
        raise damaged(Code.FILE_SHORT, "ends inside its safetensors header", source.path)
    try:
        header = json.loads(read_bytes(source, offset + 8, length).decode(), object_pairs_hook=_without_repeats)
        metadata = header.pop(_METADATA, None) or {}
        if not all(isinstance(text, str) for text in metadata.values()):
            raise ValueError("metadata that is not text")
        arrays = _arrays(source, offset + 8 + length, header)
    except RecursionError:
        raise NESTING.exceeded(source.path) from None
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        if finding := wrong_content(whole):
            raise DamagedError(finding) from error
        raise damaged(Code.FILE_CORRUPT, f"has a damaged safetensors header: {error!s:.300}", source.path) from error
    _check_extents(source, offset + 8 + length, arrays)
    return Safetensors(arrays, metadata)


def _is_text(whole: Record, at: int) -> bool:
    """Tells whether the header really goes on here. After a flipped bit in its length, tensor data does."""
    sample = read_bytes(whole.source, whole.offset + at - 1024, 1024)
    return sample.isascii() and sample.decode().isprintable()


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    entries = dict(pairs)
    if len(entries) != len(pairs):
        raise ValueError("a name occurs twice")
    return entries


def _arrays(source: Source, data_start: int, header: Mapping[str, Any]) -> dict[str, Stored]:
    """Only the first tensor of each form is checked in full, since a model may have 100,000 alike."""
    arrays, forms = {}, dict[tuple[Any, ...], Stored]()
    for name, entry in header.items():
        start, stop = entry["data_offsets"]
        form = entry["dtype"], repr(entry["shape"]), stop - start, type(start), type(stop)
        if alike := forms.get(form):
            arrays[name] = alike.moved_to(Record(source, data_start + start, stop - start))
        else:
            arrays[name] = forms[form] = _array(source, data_start, name, entry)
    return arrays


def _array(source: Source, data_start: int, name: str, entry: dict[str, Any]) -> Stored:
    if entry["dtype"] in _SUB_BYTE_CODES:
        raise UnsupportedError(f"{source.path}: {name} has the packed dtype {entry['dtype']}")
    dtype, (start, stop) = _DTYPES[entry["dtype"]], entry["data_offsets"]
    if not all(type(n) is int for n in (start, stop, *entry["shape"])):
        raise ValueError(f"{name} has a size that is no integer")
    check_shape(entry["shape"], source.path)
    if stop - start != prod(entry["shape"]) * dtype.itemsize:
        raise ValueError(f"the shape of {name} does not match its {stop - start} bytes")
    return Stored(dtype, entry["shape"], Record(source, data_start + start, stop - start))


def _check_extents(source: Source, position: int, arrays: Mapping[str, Stored]) -> None:
    for name, array in sorted(arrays.items(), key=lambda item: item[1].record[1:3]):
        if array.record.offset != position:
            raise damaged(Code.FILE_CORRUPT, "its tensors overlap or leave a gap", source.path, name)
        position += array.record.length
    if position > source.size and not isinstance(source, Remains):
        cut = [name for name, array in arrays.items() if array.record.offset + array.record.length > source.size]
        raise damaged(Code.FILE_SHORT, f"has {source.size} bytes, and needs {position}", source.path, *cut)
    if position < source.size:
        raise damaged(Code.FILE_CORRUPT, f"has {source.size - position} bytes after its last tensor", source.path)


def safetensors_segments(arrays: Mapping[str, Array], metadata: Mapping[str, str] | None = None) -> list[Segment]:
    """Lays out a file. complex128, which the format lacks, becomes float64 with a last axis of (real, imaginary)."""
    header: dict[str, Any] = {_METADATA: dict(metadata)} if metadata else {}
    # Widest first, so that every tensor is aligned for readers that map the file.
    ordered = sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize)
    position = 0
    for name, array in ordered:
        paired = array.dtype.name == "complex128"
        code, shape = ("F64", [*array.shape, 2]) if paired else (_CODES[array.dtype.name], list(array.shape))
        header[name] = {"dtype": code, "shape": shape, "data_offsets": [position, position + array.nbytes]}
        position += array.nbytes
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    if len(text) > HEADER_BYTES.most:
        raise UnsupportedError(f"{len(arrays)} tensors need a larger header than safetensors allows")
    return [len(text).to_bytes(8, "little") + text, *(array for _, array in ordered)]

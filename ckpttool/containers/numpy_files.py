"""Reads NumPy's `.npy` and `.npz` files as lazy arrays."""

from __future__ import annotations

import io
from math import prod
from tokenize import TokenError

from numpy.lib import format as npy

from ckpttool.containers.signatures import not_a
from ckpttool.containers.torch.read import TorchFile
from ckpttool.containers.zip.read import zip_records
from ckpttool.core.arrays.dtypes import dtype_of
from ckpttool.core.arrays.lazy import Stored
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import check_shape

_LONGEST_HEADER = 1 << 14


def read_numpy(source: Source) -> TorchFile:
    """Raises `UnsupportedError` for arrays of objects, text or structures."""
    whole = Record(source, 0, source.size)
    if source.path.endswith(".npy"):
        return TorchFile({"array": _array(whole)}, {}, source)
    records = zip_records(whole, below_top=False)
    arrays = {name.removesuffix(".npy"): _array(record) for name, record in records.items() if name.endswith(".npy")}
    return TorchFile(arrays, records, source)


def _array(record: Record) -> Stored:
    path, head = (
        record.source.path,
        io.BytesIO(read_bytes(record.source, record.offset, min(record.length, _LONGEST_HEADER))),
    )
    try:
        major, _ = npy.read_magic(head)
        shape, is_column_major, stored = (npy.read_array_header_1_0 if major == 1 else npy.read_array_header_2_0)(head)
    except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
        raise not_a("NumPy file", record) from error
    dtype, start = dtype_of(stored), head.tell()
    check_shape(shape, path)
    if start + prod(shape) * dtype.itemsize > record.length:
        raise damaged(Code.FILE_SHORT, f"is too short for its {dtype} {list(shape)}", path)
    if start % dtype.itemsize or start + prod(shape) * dtype.itemsize < record.length:
        raise UnsupportedError(f"{path} holds more than one array")  # as after two calls of `numpy.save`
    strides = tuple(prod(shape[:axis]) for axis in range(len(shape))) if is_column_major else None
    return Stored(dtype, shape, record, start // dtype.itemsize, strides)

"""Defines how tensors are kept in HDF5. `docs/formats/exports.md` says the same for users."""

from __future__ import annotations

import io
from typing import Any

import numpy as np

from ckpttool.core.arrays.dtypes import DType

VERSION = 1
VERSION_ATTRIBUTE = "ckpttool_version"
DTYPE_ATTRIBUTE, ENCODING_ATTRIBUTE, CHECKSUM_ATTRIBUTE = "dtype", "encoding", "checksum_index"
CHECKSUMS = ".crc32"


class Seekable(io.RawIOBase):
    """h5py reads and writes through such an object, and never opens a file itself."""

    position = size = 0

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self.position = offset + (0, self.position, self.size)[whence]
        return self.position


def carrier(dtype: DType) -> np.dtype[Any]:
    """Returns the type in which HDF5 keeps a dtype. It has no bfloat16 or float8, so those are kept as their bits."""
    return dtype.bits if dtype.name.startswith(("bfloat", "float8")) else dtype.numpy


def dataset_path(key: str) -> str:
    """Returns a tensor's path in the file: there is a group for each role, and in it a dataset for each name."""
    role, _, name = key.partition("/")
    escaped = name.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
    return f"{role}/{'%2E' if escaped == '.' else escaped}"

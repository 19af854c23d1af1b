"""Lays out an HDF5 file.

h5py builds the structure in memory, with room reserved for each dataset and nothing written there. The engine then
streams the tensors into that room, as it does for any other format.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import h5py
import numpy as np

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.output_files import CrcOf, Segment, Summed, segment_size
from ckpttool.formats.single import NOTES
from ckpttool.formats.single import hdf5_layout as layout

_PAGE, _ALIGNMENT = 1024, 64


class _SparseFile(layout.Seekable):
    """Keeps what is written to it, and spends nothing on the gaps."""

    def __init__(self) -> None:
        self._pages: dict[int, bytearray] = {}

    def truncate(self, size: int | None = None) -> int:
        self.size = self.position if size is None else size
        return self.size

    def write(self, data: Any) -> int:
        for page, in_page, in_data in self._spread(len(data)):
            self._pages.setdefault(page, bytearray(_PAGE))[in_page] = data[in_data]
        self.size = max(self.size, self.position)
        return len(data)

    def readinto(self, buffer: Any) -> int:
        for page, in_page, in_data in self._spread(len(buffer)):
            memoryview(buffer)[in_data] = self._pages.get(page, bytes(_PAGE))[in_page]
        return len(buffer)

    def between(self, start: int, stop: int) -> bytes:
        self.seek(start)
        return self.read(stop - start) or b""

    def _spread(self, length: int) -> list[tuple[int, slice, slice]]:
        start, stop = self.position, self.position + length
        self.position = stop
        pages = range(start // _PAGE, -(-stop // _PAGE))
        parts = [(page, max(start, page * _PAGE), min(stop, (page + 1) * _PAGE)) for page in pages]
        return [(n, slice(a - n * _PAGE, b - n * _PAGE), slice(a - start, b - start)) for n, a, b in parts]


def hdf5_segments(arrays: Mapping[str, Array], notes: str) -> list[Segment]:
    skeleton, summed = _SparseFile(), [Summed(array) for array in arrays.values()]
    contents: dict[int, list[Segment]] = {}
    # From the 1.8 format on, HDF5 keeps checksums of its own structure.
    with h5py.File(skeleton, "w", libver=("v108", "v108"), alignment_interval=_ALIGNMENT) as file:
        file.attrs[layout.VERSION_ATTRIBUTE] = layout.VERSION
        file.attrs[NOTES] = _text(notes)
        for index, (key, array) in enumerate(arrays.items()):
            dataset = _reserve(file, layout.dataset_path(key), array.shape, layout.carrier(array.dtype))
            dataset.attrs[layout.DTYPE_ATTRIBUTE] = array.dtype.name
            dataset.attrs[layout.CHECKSUM_ATTRIBUTE] = index
            if dataset.dtype != array.dtype.numpy:
                how = f"the bits of {array.dtype} as {dataset.dtype}; reinterpret them, do not convert"
                dataset.attrs[layout.ENCODING_ATTRIBUTE] = how
            if array.size:
                contents[int(dataset.id.get_offset())] = [summed[index]]
    # Opened again, HDF5 has forgotten its free gaps. The checksums thus land after all the data that they sum.
    with h5py.File(skeleton, "r+", libver=("v108", "v108")) as file:
        checksums = _reserve(file, layout.CHECKSUMS, (len(arrays),), np.dtype("<u4"))
        contents[checksums.id.get_offset()] = [CrcOf(segment) for segment in summed]

    segments: list[Segment] = []
    position = 0
    for offset in sorted(contents):
        segments += [skeleton.between(position, offset), *contents[offset]]
        position = offset + sum(map(segment_size, contents[offset]))
    return [*segments, skeleton.between(position, skeleton.size)]


def _text(text: str) -> Any:
    """Encodes a text at fixed length, which puts it under the checksum of the object's header."""
    data = text.encode()
    return np.array(data, h5py.string_dtype("utf-8", len(data)))


def _reserve(file: Any, path: str, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Any:
    settings = h5py.h5p.create(h5py.h5p.DATASET_CREATE)
    settings.set_alloc_time(h5py.h5d.ALLOC_TIME_EARLY)
    settings.set_fill_time(h5py.h5d.FILL_TIME_NEVER)
    settings.set_obj_track_times(False)
    # Not `create_dataset`, which ignores these settings for a scalar.
    stored_type, space = h5py.h5t.py_create(dtype, logical=True), h5py.h5s.create_simple(shape)
    group, _, name = path.rpartition("/")
    parent = file.require_group(group) if group else file
    parent[name] = dataset = h5py.Dataset(h5py.h5d.create(parent.id, None, stored_type, space, settings))
    return dataset

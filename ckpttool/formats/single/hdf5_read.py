"""Reads HDF5. h5py finds the datasets; contiguous ones are then read like any other record."""

from __future__ import annotations

import weakref
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import dataclass
from math import prod
from typing import Any
from urllib.parse import unquote

import h5py
import numpy as np

from ckpttool.containers.signatures import wrong_content
from ckpttool.core.arrays.boxes import flat_boxes
from ckpttool.core.arrays.dtypes import DTYPES, dtype_of
from ckpttool.core.arrays.lazy import Stored
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.errors import DamagedError, NotACheckpointError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import CHUNK_BYTES, INFLATED_BYTES, NESTING, REPEATED_BYTES, TENSORS, Allowance, check_shape
from ckpttool.formats.single import NOTES
from ckpttool.formats.single import hdf5_layout as layout

Contents = tuple[dict[str, Stored], bytes | None]
"""The arrays by key, and the notes."""


class _FileObject(layout.Seekable):
    def __init__(self, source: Source) -> None:
        self._source, self.size = source, source.size

    def readinto(self, buffer: Any) -> int:
        view = memoryview(buffer)[: max(0, self._source.size - self.position)]
        if len(view):
            self._source.read_into(self.position, view)
        self.position += len(view)
        return len(view)


class _User:
    """Whatever still reads through h5py holds one of these. The file is closed when the last goes."""


@dataclass(frozen=True, eq=False)
class _Repacked:
    """Presents a chunked or compressed dataset as row-major bytes."""

    dataset: Any
    path: str
    size: int
    user: _User

    def read_into(self, offset: int, buffer: memoryview) -> None:
        itemsize = self.dataset.dtype.itemsize
        first, skip = divmod(offset, itemsize)
        boxes = flat_boxes(self.dataset.shape, first, -(-(offset + len(buffer)) // itemsize))
        try:
            parts = [np.asarray(self.dataset[box.slices], self.dataset.dtype.newbyteorder("<")) for box in boxes]
        except OSError as error:
            raise damaged(Code.FILE_CORRUPT, f"{self.dataset.name} cannot be read: {error}", self.path) from error
        buffer[:] = b"".join(part.tobytes() for part in parts)[skip : skip + len(buffer)]


def read_hdf5(source: Source) -> Contents:
    try:
        with ExitStack() as closing:
            found = _read(closing.enter_context(h5py.File(_FileObject(source), "r")), source, user := _User())
            # A file that is still open at exit makes HDF5 call into an interpreter that is gone, and crash.
            weakref.finalize(user, closing.pop_all().close)
            return found
    except (OSError, RuntimeError, KeyError, ValueError, IndexError, TypeError) as error:
        if finding := wrong_content(Record(source, 0, source.size)):
            raise DamagedError(finding) from error
        code = Code.FILE_SHORT if "truncated" in str(error) else Code.FILE_CORRUPT
        raise damaged(code, f"is not a valid HDF5 file: {error}", source.path) from error


def _read(file: Any, source: Source, user: _User) -> Contents:
    version = file.attrs.get(layout.VERSION_ATTRIBUTE)
    if version is not None and version > layout.VERSION:
        raise UnsupportedError(f"{source.path} was written by a newer ckpttool (layout {version}); upgrade")
    _check_links(file, source.path)
    paths: list[str] = []
    file.visit(paths.append)  # follows no soft link
    datasets = {path: found for path in paths if isinstance(found := file[path], h5py.Dataset)}
    _check_datasets(datasets.values(), source)
    checksums = None
    if (table := datasets.pop(layout.CHECKSUMS, None)) is not None:
        TENSORS.check(table.nbytes // 4, source.path)
        checksums = table[()].tolist()
    if not datasets and version is None:
        raise NotACheckpointError(f"{source.path} is an HDF5 file with no datasets")
    arrays = {unquote(path): _array(dataset, source, checksums, user) for path, dataset in datasets.items()}
    return arrays, file.attrs.get(NOTES)


def _check_links(file: Any, path: str) -> None:
    """No link may lead to another file. Looking at links opens nothing that they name."""

    def refusal(name: bytes, link: Any) -> UnsupportedError | None:
        if link.type not in (h5py.h5l.TYPE_HARD, h5py.h5l.TYPE_SOFT):
            return UnsupportedError(f"{path}: {name.decode(errors='replace')} is a link to another file")
        return NESTING.exceeded(path) if name.count(b"/") >= NESTING.most else None

    if error := file.id.links.visit(refusal, info=True):  # the first that is not None ends the visit
        raise error


def _check_datasets(datasets: Iterable[Any], source: Source) -> None:
    """What was never written reads as a fill value, so a dataset's size says nothing about its file's."""
    unstored, inflated = Allowance(REPEATED_BYTES, source.path), Allowance(INFLATED_BYTES, source.path)
    for dataset in datasets:
        where = f"{source.path}: {dataset.name}"
        if dataset.external or dataset.is_virtual:
            raise UnsupportedError(f"{where} keeps its data in other files")
        check_shape(dataset.shape, where)
        itemsize, stored = dataset.dtype.itemsize, min(dataset.id.get_storage_size(), source.size)
        size = prod(dataset.shape) * itemsize
        if dataset.chunks:
            CHUNK_BYTES.check(prod(dataset.chunks) * itemsize, where)
            stored = dataset.id.get_num_chunks() * prod(dataset.chunks) * itemsize
            inflated.spend(size if dataset.id.get_create_plist().get_nfilters() else 0)
        unstored.spend(max(0, size - stored))


def _array(dataset: Any, source: Source, checksums: list[int] | None, user: _User) -> Stored:
    stored = dataset.dtype.newbyteorder("<")
    ours = checksums is not None and layout.CHECKSUM_ATTRIBUTE in dataset.attrs
    dtype = DTYPES[dataset.attrs[layout.DTYPE_ATTRIBUTE]] if ours else dtype_of(stored)
    if layout.carrier(dtype) != stored:
        raise ValueError(f"{dataset.name} is {stored}, which cannot hold {dtype}")
    crc = checksums[dataset.attrs[layout.CHECKSUM_ATTRIBUTE]] if ours and checksums else None
    size, offset = dataset.size * dtype.itemsize, dataset.id.get_offset()
    if offset is None or stored != dataset.dtype:
        return Stored(dtype, dataset.shape, Record(_Repacked(dataset, source.path, size, user), 0, size, crc))
    return Stored(dtype, dataset.shape, Record(source, offset, size, crc))

"""Reads a DCP folder as a flat store: lazy arrays and values under their stored keys."""

from __future__ import annotations

import re
from collections import deque
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any

import numpy as np

from ckpttool.containers.compressed import IN_ONE_PASS, Measuring, unzstd
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.read import collector_paused
from ckpttool.containers.safetensors import Safetensors, is_safetensors, read_safetensors
from ckpttool.containers.torch.chunk_templates import ChunkTemplates
from ckpttool.containers.torch.read import TorchFile
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.chunked import Chunked, Containers
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, Deferred, Stored, raw_bytes
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.arrays.tiling import Tile, Tiled
from ckpttool.core.arrays.views import crop
from ckpttool.core.checkpoint import Container, InFile
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.fetch import fetch, same_bits
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.formats.common.dcp_store.data_files import DataFiles, index_files, newer_than_index, rank_count
from ckpttool.formats.common.dcp_store.decoded import as_indexed, decoded
from ckpttool.formats.common.dcp_store.index import ChunkedTensor, read_index
from ckpttool.formats.common.dcp_store.places import Item, Items, Places
from ckpttool.formats.state_dict.flatten import KeyPath
from ckpttool.storage.files import File, Folder
from ckpttool.storage.lookahead import looking_ahead
from ckpttool.storage.urls import is_url

_ZSTD = "stream.zstd/1"
_SMALL_ITEM, _MOST_SMALL_ITEMS = 16 << 10, 2048  # as many as the read-ahead holds
_OF_AN_OPTIMIZER = re.compile(r"^(\w+\.)?optim(izers?)?[._]")


class Store:
    """Raises `DamagedError` if the index is broken, or a file that it names is missing or short.

    A salvage goes on. Its tensors then raise when they are read, and values that are lost are left out.
    """

    @collector_paused()
    def __init__(self, folder: Folder, options: ReadOptions | None = None, prefix: str = "") -> None:
        """`prefix` is taken off the keys."""
        self.folder = folder
        index_sources = index_files(folder)
        indexes = [read_index(file) for file in index_sources]
        self.attributes, self.old_names = indexes[0].attributes, indexes[0].old_names
        self.paths: dict[str, KeyPath] = {key: path for index in indexes for key, path in index.paths.items()}
        self._entries: dict[str, list[ChunkedTensor | Item]] = {}
        for index in indexes:
            for key, entry in index.entries.items():
                self._entries.setdefault(key.removeprefix(prefix), []).append(entry)

        self._data = DataFiles(folder, (index.places for index in indexes), prefix)
        self._files, self.findings = self._data.files, list(self._data.faults())
        is_salvage = options is not None and options.salvage
        if any(finding.failed for finding in self.findings) and not is_salvage:
            raise DamagedError(*self.findings)
        if index_sources[0].name == INDEX:
            self.findings += newer_than_index(index_sources[0], self._files)
        # A rank with nothing to save leaves an empty file that the index does not name.
        idle = {name: f for name, f in folder.files.items() if not f.size and name.endswith(".distcp")}
        self.files: list[Source] = [*index_sources, *(self._files | idle).values()]
        self.ranks = rank_count(self._files | idle)

        self._templates = ChunkTemplates()
        self._containers = self._as_columns(indexes[0].places) if len(indexes) == 1 else None
        self.tensors: dict[str, ChunkedTensor] = {}
        """Each tensor's chunks. One that several ranks stored is listed once; see `replicas`."""
        self.arrays: dict[str, Array] = {}
        self.replicas: dict[str, tuple[Tile, ...]] = {}
        for key, entries in self._entries.items():
            if any(isinstance(entry, ChunkedTensor) for entry in entries):
                self._add_tensor(key, entries)
        self._opened: dict[Item, TorchFile] = {}
        self._streams: dict[tuple[str, Shape, Item], Array] = {}
        self._images: dict[str, Safetensors] = {}
        if is_url(folder.path):
            self._fetch_small_items()
        if options and is_salvage:
            self._leave_out(self._lost_values(), options.optimizer)
        self.keys = list(self._entries)
        self.value_keys = [key for key in self.keys if key not in self.arrays]

    def value(self, key: str) -> Any:
        """Unpickles an item that is not a tensor."""
        return self._open(key, self._value_items(key)[0]).value

    def copies(self, key: str) -> dict[str, Any]:
        """Returns a value as each rank that stored it has it, by the path of its file."""
        return {self._file(item).path: self._open(key, item).value for item in self._value_items(key)}

    def differs_by_rank(self, key: str) -> bool:
        """Says whether ranks that saved without collectives stored different things under one key."""
        if len(self._entries[key]) == 1:
            return False
        if key in self.arrays:
            return not all(same_bits(tile.array, crop(self.arrays[key], tile.box)) for tile in self.replicas[key])
        copies = [plain(value, lambda array: fetch(array).tobytes()) for value in self.copies(key).values()]
        return any(repr(copy) != repr(copies[0]) for copy in copies)

    def raw(self, key: str) -> Array:
        """Returns a value's item as uncompressed bytes, to be carried over as it is."""
        record = self._record(key, self._value_items(key)[0])
        return raw_bytes(record.source, record.offset, record.length)

    @property
    def containers(self) -> list[Container]:
        """Returns a container for each file. Its items are opened only when it is called."""
        opens = ((name, partial(self._file_records, name)) for name in self._data.names)
        return [InFile(self._files[name], own) if self._data.is_plain(name) else own for name, own in opens]

    @property
    def value_containers(self) -> list[Container]:
        return [partial(self._value_records, key) for key in self.value_keys]

    def _as_columns(self, places: Places) -> Containers | None:
        if not all(map(self._data.is_plain, places.by_file)):
            return None
        sources = {places.files.item(numbers[0]): self._files[name] for name, numbers in places.by_file.items()}
        return Containers(sources, places.files, places.offsets, places.lengths, self._templates.recognise)

    def _fetch_small_items(self) -> None:
        """Readers open counters and values one by one. In an object store they come side by side, and beforehand."""
        entries = (entry for own in self._entries.values() for entry in own)
        items = (i for e in entries for i in ([e] if isinstance(e, Item) else () if e.shape else e.items))
        small = list(islice((item for item in items if item.length <= _SMALL_ITEM), _MOST_SMALL_ITEMS))
        deque(looking_ahead(small, lambda item: read_bytes(self._file(item), item.offset, item.length)), 0)

    def _lost_values(self) -> list[str]:
        """Returns the keys that readers open as they go, and that cannot be opened: objects, and counters."""
        lost = []
        for key in (key for key in self._entries if key not in self.arrays or not self.arrays[key].shape):
            try:
                fetch(self.arrays[key]) if key in self.arrays else self.copies(key)
            except DamagedError as error:
                self.findings.append(replace(error.findings[0], code=Code.TENSOR_MISSING, tensors=(key,)))
                lost.append(key)
        return lost

    def _leave_out(self, lost: Sequence[str], keeps_optimizer: bool) -> None:
        for key in {*lost, *(() if keeps_optimizer else filter(_OF_AN_OPTIMIZER.search, self._entries))}:
            for by_key in (self._entries, self.arrays, self.tensors, self.replicas):
                by_key.pop(key, None)

    def _file(self, item: Item) -> File:
        return self._files.get(item.file) or self.folder.require(item.file)

    def _value_items(self, key: str) -> list[Item]:
        items = [entry for entry in self._entries.get(key, ()) if isinstance(entry, Item)]
        if not items:
            raise damaged(Code.TENSOR_MISSING, "has no such value", self.files[0].path, key)
        return items

    def _add_tensor(self, key: str, entries: list[ChunkedTensor | Item]) -> None:
        parts = [entry for entry in entries if isinstance(entry, ChunkedTensor)]
        if len(parts) != len(entries) or len({(part.dtype, part.shape) for part in parts}) > 1:
            raise damaged(
                Code.LAYOUT_MISMATCH, "the ranks' indexes describe one key differently", self.folder.path, key
            )
        tensor = parts[0]
        if len(parts) > 1:
            first: dict[Box, Item] = {}
            chunks = [(part.box(i), item) for part in parts for i, item in enumerate(part.items)]
            again = [(box, item) for box, item in chunks if first.setdefault(box, item) is not item]
            self.replicas[key] = tuple(
                Tile(b.start, self._chunk(key, tensor.dtype, b.shape, item)) for b, item in again
            )
            table = (len(first), len(tensor.shape))
            starts = np.array([box.start for box in first], np.int64).reshape(table)
            stops = np.array([box.stop for box in first], np.int64).reshape(table)
            tensor = replace(tensor, starts=starts, stops=stops, items=list(first.values()))
        self.tensors[key] = tensor
        corners, tile = (tensor.starts, tensor.stops), partial(self._tile, key)
        if self._containers and isinstance(tensor.items, Items):
            self.arrays[key] = Chunked(tensor.dtype, tensor.shape, corners, tile, self._containers, tensor.items.first)
        else:
            self.arrays[key] = Tiled(tensor.dtype, tensor.shape, *corners, tile)

    def _tile(self, key: str, chunk: int) -> Array:
        tensor = self.tensors[key]
        shape = tuple((tensor.stops[chunk] - tensor.starts[chunk]).tolist())
        return self._chunk(key, tensor.dtype, shape, tensor.items[chunk])

    def _chunk(self, key: str, dtype: DType, shape: Shape, item: Item) -> Array:
        container = Record(self._files[item.file], item.offset, item.length) if self._data.is_plain(item.file) else None
        return Deferred(dtype, shape, partial(self._locate, key, dtype, shape, item), container)

    def _locate(self, key: str, dtype: DType, shape: Shape, item: Item, content: memoryview | None = None) -> Array:
        file = self._file(item)
        if IN_ONE_PASS.get() and item.transforms == (_ZSTD,):
            if (known := (key, shape, item)) not in self._streams:  # a stream is known by its identity
                self._streams[known] = decoded(key, dtype, shape, Record(file, item.offset, item.length), True)
            return self._streams[known]
        found = self._image(item).arrays.get(key) if self._in_image(item) else self._open(key, item, content).value
        array = as_indexed(found, key, dtype, shape, file.path)
        if IN_ONE_PASS.get() and isinstance(array, TorchTensor) and not (item.transforms or type(array.data) is Stored):
            return decoded(key, dtype, shape, Record(file, item.offset, item.length), is_compressed=False)
        return array

    def _in_image(self, item: Item) -> bool:
        is_zip = item.file in self._data.filled or item in self._opened or item.transforms
        return not is_zip and is_safetensors(self._file(item), item.offset)

    def _image(self, item: Item) -> Safetensors:
        if item.file not in self._images:
            self._images[item.file] = read_safetensors(self._file(item), item.offset)
        return self._images[item.file]

    def _value_records(self, key: str) -> Iterable[Record]:
        return self._records((key, item) for item in self._value_items(key))

    def _file_records(self, name: str, but: Sequence[int] = ()) -> Iterable[Record]:
        return self._records(pair for pair in self._data.items(name, but) if pair[0] in self._entries)

    def _records(self, items: Iterable[tuple[str, Item]]) -> Iterable[Record]:
        records, faults = list[Record](), list[Finding]()
        for key, item in items:
            try:
                records += () if self._in_image(item) else self._open(key, item).records()
            except DamagedError as error:
                faults += error.findings
        if faults:
            raise DamagedError(*faults)
        return records

    def _open(self, key: str, item: Item, content: memoryview | None = None) -> TorchFile:
        if opened := self._opened.get(item):
            return opened
        try:
            opened = self._templates.read(self._record(key, item), content)
            # Threads may race here. All must end up with the same object, as the ledger knows records by their source.
            return self._opened.setdefault(item, opened)
        except DamagedError as error:
            raise DamagedError(*(replace(finding, tensors=(key,)) for finding in error.findings)) from error

    def _record(self, key: str, item: Item) -> Record:
        record = Record(self._file(item), item.offset, item.length)
        for transform in item.transforms:
            if transform != _ZSTD:
                raise UnsupportedError(f"{record.source.path} is encoded with {transform!r}, which is not supported")
            record = Measuring(record, unzstd, self.arrays[key].nbytes if key in self.arrays else 0).whole()
        return record

"""Parse a DCP `.metadata`: a pickle with no checksum, so whatever is out of shape in it counts as damage."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ckpttool.containers.impostors import impostor
from ckpttool.containers.inert import Global, Inert
from ckpttool.containers.pickle_read import Name, collector_paused, unpickle
from ckpttool.containers.torch_read import checked_bytes
from ckpttool.formats.state_dict.flatten import KeyPath
from ckpttool.shards.boxes import Box, Shape
from ckpttool.shards.dtypes import DTYPES, DType
from ckpttool.shards.errors import DamagedError, UnsupportedError, damaged
from ckpttool.shards.findings import Code
from ckpttool.shards.records import Record, Source
from ckpttool.shards.tiling import Corners

METADATA = "torch.distributed.checkpoint.metadata"
FILESYSTEM = "torch.distributed.checkpoint.filesystem"
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.metadata"
_CORE_ATTRIBUTES = ("state_dict_metadata", "storage_data", "planner_data")
_PACKED_DTYPES = ("float4_e2m1fn_x2", "complex32", "qint8", "quint8", "qint32")


class Item(NamedTuple):
    """One `torch.save` zip within a data file."""

    file: str
    offset: int
    length: int
    transforms: tuple[str, ...]


@dataclass(frozen=True)
class ChunkedTensor:
    dtype: DType
    shape: Shape
    starts: Corners
    stops: Corners
    items: Sequence[Item]

    def box(self, chunk: int) -> Box:
        return Box(tuple(self.starts[chunk].tolist()), tuple((self.stops[chunk] - self.starts[chunk]).tolist()))


@dataclass(frozen=True)
class Index:
    entries: Mapping[str, ChunkedTensor | Item]
    """By stored key. A bare item is a value that is not a tensor."""
    paths: Mapping[str, KeyPath]
    """Where each key was in the nested state dict. Empty if the planner did not record it."""
    attributes: Mapping[str, Any]
    """The rest of the `Metadata` object, such as `version` and Megatron's `mcore_data`."""
    old_names: bool
    """Has the class names of torch 2.1, which reads no others."""


# There are millions of these, and the unpickler keeps each one's state until it ends. So they empty it.
class _Chunk:
    __slots__ = ("offsets", "sizes")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.offsets, self.sizes = state["offsets"], state["sizes"]
        state.clear()


class _Position:
    __slots__ = ("fqn", "offset")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.fqn, self.offset = state["fqn"], state.get("offset")
        state.clear()


class _StorageInfo:
    __slots__ = ("file", "length", "offset", "transforms")

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.file, self.offset, self.length = state["relative_path"], state["offset"], state["length"]
        self.transforms = tuple(state.get("transform_descriptors") or ())
        state.clear()


_PER_CHUNK = {
    (METADATA, "ChunkStorageMetadata"): _Chunk,
    (METADATA, "MetadataIndex"): _Position,
    (FILESYSTEM, "_StorageInfo"): _StorageInfo,
}


def read_index(file: Source) -> Index:
    whole = Record(file, 0, file.size)
    if finding := impostor(whole):
        raise DamagedError(finding)
    known: dict[Name, Any] = {("torch", "Size"): tuple}
    # Classes of its own for each index, since a pickle can set attributes on a class that it names.
    for name, base in _PER_CHUNK.items():
        known[name] = type(name[1], (base,), {"__slots__": ()})
    try:
        with collector_paused():
            return _index(unpickle(checked_bytes(whole), file.path, known), file.path)
    except (AttributeError, KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(Code.FILE_CORRUPT, f"is not a valid DCP index: {cause}", file.path) from error


def _index(metadata: Inert, path: str) -> Index:
    fields = metadata.fields
    stored: dict[str, dict[Shape | None, Item]] = {}
    storage_data = fields["storage_data"]
    while storage_data:
        index, info = storage_data.popitem()
        item = Item(info.file, info.offset, info.length, info.transforms)
        if not (type(item.file) is str and type(item.offset) is type(item.length) is int and min(item[1:3]) >= 0):
            raise ValueError(f"an impossible place for {index.fqn}")
        stored.setdefault(index.fqn, {}).setdefault(index.offset, item)

    entries: dict[str, ChunkedTensor | Item] = {}
    old_names = False
    for key, entry in fields["state_dict_metadata"].items():
        items = stored.get(key, {})
        if not isinstance(key, str):
            raise ValueError(f"the key {key!r} is not text")
        if "chunks" in entry.fields:
            entries[key] = _tensor(key, entry.fields, items, path)
            old_names |= entry.fields["properties"].origin.module == SHARDED_TENSOR
        elif entry.origin.name != "BytesStorageMetadata":
            raise ValueError(f"{key} is neither a tensor nor a value")
        elif None not in items:
            raise damaged(Code.TENSOR_MISSING, "lists a value without saying where it is stored", path, key)
        else:
            entries[key] = items[None]
    if unlisted := sorted(map(str, stored.keys() - entries.keys())):
        raise damaged(Code.TENSOR_MISSING, "has places for data that it does not describe", path, *unlisted)
    attributes = {name: value for name, value in fields.items() if name not in _CORE_ATTRIBUTES}
    return Index(entries, _paths(fields.get("planner_data")), attributes, old_names)


def _tensor(key: str, fields: Mapping[str, Any], items: Mapping[Shape | None, Item], path: str) -> ChunkedTensor:
    shape, chunks = tuple(fields["size"]), fields["chunks"]
    if not all(type(size) is int and 0 <= size < 1 << 48 for size in shape):
        raise ValueError(f"{key} has the shape {shape}")
    table = (len(chunks), len(shape))
    starts = np.array([chunk.offsets for chunk in chunks], np.int64).reshape(table)
    sizes = np.array([chunk.sizes for chunk in chunks], np.int64).reshape(table)
    try:
        places = [items[tuple(chunk.offsets)] for chunk in chunks]
    except KeyError as error:
        message = f"lists a chunk at {list(error.args[0])} without saying where it is stored"
        raise damaged(Code.COVERAGE_GAP, message, path, key) from None
    return ChunkedTensor(_dtype(key, fields["properties"]), shape, starts, starts + sizes, places)


def _dtype(key: str, properties: Inert) -> DType:
    dtype: Global = properties.fields["dtype"] if isinstance(properties.state, dict) else properties.state[0]
    if dtype.name in _PACKED_DTYPES:
        raise UnsupportedError(f"{key} has the dtype {dtype!r}, which is not supported")
    return DTYPES[dtype.name]


def _paths(planner_data: Any) -> dict[str, KeyPath]:
    """Other planners keep other things here."""
    if not isinstance(planner_data, dict):
        return {}
    return {
        key: path
        for key, path in planner_data.items()
        if type(path) is tuple and path and all(isinstance(part, str | int) for part in path)
    }

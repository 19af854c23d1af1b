"""Parses a DCP `.metadata`. It is a pickle with no checksum, so whatever is out of shape counts as damage."""

from __future__ import annotations

import sys
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from ckpttool.containers.pickle.inert import Global, Inert
from ckpttool.containers.pickle.read import Name, collector_paused, integers, unpickle
from ckpttool.containers.signatures import wrong_content
from ckpttool.containers.torch.read import checked_bytes
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.dtypes import DTYPES, DType
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.arrays.tiling import Corners
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import ENCODINGS, PIECES, REPEATED_BYTES, TENSORS, check_shape
from ckpttool.formats.state_dict.flatten import KeyPath

METADATA = "torch.distributed.checkpoint.metadata"
FILESYSTEM = "torch.distributed.checkpoint.filesystem"
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.metadata"
_PLANNER = "torch.distributed.checkpoint.planner"
_CORE_ATTRIBUTES = ("state_dict_metadata", "storage_data", "planner_data")
_BEST_COMPRESSION = 1 << 15  # zstd's, on zeros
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


class _Shapes(dict[Any, Shape]):
    """Checks and keeps each shape and each offset once. Millions of chunks share a few thousand."""

    def __missing__(self, values: Any) -> Shape:
        return self.setdefault(values, integers(values))


def _stand_ins() -> dict[Name, Any]:
    """Returns compact classes for the objects that each chunk has. `check_nesting` does not look inside them.

    So what they hold is checked before it is printed or walked. Made anew for each index, since a pickle can set
    attributes on a class that it names.
    """

    class Chunk:
        __slots__ = ("offsets", "sizes")

        def __setstate__(self, state: dict[str, Any]) -> None:
            self.offsets, self.sizes = state["offsets"], state["sizes"]

    class Position:
        __slots__ = ("fqn", "offset")

        def __setstate__(self, state: dict[str, Any]) -> None:
            self.fqn, self.offset = sys.intern(state["fqn"]), state.get("offset")

    class StorageInfo:
        __slots__ = ("item",)

        def __setstate__(self, state: dict[str, Any]) -> None:
            offset, length, transforms = state["offset"], state["length"], state.get("transform_descriptors")
            if not (type(offset) is type(length) is int and offset >= 0 <= length):
                raise ValueError("an impossible place for an item")
            if transforms:
                ENCODINGS.check(len(transforms), "an item")
            names = tuple(map(sys.intern, transforms)) if transforms else ()
            self.item = tuple.__new__(Item, (sys.intern(state["relative_path"]), offset, length, names))

    class Ignored:
        __slots__ = ()

        def __setstate__(self, state: Any) -> None:
            pass

    return {
        ("torch", "Size"): _Shapes().__getitem__,
        (METADATA, "ChunkStorageMetadata"): Chunk,
        (METADATA, "MetadataIndex"): Position,
        (FILESYSTEM, "_StorageInfo"): StorageInfo,
        (_PLANNER, "SavePlan"): Ignored,  # Megatron's `all_local_plans` repeats every item
    }


def read_index(file: Source) -> Index:
    whole = Record(file, 0, file.size)
    if finding := wrong_content(whole):
        raise DamagedError(finding)
    try:
        with collector_paused():
            return _index(unpickle(checked_bytes(whole), file.path, _stand_ins()), file.path)
    except (AttributeError, KeyError, TypeError, ValueError, IndexError, OverflowError) as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(Code.FILE_CORRUPT, f"is not a valid DCP index: {cause!s:.300}", file.path) from error


def _index(metadata: Inert, path: str) -> Index:
    fields = metadata.fields
    stored: dict[str, dict[Shape | None, Item]] = defaultdict(dict)
    storage_data = fields["storage_data"]
    while storage_data:
        index, info = storage_data.popitem()
        stored[index.fqn].setdefault(index.offset, info.item)

    entries: dict[str, ChunkedTensor | Item] = {}
    old_names = False
    TENSORS.check(len(fields["state_dict_metadata"]), path)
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
    if not all(type(size) is int and size >= 0 for size in shape):
        raise ValueError(f"{key} has the shape {shape}")
    check_shape(shape, f"{path}: {key}")
    PIECES.check(len(chunks), f"{path}: {key}")
    offsets = [chunk.offsets for chunk in chunks]
    starts, sizes = _table(offsets, len(shape)), _table([chunk.sizes for chunk in chunks], len(shape))
    try:
        places = list(map(items.__getitem__, offsets))
    except KeyError as error:
        message = f"lists a chunk at {list(error.args[0])} without saying where it is stored"
        raise damaged(Code.COVERAGE_GAP, message, path, key) from None
    dtype = _dtype(key, fields["properties"])
    claimed = sizes.prod(axis=1, dtype=np.float64).sum() * dtype.itemsize
    if claimed > REPEATED_BYTES.most and claimed > _BEST_COMPRESSION * sum(item.length for item in places):
        raise damaged(Code.LAYOUT_MISMATCH, "lists chunks that are far larger than their items", path, key)
    return ChunkedTensor(dtype, shape, starts, starts + sizes, places)


def _table(rows: list[Shape], width: int) -> Corners:
    if set(map(len, rows)) - {width}:
        raise ValueError(f"a chunk of a tensor of {width} dimensions has another number of them")
    return np.fromiter(chain.from_iterable(rows), np.int64, len(rows) * width).reshape(len(rows), width)


def _dtype(key: str, properties: Inert) -> DType:
    dtype: Global = properties.fields["dtype"] if isinstance(properties.state, dict) else properties.state[0]
    if dtype.name in _PACKED_DTYPES:
        raise UnsupportedError(f"{key} has the dtype {dtype!r}, which is not supported")
    return DTYPES[dtype.name]


def _paths(planner_data: Any) -> dict[str, KeyPath]:
    """Returns each key's path in the state dict, if that is what the planner recorded."""
    if not isinstance(planner_data, dict):
        return {}
    return {
        key: path
        for key, path in planner_data.items()
        if type(path) is tuple and path and all(isinstance(part, str | int) for part in path)
    }

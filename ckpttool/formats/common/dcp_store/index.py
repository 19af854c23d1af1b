"""Parses a DCP `.metadata`. It is a pickle with no checksum, so whatever is out of shape counts as damage."""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.pickle.cursors import Field, Instance
from ckpttool.containers.pickle.inert import Global, Inert
from ckpttool.containers.pickle.read import Name, collector_paused, integers, unpickle
from ckpttool.containers.pickle.rows import Table, Unpickled, unpickle_rows
from ckpttool.containers.signatures import wrong_content
from ckpttool.containers.torch.read import checked_bytes
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.dtypes import DTYPES, DType
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.arrays.tiling import Corners
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import ENCODINGS, REPEATED_BYTES, TENSORS, check_shape
from ckpttool.formats.common.dcp_store.chunks import Chunks
from ckpttool.formats.common.dcp_store.places import Item, Items, Places
from ckpttool.formats.state_dict.flatten import KeyPath

METADATA = "torch.distributed.checkpoint.metadata"
FILESYSTEM = "torch.distributed.checkpoint.filesystem"
SHARDED_TENSOR = "torch.distributed._shard.sharded_tensor.metadata"
_PLANNER = "torch.distributed.checkpoint.planner"
_CORE_ATTRIBUTES = ("state_dict_metadata", "storage_data", "planner_data")
_BEST_COMPRESSION = 1 << 15  # zstd's, on zeros
_PACKED_DTYPES = ("float4_e2m1fn_x2", "complex32", "qint8", "quint8", "qint32")
_CHUNK = (Instance((METADATA, "ChunkStorageMetadata"), {"offsets": Field.SHAPE, "sizes": Field.SHAPE}),)
_PLACE = (
    Instance((METADATA, "MetadataIndex"), {"fqn": Field.TEXT, "index": Field.HINT, "offset": Field.SHAPE}),
    Instance(
        (FILESYSTEM, "_StorageInfo"), {"relative_path": Field.TEXT, "offset": Field.NATURAL, "length": Field.NATURAL}
    ),
)
_MALFORMED = (AttributeError, KeyError, TypeError, ValueError, IndexError, OverflowError)
LARGE = 1 << 20
"""Bytes of an index from which it pays to read its rows straight into columns."""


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
    places: Places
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


@collector_paused()
def read_index(file: Source) -> Index:
    whole = Record(file, 0, file.size)
    if finding := wrong_content(whole):
        raise DamagedError(finding)
    if file.size >= LARGE:
        with suppress(DamagedError, UnsupportedError, *_MALFORMED):
            return _index(unpickle_rows(file, (_CHUNK, _PLACE), _stand_ins()), file.path)
    try:
        return _index(Unpickled(unpickle(checked_bytes(whole), file.path, _stand_ins()), (Table(), Table())), file.path)
    except _MALFORMED as error:
        cause = f"lacks {error}" if isinstance(error, KeyError) else error
        raise damaged(Code.FILE_CORRUPT, f"is not a valid DCP index: {cause!s:.300}", file.path) from error


def _index(unpickled: Unpickled, path: str) -> Index:
    fields = unpickled.value.fields
    described = fields["state_dict_metadata"]
    TENSORS.check(len(described), path)
    chunks, tensors, old_names = Chunks(unpickled, path), {}, False
    for key, entry in described.items():
        if not isinstance(key, str):
            raise ValueError(f"the key {key!r} is not text")
        if "chunks" in (own := entry.fields):
            tensors[key] = _shape(key, own["size"], path), _dtype(key, own["properties"])
            old_names |= own["properties"].origin.module == SHARDED_TENSOR
        elif entry.origin.name != "BytesStorageMetadata":
            raise ValueError(f"{key} is neither a tensor nor a value")
        chunks.add(key, own["chunks"] if key in tensors else None)
    places = chunks.placed(fields["storage_data"])

    entries: dict[str, ChunkedTensor | Item] = {}
    for key, numbers in chunks.numbers.items():
        if key not in tensors:
            entries[key] = places.item(numbers.start)
            continue
        shape, dtype = tensors[key]
        starts, stops, elements = chunks.boxes(numbers, len(shape))
        claimed = elements * dtype.itemsize
        if claimed > REPEATED_BYTES.most and claimed > _BEST_COMPRESSION * places.lengths[
            numbers.start : numbers.stop
        ].sum(dtype=float):
            raise damaged(Code.LAYOUT_MISMATCH, "lists chunks that are far larger than their items", path, key)
        entries[key] = ChunkedTensor(dtype, shape, starts, stops, Items(places, numbers))
    attributes = {name: value for name, value in fields.items() if name not in _CORE_ATTRIBUTES}
    return Index(entries, places, _paths(fields.get("planner_data")), attributes, old_names)


def _shape(key: str, size: Any, path: str) -> Shape:
    if not all(type(length) is int and length >= 0 for length in size):
        raise ValueError(f"{key} has the shape {tuple(size)}")
    check_shape(shape := tuple(size), f"{path}: {key}")
    return shape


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

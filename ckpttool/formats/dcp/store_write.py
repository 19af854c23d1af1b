"""Lay out a DCP folder from flat keys: data files of `torch.save` items, and their index."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

from ckpttool.containers.inert import Inert, Size, instance, named
from ckpttool.containers.pickle_write import pickled
from ckpttool.containers.torch_write import torch_segments
from ckpttool.formats.dcp import INDEX
from ckpttool.formats.dcp.index import FILESYSTEM, METADATA, SHARDED_TENSOR
from ckpttool.formats.state_dict.flatten import KeyPath
from ckpttool.shards.arrays import Array, zeros
from ckpttool.shards.boxes import Box, Shape
from ckpttool.shards.dtypes import DType
from ckpttool.shards.layout import OutputFile, Segment, segment_size
from ckpttool.shards.views import crop


class Chunk(NamedTuple):
    box: Box
    rank: int


@dataclass(frozen=True)
class TensorEntry:
    array: Array
    chunks: Sequence[Chunk]


@dataclass(frozen=True)
class ValueEntry:
    segments: Sequence[Segment]
    """`torch_segments(value)`, or `[store.raw(key)]` to carry an item over."""
    rank: int = 0


class _Item(NamedTuple):
    key: str
    entry: TensorEntry | ValueEntry
    box: Box | None
    size: int


def store_files(
    entries: Mapping[str, TensorEntry | ValueEntry],
    ranks: int,
    folder: str = "",
    paths: Mapping[str, KeyPath] | None = None,
    attributes: Mapping[str, Any] | None = None,
    old_names: bool = False,
) -> list[OutputFile]:
    """One data file for each rank, then `.metadata`. `folder` is empty or ends with a slash.

    The index has no `storage_meta`, which torch 2.3 cannot read and no version needs.
    """
    by_rank: list[list[_Item]] = [[] for _ in range(ranks)]
    for key, entry in entries.items():
        if isinstance(entry, ValueEntry):
            by_rank[entry.rank].append(_Item(key, entry, None, sum(map(segment_size, entry.segments))))
        else:
            for box, rank in entry.chunks:
                by_rank[rank].append(_Item(key, entry, box, item_size(entry.array.dtype, box.shape)))

    files, places = [], {}
    for rank, items in enumerate(by_rank):
        name, offset = f"__{rank}_0.distcp", 0
        for item in items:
            index: dict[str, Any] = {"fqn": item.key, "index": None}
            if item.box is not None:
                index["offset"] = Size(item.box.start)
            place = {"relative_path": name, "offset": offset, "length": item.size}
            places[instance(METADATA, "MetadataIndex", index)] = instance(FILESYSTEM, "_StorageInfo", place)
            offset += item.size
        files.append(OutputFile(folder + name, offset, partial(_segments, items)))

    described = {key: _described(entry, old_names) for key, entry in entries.items()}
    fields = {"state_dict_metadata": described, "planner_data": dict(paths) if paths else None, "storage_data": places}
    metadata = instance(METADATA, "Metadata", fields | dict(attributes or {}))
    return [*files, OutputFile.of(folder + INDEX, [pickled(metadata)], commits=True)]


@cache
def item_size(dtype: DType, shape: Shape) -> int:
    return sum(map(segment_size, torch_segments(zeros(dtype, shape))))


def _segments(items: list[_Item]) -> Iterator[Segment]:
    for _, entry, box, _ in items:
        if isinstance(entry, ValueEntry):
            yield from entry.segments
        elif box is not None:
            # A plain tensor, whatever marks the array had where it came from: `item_size` counts on that.
            yield from torch_segments(crop(entry.array, box), keep_marks=False)


def _described(entry: TensorEntry | ValueEntry, old_names: bool) -> Inert:
    if isinstance(entry, ValueEntry):
        return instance(METADATA, "BytesStorageMetadata")
    chunks = [
        instance(METADATA, "ChunkStorageMetadata", {"offsets": Size(box.start), "sizes": Size(box.shape)})
        for box, _ in entry.chunks
    ]
    fields = {"properties": _properties(entry.array.dtype, old_names), "size": Size(entry.array.shape)}
    return instance(METADATA, "TensorStorageMetadata", fields | {"chunks": chunks})


@cache
def _properties(dtype: DType, old_names: bool) -> Inert:
    module, encoding = (SHARDED_TENSOR, "MEM_FORMAT_ENCODING") if old_names else (METADATA, "_MEM_FORMAT_ENCODING")
    layout = named("torch.serialization", "_get_layout")("torch.strided")
    state = (named("torch", dtype.name), layout, False, named(module, encoding)(0), False)
    return instance(module, "TensorProperties", state)

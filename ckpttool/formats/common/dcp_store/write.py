"""Lays out a DCP folder from flat keys: data files of `torch.save` items, and their index."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

from ckpttool.containers.pickle.inert import Inert, Size, instance, named
from ckpttool.containers.pickle.write import (
    HOLE,
    Fragments,
    Opcodes,
    joined_dict,
    joined_list,
    pickled,
    pickled_integer,
)
from ckpttool.containers.torch.write import plain_tensor_segments, torch_segments
from ckpttool.core.arrays.boxes import Box, Shape
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.arrays.views import crop
from ckpttool.core.output_files import OutputFile, Segment, segment_size
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.formats.common.dcp_store.index import FILESYSTEM, METADATA, SHARDED_TENSOR
from ckpttool.formats.state_dict.flatten import KeyPath


class Chunk(NamedTuple):
    box: Box
    rank: int


@dataclass(frozen=True)
class TensorEntry:
    array: Array
    chunks: Sequence[Chunk]
    spelled: Callable[[Array], Any] | None = None
    """Turns a chunk into what is pickled, where that may be a tensor subclass."""

    def segments(self, box: Box) -> list[Segment]:
        chunk = crop(self.array, box)
        return torch_segments(self.spelled(chunk), keep_marks=False) if self.spelled else plain_tensor_segments(chunk)

    def size_of(self, box: Box) -> int:
        return sum(map(segment_size, self.segments(box))) if self.spelled else item_size(self.array.dtype, box.shape)


@dataclass(frozen=True)
class ValueEntry:
    segments: Sequence[Segment]
    """`torch_segments(value)`, or `[store.raw(key)]` to carry an item over."""
    rank: int = 0


_CHUNK = instance(METADATA, "ChunkStorageMetadata", {"offsets": HOLE, "sizes": HOLE})
_NAMES = (
    *(_CHUNK.origin, named(METADATA, "MetadataIndex"), named(FILESYSTEM, "_StorageInfo"), named("torch", "Size")),
    *("offsets", "sizes", "fqn", "index", "offset", "relative_path", "length"),
    *(named(METADATA, "TensorStorageMetadata"), "properties", "size", "chunks"),
)


def store_files(
    entries: Mapping[str, TensorEntry | ValueEntry],
    ranks: int,
    folder: str = "",
    paths: Mapping[str, KeyPath] | None = None,
    attributes: Mapping[str, Any] | None = None,
    old_names: bool = False,
) -> list[OutputFile]:
    """Returns one data file for each rank, then `.metadata`. `folder` is empty or ends with a slash.

    The index has no `storage_meta`, which torch 2.3 cannot read and no version needs.
    """
    names = [f"__{rank}_0.distcp" for rank in range(ranks)]
    dtypes = dict.fromkeys(entry.array.dtype for entry in entries.values() if isinstance(entry, TensorEntry))
    shared = [*_NAMES, *(_properties(dtype, old_names) for dtype in dtypes), *names, *entries]
    fragments = Fragments(shared)
    size_of = cache(lambda shape: fragments.of(Size(shape)))
    by_rank: list[list[tuple[TensorEntry | ValueEntry, Box | None]]] = [[] for _ in range(ranks)]
    lengths = [0] * ranks
    infos = [fragments.around(_storage_info(name)) for name in names]
    before_start, before_shape, after_shape = fragments.around(_CHUNK)
    before_key, before_offset, after_offset = fragments.around(_position(HOLE, offset=HOLE))

    @lru_cache(maxsize=64)  # tensors that are cut alike are described alike
    def description(dtype: DType, shape: Shape, boxes: tuple[Box, ...]) -> Opcodes:
        chunks = (before_start + size_of(box.start) + before_shape + size_of(box.shape) + after_shape for box in boxes)
        fields = {"properties": _properties(dtype, old_names), "size": Size(shape), "chunks": joined_list(chunks)}
        return Opcodes(fragments.of(instance(METADATA, "TensorStorageMetadata", fields)))

    # An index can have millions of chunks, so their pickles are joined from fragments.
    described, places = dict[str, Inert | Opcodes](), []
    for key, entry in entries.items():
        rows: list[bytes] = []
        items: Sequence[tuple[Box | None, int, int, bytes]]
        if isinstance(entry, ValueEntry):
            items = [(None, entry.rank, sum(map(segment_size, entry.segments)), fragments.of(_position(key)))]
            described[key] = instance(METADATA, "BytesStorageMetadata")
        else:
            dtype, before = entry.array.dtype, before_key + fragments.of(key) + before_offset
            items = [
                (box, rank, entry.size_of(box), before + size_of(box.start) + after_offset)
                for box, rank in entry.chunks
            ]
            described[key] = description(dtype, entry.array.shape, tuple(chunk.box for chunk in entry.chunks))
        for box, rank, size, position in items:
            first, second, third = infos[rank]
            rows += (position, first, pickled_integer(lengths[rank]), second, pickled_integer(size), third)
            by_rank[rank].append((entry, box))
            lengths[rank] += size
        places.append(b"".join(rows))

    whole = {"state_dict_metadata": described, "planner_data": dict(paths) if paths else None}
    metadata = instance(METADATA, "Metadata", whole | {"storage_data": joined_dict(places), **(attributes or {})})
    files = [OutputFile(folder + names[r], lengths[r], partial(_segments, by_rank[r])) for r in range(ranks)]
    return [*files, OutputFile.of(folder + INDEX, [pickled(metadata, shared=shared)], commits=True)]


def _position(key: str | Opcodes, **offset: Any) -> Inert:
    return instance(METADATA, "MetadataIndex", {"fqn": key, "index": None, **offset})


def _storage_info(file_name: str) -> Inert:
    return instance(FILESYSTEM, "_StorageInfo", {"relative_path": file_name, "offset": HOLE, "length": HOLE})


@cache
def item_size(dtype: DType, shape: Shape) -> int:
    return sum(map(segment_size, plain_tensor_segments(zeros(dtype, shape))))


def _segments(items: list[tuple[TensorEntry | ValueEntry, Box | None]]) -> Iterator[Segment]:
    for entry, box in items:
        if isinstance(entry, ValueEntry):
            yield from entry.segments
        elif box is not None:
            yield from entry.segments(box)


@cache
def _properties(dtype: DType, old_names: bool) -> Inert:
    module, encoding = (SHARDED_TENSOR, "MEM_FORMAT_ENCODING") if old_names else (METADATA, "_MEM_FORMAT_ENCODING")
    layout = named("torch.serialization", "_get_layout")("torch.strided")
    state = (named("torch", dtype.name), layout, False, named(module, encoding)(0), False)
    return instance(module, "TensorProperties", state)

"""One rank's share of a tensor, from a pickled DTensor or ShardedTensor, and the tensor that the shares make."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

import numpy as np

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.pickle.walk import subclass_name
from ckpttool.core.arrays.boxes import Box, Shape, ceil_split
from ckpttool.core.arrays.dtypes import DType, dtype_named
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.formats.common.reading import mismatch
from ckpttool.formats.common.shards import Assembled
from ckpttool.storage.files import File

DTENSOR, SHARDED_TENSOR = "DTensor", "ShardedTensor"


class Cut(NamedTuple):
    """FSDP's own way to place a tensor: rank r holds part r % shards of one axis."""

    axis: int
    shards: int


@dataclass(frozen=True, slots=True)
class Share:
    dtype: DType
    shape: Shape
    """Of the whole tensor."""
    tiles: tuple[Tile, ...]
    wrapper: str | None = None
    """None for a plain tensor."""
    cut: Cut | None = None
    """None for a plain tensor, and for any other placement, as under tensor parallelism."""


def attributes(state: Any) -> dict[str, Any]:
    """Of a DTensor, whose pickled state is a dict, or that and its slots."""
    return {k: v for part in (state if isinstance(state, tuple) else [state]) for k, v in (part or {}).items()}


def field(made: Inert, name: str) -> Any:
    """torch has made several of a mesh's attributes private."""
    return made.fields.get(name, made.fields.get(f"_{name}"))


def mesh_shape(mesh: Inert) -> Shape:
    if isinstance(ranks := field(mesh, "mesh"), Array):
        return ranks.shape
    layout = field(mesh, "layout").fields
    sizes = [axis.fields["shape"] for axis in layout["axes"]] if "axes" in layout else layout["shape"]
    return tuple(int(np.prod(size)) for size in sizes)


@dataclass(frozen=True)
class Holder:
    """The rank that a file's name gives."""

    file: File
    rank: int
    world: int

    def share(self, name: str, value: Any) -> Any:
        """A `Share` for a tensor of any kind. Other values stay as they are."""
        if isinstance(value, Array):
            return Share(value.dtype, value.shape, (Tile(value.box.start, value),))
        if (wrapper := subclass_name(value)) is None:
            return value
        if wrapper not in (DTENSOR, SHARDED_TENSOR):
            raise UnsupportedError(f"{self.file.path} holds {name} as a {wrapper}, which is not read")
        _, _, (_, dtype, shape, *_), state = value.args
        parts, cut = self._dtensor(name, tuple(shape), state) if wrapper == DTENSOR else self._sharded(state)
        for box, local in parts:
            if not isinstance(local, Array):
                raise UnsupportedError(f"{self.file.path} holds {name} as a {subclass_name(local)}, which is not read")
            if local.shape != box.shape and (local.size or box.size):
                raise mismatch(f"holds {list(local.shape)} elements where its part is {box}", self.file, name)
        tiles = tuple(Tile(box.start, local) for box, local in parts if box.size)
        return Share(dtype_named(dtype.name), tuple(shape), tiles, wrapper, cut)

    def _dtensor(self, name: str, shape: Shape, state: Any) -> tuple[list[tuple[Box, Any]], Cut | None]:
        own = attributes(state)
        mesh, placements = (own["_spec"].fields[key] for key in ("mesh", "placements"))
        sizes, position = mesh_shape(mesh), tuple(field(mesh, "coordinate_on_dim"))
        ranks = field(mesh, "flatten_rank_map") or field(mesh, "flatten_mesh_list") or range(prod(sizes))
        index = int(np.ravel_multi_index(position, sizes))
        self._require_own(ranks[index])
        box, axes = Box.whole(shape), []
        for placement, size, at in zip(placements, sizes, position, strict=True):
            kind = placement.origin.name
            if kind not in ("Shard", "Replicate"):
                raise UnsupportedError(f"{self.file.path} places {name} as {kind}, which is not read; save it with DCP")
            axes.append(axis := placement.fields["dim"] % len(shape) if kind == "Shard" else None)
            if axis is not None:
                start, stop = ceil_split(box.shape[axis], size, at)
                box = box.along(axis, box.start[axis] + start, box.start[axis] + stop)
        *outer, last = axes
        usual = outer in ([], [None]) and prod(sizes) == self.world and index == self.rank
        return [(box, own["_local_tensor"])], Cut(last, sizes[-1]) if usual and last is not None else None

    def _sharded(self, state: Any) -> tuple[list[tuple[Box, Any]], Cut | None]:
        shards, _, group, *_ = state
        self._require_own(group.fields["global_rank"])
        parts = []
        for shard in shards:
            stated = shard.fields["metadata"].fields
            parts.append((Box(tuple(stated["shard_offsets"]), tuple(stated["shard_sizes"])), shard.fields["tensor"]))
        size = group.fields["local_world_size"]
        return parts, Cut(0, size) if group.fields["local_rank"] == self.rank % size else None

    def _require_own(self, recorded: int) -> None:
        if recorded != self.rank:
            raise mismatch(f"was written by rank {recorded}", self.file)


def assembled(name: str, shares: Mapping[str, Share]) -> Assembled:
    """`shares` go by their file. A box that several ranks hold counts once, and the others are its replicas."""
    first = next(iter(shares.values()))
    for path, share in shares.items():
        if (share.dtype, share.shape, share.wrapper) != (first.dtype, first.shape, first.wrapper):
            own, usual = (f"a {s.dtype} {s.wrapper or 'tensor'} {list(s.shape)}" for s in (share, first))
            raise damaged(Code.LAYOUT_MISMATCH, f"holds {own}, and rank 0 {usual}", path, name)
    return Assembled.of(first.dtype, first.shape, (tile for share in shares.values() for tile in share.tiles))

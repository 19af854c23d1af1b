"""Reads and writes `metadata.pkl`, which says how each tensor is spread over a device mesh."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import product
from math import prod
from typing import Any

from ckpttool.containers.pickle.read import integers, unpickle
from ckpttool.containers.pickle.write import pickled
from ckpttool.containers.signatures import wrong_content
from ckpttool.containers.torch.read import checked_bytes
from ckpttool.core.arrays.boxes import Box, Shape, ceil_split, row_major_strides
from ckpttool.core.arrays.dtypes import DTYPES, DType
from ckpttool.core.arrays.records import Record
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.limits import RANKS, check_shape
from ckpttool.core.state import Topology
from ckpttool.formats.common.reading import as_damage
from ckpttool.formats.titan import rank_file_name
from ckpttool.storage.files import File

REPLICATE, SHARD = "dp_replicate", "dp_shard"
_VERSION, _DTENSOR = "2.0", "DTensorShardingMetadata"


@dataclass(frozen=True, eq=False)
class Mesh:
    shape: Shape
    ranks: tuple[int, ...]
    names: tuple[str, ...] | None = None
    """None for the mesh under which a plain tensor is listed."""
    device: str = "cuda"

    @cached_property
    def positions(self) -> dict[int, Shape]:
        return dict(zip(self.ranks, product(*map(range, self.shape)), strict=True))

    def size_of(self, *axes: str) -> int:
        return prod(size for name, size in zip(self.names or (), self.shape, strict=False) if name in axes)


@dataclass(frozen=True)
class Cut:
    axis: int
    split_factor: int | None = None
    """Of a strided shard: how many parts the mesh's later axes cut the same axis into, before this one does."""


@dataclass(frozen=True)
class Spread:
    """This says which part of one tensor each rank of a mesh holds."""

    dtype: DType
    shape: Shape
    mesh: Mesh
    cuts: tuple[Cut | None, ...]
    """For each axis of the mesh. None means replicated."""

    @property
    def is_plain(self) -> bool:
        return self.mesh.names is None and not any(self.cuts)

    def box_of(self, rank: int) -> Box:
        box, position = Box.whole(self.shape), self.mesh.positions[rank]
        cuts = [(at, cut) for at, cut in enumerate(self.cuts) if cut]
        for at, cut in sorted(cuts, key=lambda pair: (1, -pair[0]) if pair[1].split_factor else (0, pair[0])):
            start, stop = ceil_split(box.shape[cut.axis], self.mesh.shape[at], position[at])
            box = box.along(cut.axis, box.start[cut.axis] + start, box.start[cut.axis] + stop)
        return box


@dataclass(frozen=True)
class Index:
    world: int
    items: Mapping[str, Mapping[str, Spread]]
    """By item, and then by the tensor's dotted path in it. An item such as the scheduler is not listed."""
    is_flat: bool = True
    """Each path is a single key."""

    @cached_property
    def topology(self) -> Topology:
        meshes = {spread.mesh for own in self.items.values() for spread in own.values()}
        dense = next((mesh for mesh in meshes if SHARD in (mesh.names or ())), None)
        if dense is None:
            return Topology(ranks=self.world)
        ep, pp = max(mesh.size_of("ep") for mesh in meshes), self.world // len(dense.ranks)
        return Topology(tp=dense.size_of("tp"), pp=pp, dp=dense.size_of(REPLICATE, SHARD), ep=ep, ranks=self.world)

    def dp_rank(self, rank: int) -> int:
        """The axes go pipeline, data, context and tensor, from the outside in."""
        dp = self.topology.dp or self.world
        return rank // (self.world // (self.topology.pp or 1) // dp) % dp


def read_index(file: File) -> Index:
    if finding := wrong_content(whole := Record(file, 0, file.size)):
        raise DamagedError(finding)
    saved = unpickle(checked_bytes(whole), file.path)
    with as_damage("is no valid index", file.path):
        if saved["version"] != _VERSION:
            raise UnsupportedError(f"{file.path} has the version {saved['version']!r:.20}, and {_VERSION} is read")
        (world,) = integers([saved["world_size"]])
        parser, items, is_flat = _Parser(file, RANKS.check(world, file.path)), {}, True
        for item, entry in saved["metadata"].items():
            parser.check_layouts(item, entry["rank_to_layout_info"])
            paths = [(json.loads(text), groups) for text, groups in entry["nested_path_to_metadata"].items()]
            items[item] = {".".join(map(str, path)): parser.spread(groups) for path, groups in paths}
            is_flat &= all(len(path) == 1 for path, _ in paths)
        return Index(world, items, is_flat)


class _Parser:
    def __init__(self, file: File, world: int) -> None:
        self._path, self._world = file.path, world
        self._meshes: dict[int, Mesh] = {}

    def check_layouts(self, item: str, layouts: Mapping[int, Any]) -> None:
        if not layouts or layouts.keys() != set(range(self._world)):
            raise ValueError(f"{item} does not list the files of {self._world} ranks")
        for rank, layout in layouts.items():
            if layout and layout["file_path"] != rank_file_name(item, rank):
                raise UnsupportedError(f"{self._path} gives {item} a layout of the job's own, which is not read")

    def spread(self, groups: list[Any]) -> Spread:
        first, *others = (self._of_group(group["sharding_metadata"]) for group in groups)
        if any((own.shape, own.cuts, own.mesh.ranks) != (first.shape, first.cuts, first.mesh.ranks) for own in others):
            raise UnsupportedError(f"{self._path} places one tensor on several meshes, which is not read")
        return first

    def _of_group(self, packed: Mapping[str, Any]) -> Spread:
        if packed["type"] != _DTENSOR:
            raise UnsupportedError(f"{self._path} places a tensor by {packed['type']!r:.80}, which is not read")
        data = packed["data"]
        shape, mesh = integers(data["global_shape"]), self._mesh(data["mesh_spec"])
        check_shape(shape, self._path)
        cuts = tuple(_cut(placement, len(shape)) for placement in data["placements"])
        for at, (cut, _) in enumerate(zip(cuts, mesh.shape, strict=True)):
            later = (
                n for c, n in zip(cuts[at + 1 :], mesh.shape[at + 1 :], strict=True) if cut and c and c.axis == cut.axis
            )
            if cut and cut.split_factor not in (None, prod(later)):
                raise UnsupportedError(
                    f"{self._path} has a strided shard that is no box of its tensor, and is not read"
                )
        return Spread(DTYPES[data["dtype"].removeprefix("torch.")], shape, mesh, cuts)

    def _mesh(self, spec: Mapping[str, Any]) -> Mesh:
        if id(spec) not in self._meshes:  # tensors share theirs, and it lists every rank
            shape, ranks, names = integers(spec["mesh_shape"]), tuple(spec["mesh_data"]), spec["mesh_dim_names"]
            if min(shape) < 1 or not prod(shape) == len(ranks) == len(set(ranks) & set(range(self._world))):
                raise ValueError(f"a mesh of shape {list(shape)} does not fit its ranks")
            self._meshes[id(spec)] = Mesh(shape, ranks, tuple(names) if names else None, str(spec["device_type"]))
        return self._meshes[id(spec)]


def _cut(placement: Mapping[str, Any], dimensions: int) -> Cut | None:
    if placement["type"] == "Replicate":
        return None
    is_strided = {"Shard": False, "StridedShard": True}[placement["type"]]
    return Cut(range(dimensions)[placement["dim"]], placement["split_factor"] if is_strided else None)


def index_bytes(index: Index) -> bytes:
    """Lists each tensor for the GPU and for the CPU. The job reads its own files if either entry fits it."""

    @cache  # so that the pickle holds each once
    def spec(mesh: Mesh, device: str) -> dict[str, Any]:
        return {"device_type": device, "mesh_shape": mesh.shape, "mesh_data": mesh.ranks, "mesh_dim_names": mesh.names}

    def groups(spread: Spread) -> Iterator[dict[str, Any]]:
        for device in dict.fromkeys((spread.mesh.device, "cuda", "cpu")):
            data = {
                "global_shape": list(spread.shape),
                "dtype": f"torch.{spread.dtype.name}",
                "stride": list(row_major_strides(spread.shape)),
                "mesh_spec": spec(spread.mesh, device),
                "placements": list(map(_placement, spread.cuts)),
            }
            yield {"sharding_metadata": {"type": _DTENSOR, "data": data}, "ranks": spread.mesh.ranks}

    items = {
        item: {
            "nested_path_to_metadata": {json.dumps([key]): list(groups(spread)) for key, spread in own.items()},
            "rank_to_layout_info": dict.fromkeys(range(index.world)),
        }
        for item, own in index.items.items()
    }
    return pickled({"metadata": items, "world_size": index.world, "version": _VERSION})


def _placement(cut: Cut | None) -> dict[str, Any]:
    if cut is None:
        return {"type": "Replicate"}
    if cut.split_factor is None:
        return {"type": "Shard", "dim": cut.axis}
    return {"type": "StridedShard", "dim": cut.axis, "split_factor": cut.split_factor}

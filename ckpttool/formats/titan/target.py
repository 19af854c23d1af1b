"""Cuts whole tensors into the files of every rank of the target job.

The job reads its own files if the index equals its meshes. Otherwise it cuts the tensors itself, and then loads
nothing but tensors, so that its first step runs at the rate that it started with. The meshes must therefore be exact.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

from ckpttool.containers.pickle.inert import Size, named
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.boxes import row_major_strides
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import crop
from ckpttool.core.errors import UsageError
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.core.state import Topology
from ckpttool.formats.common.dcp_store import grid
from ckpttool.formats.dcp.write.assemble import launch_settings
from ckpttool.formats.plan import Request, require_divisor
from ckpttool.formats.titan import INDEX, TITLE, rank_file_name
from ckpttool.formats.titan.index import REPLICATE, SHARD, Cut, Index, Mesh, Spread, index_bytes
from ckpttool.formats.titan.reader import Saved

MANAGER = {"checkpointer": "TorchCheckpointingManager.Config()"}
Items = Mapping[str, Mapping[str, Any]]
"""Whole tensors and other values, by item and key."""


@dataclass(frozen=True)
class Target:
    dp: int
    replicas: int = 1
    like: Index | None = None

    @staticmethod
    def of(request: Request, replicas: int | None, usual_dp: int) -> Target:
        like = request.like.native if request.like else None
        if request.like and not isinstance(like, Saved):
            raise UsageError(f"--like must be a save of {TITLE}, and this one is {request.like.format}")
        has = like.index.topology if like else Topology(dp=request.dp)
        for axis in ("tp", "pp", "ep", "dp"):
            if getattr(request, axis) not in (None, getattr(has, axis) or 1):
                cause = f"--like has {has}" if like else f"--{axis} needs --like PATH, a save of the job from any step"
                raise UsageError(f"{TITLE} needs the job's exact meshes, and {cause}")
        if like is None:
            require_divisor("replicate", replicas or 1, {"data-parallel ranks": request.dp or usual_dp})
            return Target(request.dp or usual_dp, replicas or 1)
        own = max((s.mesh.size_of(REPLICATE) for item in like.index.items.values() for s in item.values()), default=1)
        if replicas not in (None, own):
            raise UsageError(f"--set replicate={replicas} contradicts --like, which has {own}")
        return Target(has.dp or like.index.world, own, like.index)

    @property
    def world(self) -> int:
        return self.like.world if self.like else self.dp

    @property
    def topology(self) -> Topology:
        return self.like.topology if self.like else Topology(tp=1, pp=1, dp=self.dp, ep=1, ranks=self.dp)

    @property
    def launch(self) -> dict[str, Any]:
        own = self.topology
        settings = launch_settings(grid.Mesh(own.pp or 1, self.dp, own.tp or 1, self.replicas), titan=True)
        experts = {"parallelism.expert_parallel_degree": own.ep} if (own.ep or 1) > 1 else {}
        return settings | {"NGPU": self.world} | experts | MANAGER

    def dp_rank(self, rank: int) -> int:
        return self.like.dp_rank(rank) if self.like else rank

    @cached_property
    def _everyone(self) -> Mesh:
        return Mesh((self.world,), tuple(range(self.world)))

    @cached_property
    def _mesh(self) -> Mesh:
        sizes = ({REPLICATE: self.replicas} if self.replicas > 1 else {}) | {SHARD: self.dp // self.replicas}
        return Mesh(tuple(sizes.values()), self._everyone.ranks, tuple(sizes))

    def spread(self, item: str, key: str, array: Array, axis: int | None) -> Spread:
        """`axis` is the one that FSDP cuts, or None for a plain tensor."""
        if own := self.like and self.like.items.get(item, {}).get(key):
            if own.shape != array.shape:
                raise UsageError(f"--like has {key} as {list(own.shape)}, and the source as {list(array.shape)}")
            return replace(own, dtype=array.dtype)
        if axis is None:
            return Spread(array.dtype, array.shape, self._everyone, (None,))
        if self.like:
            raise UsageError(f"--like holds another model or optimizer: only the source has {item}.{key}")
        return Spread(array.dtype, array.shape, self._mesh, (*[None] * (self.replicas > 1), Cut(axis)))

    def files(self, items: Items, spreads: Mapping[str, Mapping[str, Spread]], home: str) -> Iterator[OutputFile]:
        for item, content in items.items():
            listed = self.like.items.get(item, {}) if self.like and item in spreads else {}
            if lacking := sorted(listed.keys() - content.keys()):
                raise UsageError(f"--like holds another model or optimizer: only it has {item}.{lacking[0]}")
            for rank in range(self.world):
                segments = partial(_segments, content, spreads.get(item, {}), rank)
                yield OutputFile.lazy(home + rank_file_name(item, rank), segments)
        yield OutputFile.of(home + INDEX, [index_bytes(Index(self.world, spreads))], commits=True)


def _segments(content: Mapping[str, Any], spreads: Mapping[str, Spread], rank: int) -> list[Segment]:
    held = {}
    for key, value in content.items():
        if (spread := spreads.get(key)) is None or spread.is_plain:
            held[key] = value
        elif rank in spread.mesh.positions:
            held[key] = _dtensor(value, crop(value, spread.box_of(rank)))
    return torch_segments(held)


def _dtensor(whole: Array, local: Array) -> Any:
    """Pickles a DTensor without its mesh, which each release of torch pickles anew. The job takes only `local`."""
    kind, layout = named("torch.distributed.tensor", "DTensor"), named("torch.serialization", "_get_layout")
    shape, strides, cpu = Size(whole.shape), row_major_strides(whole.shape), named("torch", "device")("cpu")
    outer = (kind, named("torch", whole.dtype.name), shape, strides, 0, layout("torch.strided"), cpu, False)
    rebuild, state = named("torch._utils", "_rebuild_wrapper_subclass"), (None, {"_local_tensor": local, "_spec": None})
    return named("torch._tensor", "_rebuild_from_type_v2")(rebuild, kind, outer, state)

"""Pickles a rank's part of a tensor as the target job's torch does, after the pattern of one that it saved.

Loading does not reshard, and compares the pickled mesh with the live one, so the pattern's form is kept.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from ckpttool.containers.pickle.inert import Inert, Size, instance, named
from ckpttool.containers.pickle.walk import subclass_name
from ckpttool.core.arrays.boxes import Box, Shape, ceil_split, row_major_strides
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.arrays.views import crop
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.fsdp.shares import DTENSOR, attributes, field, mesh_shape

# Every storage is written for the CPU, as with `offload_to_cpu`. Loading moves it; the mesh keeps its device type.
_CPU = named("torch", "device")("cpu")


@dataclass(frozen=True)
class Grid:
    replicas: int
    shards: int

    @property
    def world(self) -> int:
        return self.replicas * self.shards


@dataclass(frozen=True)
class Wrapper:
    """Wraps the parts of one rank of the target."""

    pattern: Inert
    grid: Grid
    rank: int

    def wrap(self, array: Array, axis: int, spelled: Callable[[Array], Any] = lambda local: local) -> Any:
        """`spelled` turns the local part of a DTensor into what is pickled."""
        dtype, strides = named("torch", array.dtype.name), row_major_strides(array.shape)
        rebuild, kind, (_, _, _, _, _, layout, _, *rest), _ = self.pattern.args
        if subclass_name(self.pattern) == DTENSOR:
            state: Any = self._dtensor(array, axis, (Size(array.shape), strides, dtype))
            state[1]["_local_tensor"] = spelled(state[1]["_local_tensor"])
        else:
            state = self._sharded_tensor(array)
        outer = (kind, dtype, Size(array.shape), strides, 0, layout, _CPU, *rest)
        return self.pattern.origin(rebuild, kind, outer, state)

    def _box(self, array: Array, axis: int, rank: int) -> Box:
        return array.box.along(axis, *ceil_split(array.shape[axis], self.grid.shards, rank % self.grid.shards))

    def _dtensor(self, array: Array, axis: int, meta: tuple[Any, ...]) -> Any:
        spec, mesh = attributes(self.pattern.args[3])["_spec"], self._mesh
        shard, outer = spec.fields["placements"][-1], len(field(mesh, "coordinate_on_dim")) - 1
        changes = {
            "mesh": mesh,
            "placements": (*[instance(shard.origin.module, "Replicate", {})] * outer, shard.with_fields(dim=axis)),
            "tensor_meta": _like(spec.fields["tensor_meta"], *meta),
            "_hash": None,
        }
        if order := spec.fields.get("shard_order"):
            changes["shard_order"] = (_like(order[0], axis, (outer,)),)
        local = crop(array, self._box(array, axis, self.rank))
        return None, {"_local_tensor": local, "_spec": spec.with_fields(**changes)}

    @cached_property
    def _mesh(self) -> Inert:
        old: Inert = attributes(self.pattern.args[3])["_spec"].fields["mesh"]
        two_axes = self.grid.replicas > 1 or mesh_shape(old)[:-1] == (1,)
        sizes = (self.grid.replicas, self.grid.shards) if two_axes else (self.grid.shards,)
        replica, shard = divmod(self.rank, self.grid.shards)
        ranks = np.arange(self.grid.world, dtype=np.int32)
        table = ranks.reshape(sizes)
        names = field(old, "mesh_dim_names")
        if names and len(names) != len(sizes):
            names = ("ddp", *names)[-len(sizes) :]
        # torch numbers process groups as it makes them. Those of a saved mesh are not used to communicate.
        groups = {"0": ranks}
        if len(sizes) == 2:
            groups = {str(1 + shard): table[:, shard], str(1 + self.grid.shards + replica): table[replica]}
        position = (replica, shard)[-len(sizes) :]
        values = {
            "mesh": constant(table),
            "rank_map": constant(ranks),
            "flatten_rank_map": tuple(ranks.tolist()),
            "flatten_mesh_list": tuple(ranks.tolist()),
            "mesh_dim_names": names,
            "coordinate_on_dim": list(position) if isinstance(field(old, "coordinate_on_dim"), list) else position,
            "rank": self.rank,
            "dim_group_names": list(groups),
            "dim_group_infos": [(f"ptd:{name}", members.tolist(), name) for name, members in groups.items()],
            "root_mesh": None,
            "flatten_mapping": {},
            "hash": None,
        }
        if layout := field(old, "layout"):
            values["layout"] = _layout(layout, mesh_shape(old), sizes)
        return old.with_fields(**{key: values[bare] for key in old.fields if (bare := key.lstrip("_")) in values})

    def _sharded_tensor(self, array: Array) -> Any:
        shards, metadata, group, spec, init_rrefs = self.pattern.args[3]
        stated = metadata.fields["shards_metadata"][0]
        parts, local = [], []
        for rank in range(self.grid.world):
            if not (box := self._box(array, 0, rank)).shape[0]:
                break  # a rank without rows has no shard
            device = stated.fields["placement"].with_fields(_rank=rank, _device=_CPU)
            parts.append(_with(stated, shard_offsets=list(box.start), shard_sizes=list(box.shape), placement=device))
            if rank == self.rank:
                local.append(_with(shards[0], tensor=crop(array, box), metadata=parts[-1]))
        old = metadata.fields["tensor_properties"]
        properties = instance(old.origin.module, old.origin.name, (named("torch", array.dtype.name), *old.state[1:]))
        world = self.grid.world
        return (
            local,
            metadata.with_fields(shards_metadata=parts, size=Size(array.shape), tensor_properties=properties),
            group.with_fields(
                local_rank=self.rank, global_rank=self.rank, local_world_size=world, global_world_size=world
            ),
            spec.with_fields(placements=[part.fields["placement"] for part in parts])
            if "placements" in spec.fields
            else spec.with_fields(shards=parts),
            init_rrefs,
        )


def _layout(old: Inert, old_sizes: Shape, sizes: Shape) -> Inert:
    strides = row_major_strides(sizes)
    if "axes" in old.fields:
        # torch drops a length of 1 from an axis.
        axes = [((size,), (stride,)) if size > 1 else ((), ()) for size, stride in zip(sizes, strides, strict=True)]
        return old.with_fields(axes=tuple(old.fields["axes"][0].with_fields(shape=n, stride=s) for n, s in axes))
    if old.fields != {"shape": old_sizes, "stride": row_major_strides(old_sizes)}:
        raise UnsupportedError("this torch pickles its device mesh in an unknown form; convert --to dcp instead")
    return old.with_fields(shape=sizes, stride=strides)


def _like(named_tuple: Inert, *values: Any) -> Inert:
    return Inert.__new__(type(named_tuple), *values)


def _with(made: Inert, **changes: Any) -> Inert:
    """`with_fields`, also for a class that keeps its attributes in slots."""
    copy = made.with_fields(**changes)
    if isinstance(made.state, tuple):
        copy.state = (None, copy.state)
    return copy

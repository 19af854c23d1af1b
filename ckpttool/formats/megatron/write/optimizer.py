"""Lays out the optimizer's part of the output: its entries in the store, and its entry in the common dict."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.pickle.inert import named
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry, ValueEntry
from ckpttool.formats.common.shards import Arrays
from ckpttool.formats.megatron.buffers.buckets import Bucket, aligned, bucket_size, pack
from ckpttool.formats.megatron.buffers.flat import by_buffer
from ckpttool.formats.megatron.layout.objects import ObjectKey, held
from ckpttool.formats.megatron.layout.optimizer import IS_EXPERT, SHARDING_TYPE, Group, Layout, Optimizer, groups_for
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.remainders import remainder_of
from ckpttool.formats.megatron.layout.settings import keeps_quantized_weights
from ckpttool.formats.megatron.layout.slots import Modules, Rank, has_known_place, optimizer_ranks
from ckpttool.formats.megatron.write.target import Target
from ckpttool.formats.megatron.write.tensors import WholeTensors, global_rank, replica_count
from ckpttool.training.optimizers.builtin import ADAM, SGD
from ckpttool.training.optimizers.registry import shown_in
from ckpttool.training.optimizers.state import step_tensor

Entries = Iterator[tuple[str, TensorEntry | ValueEntry]]


@dataclass(frozen=True)
class OptimizerWriter:
    optimizer: Optimizer
    parameters: Mapping[str, Parameter]
    arrays: Arrays
    target: Target
    links_before: int = 0
    """Those of another optimizer, which leads the chain."""

    @property
    def _trained(self) -> list[Parameter]:
        names = {name for role, arrays in self.arrays.items() if role != Role.MODEL for name in arrays}
        return [parameter for parameter in self.parameters.values() if parameter.name in names]

    def common(self) -> Any:
        """One entry for each optimizer of the chain, or that entry alone."""
        return dict(enumerate(links)) if len(links := self.links()) > 1 else links[0]

    def links(self) -> list[dict[str, Any]]:
        return [self._link(groups) for groups in self._chain()]

    def entries(self, whole: WholeTensors) -> Entries:
        states, layout = self._states(), self.target.layout
        if layout is Layout.DP_RESHARDABLE:
            yield from self._flat_entries(states)
            return
        master = "fp32_param" if layout is Layout.NON_DISTRIBUTED else "param"
        for role, arrays in states.items():
            yield from whole.entries(arrays, f"optimizer.state.{master if role == Role.MASTER else role}.")

    def _states(self) -> Arrays:
        """The distributed optimizer has masters of everything; the other has none of what is in fp32 already."""
        weights, trained = self.arrays[Role.MODEL], self._trained
        states = {role: arrays for role, arrays in self.arrays.items() if role not in (Role.MODEL, Role.MASTER)}
        distributed = self.target.layout is not Layout.NON_DISTRIBUTED
        if distributed and any(shown_in(group) is SGD for group in self.optimizer.groups):
            raise UnsupportedError("Megatron's distributed optimizer does not run SGD; use non_distributed")
        masters = {
            p.name: self.arrays.get(Role.MASTER, {}).get(p.name) or cast(weights[p.name], FLOAT32)
            for p in trained
            if distributed or p.dtype is not FLOAT32
        }
        if self.target.remainders:
            masters |= {p.name: remainder_of(cast(masters[p.name], FLOAT32)) for p in trained if p.dtype is BFLOAT16}
        if distributed and not states:  # saved before the first step
            states = {role: {p.name: zeros(FLOAT32, p.shape) for p in trained} for role in ADAM.roles}
        return {Role.MASTER: masters, **states}

    def _chain(self) -> list[list[Group]]:
        """The groups of each optimizer. Those of experts are the dense ones over again, as far as experts use them."""
        dense = [group for group in self.optimizer.groups if not group.get(IS_EXPERT)]
        saved = [group for group in self.optimizer.groups if group.get(IS_EXPERT)]
        experts = [parameter for parameter in self._trained if parameter.is_expert]
        if not (experts and self.target.grid.separates_experts):
            if experts and not all({**group, IS_EXPERT: False} in dense for group in saved):
                raise UnsupportedError("the experts' optimizer has settings of its own, which EP 1 cannot hold")
            return [dense]
        used = {id(group) for p in experts for group in groups_for(p, dense, self.target.settings)}
        return [dense, saved or [{**group, IS_EXPERT: True} for group in dense if id(group) in used]]

    def _link(self, groups: Sequence[Group]) -> dict[str, Any]:
        layout = self.target.layout
        if layout is Layout.DP_RESHARDABLE:
            return {SHARDING_TYPE: layout.value}
        if layout is Layout.FULLY_RESHARDABLE:
            return {**self._saved(groups), SHARDING_TYPE: layout.value}
        link = self._saved(groups)
        if self.arrays.keys() <= {Role.MODEL, Role.MASTER}:  # the loader looks into it, and no tensor brings it along
            link["optimizer"]["state"] = {}
        # Only torch's own Adam has this setting. It counts steps for each parameter, not in the group.
        if self.optimizer.step is not None and any("amsgrad" in group for group in groups):
            step = step_tensor(self.optimizer.step)
            link["optimizer"] = {"state": {"common_step": step}, "param_groups": [dict(group) for group in groups]}
        return dict(link["optimizer"]) if all(p.dtype is FLOAT32 for p in self._trained) else link

    def _saved(self, groups: Sequence[Group]) -> dict[str, Any]:
        step = {} if self.optimizer.step is None else {"step": self.optimizer.step}
        scaler = {} if self.optimizer.scaler is None else {"grad_scaler": dict(self.optimizer.scaler)}
        return {"optimizer": {"param_groups": [{**group, **step} for group in groups]}, **scaler}

    def _flat_entries(self, states: Arrays) -> Entries:
        modules, chain, grid = self._modules(), self._chain(), self.target.grid
        size = bucket_size(self.target.settings, grid, modules)
        for link, groups in enumerate(chain):
            for index, rank in enumerate(optimizer_ranks(grid, experts=link > 0, separate=len(chain) > 1)):
                chained = f"chained_{self.links_before + link}." * (self.links_before + len(chain) > 1)
                prefix = f"{chained}optimizer.distributed.dp_group_idx_{index}."
                buffers = [
                    (dtype, pack(slots, size if chunk == rank.pp == 0 else None))
                    for chunk, own in enumerate(modules.chunks(rank))
                    for dtype, slots in by_buffer(own).items()
                ]
                if buffers:
                    yield from self._rank_entries(prefix, rank, groups, buffers, states)

    def _modules(self) -> Modules:
        target, trained = self.target, self._trained
        unplaced = {p.leaf for p in trained if not has_known_place(p) or (target.grid.tp > 1 and not p.axis_known)}
        if unplaced or target.order.names is not None or target.grid.stages is None:
            which = some_of(sorted(unplaced)) or "this job's layers"
            raise UnsupportedError(f"the place of {which} in flat buffers is not known; use fully_reshardable")
        if keeps_quantized_weights(target.settings):
            raise UnsupportedError("flat buffers are not written for FP8 or FP4 parameters; use fully_reshardable")
        frozen = frozenset(self.parameters) - {parameter.name for parameter in trained}
        return Modules(self.parameters.values(), target.grid, target.grid.stages, replace(target.order, frozen=frozen))

    def _rank_entries(
        self, prefix: str, rank: Rank, groups: Sequence[Group], buffers: list[tuple[str, list[Bucket]]], states: Arrays
    ) -> Entries:
        grid, settings = self.target.grid, self.target.settings
        shards, instances = replica_count(grid, rank), settings.get("num_distributed_optimizer_instances") or 1
        shards //= instances if shards % instances == 0 else 1
        multiple = math.lcm(shards, 2**16 if settings.get("ddp_pad_buckets_for_high_nccl_busbw") else 128)
        objects = self._saved(groups)
        for name, unit in {"per_bucket_numel": multiple, "per_bucket_numel_unpadded": 1}.items():
            objects[name] = [{self._dtype_key(dtype): [aligned(b.length, unit) for b in own]} for dtype, own in buffers]
        for name, value in objects.items():
            yield str(ObjectKey(prefix + name)), ValueEntry(torch_segments(held(value)), global_rank(grid, rank, 0))
        for buffer, (dtype, buckets) in enumerate(buffers):
            for index, bucket in enumerate(buckets):
                share = aligned(bucket.length, multiple) // shards
                chunks = [Chunk(box, global_rank(grid, rank, box.start[0] // share)) for box in _pieces(bucket, share)]
                key = f"{prefix}gbuf_idx_{buffer}.dtype_{self._dtype_key(dtype)}.bucket_idx_{index}."
                for role, arrays in states.items():
                    yield key + ("param" if role == Role.MASTER else role), TensorEntry(_filled(bucket, arrays), chunks)

    def _dtype_key(self, dtype: str) -> Any:
        if self.target.version >= 3.1:
            return f"param_torch:{dtype}"
        widened = self.target.settings.get("accumulate_allreduce_grads_in_fp32", dtype == BFLOAT16.name)
        return named("torch", dtype), named("torch", FLOAT32.name if widened else dtype)


def _pieces(bucket: Bucket, share: int) -> Iterator[Box]:
    """Each parameter and each gap is a chunk, cut again where data-parallel ranks meet."""
    borders = {*range(0, bucket.length, share), bucket.length, *bucket.borders}
    return (Box((start,), (stop - start,)) for start, stop in itertools.pairwise(sorted(borders)))


def _filled(bucket: Bucket, arrays: Mapping[str, Array]) -> Array:
    parts: list[Array] = []
    stops = [offset for _, offset in bucket.placed[1:]] + [bucket.length]
    for (slot, offset), stop in zip(bucket.placed, stops, strict=True):
        parts.append(flatten(slot.cut(arrays[slot.parameter.name])))
        if gap := stop - offset - slot.size:
            parts.append(zeros(parts[-1].dtype, (gap,)))
    return concatenate(parts)

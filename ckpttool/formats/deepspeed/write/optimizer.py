"""Puts the optimizer's state in the form that each of DeepSpeed's wrappers saves."""

from __future__ import annotations

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import starmap
from typing import Any

from ckpttool.containers.pickle.inert import instance, named
from ckpttool.containers.torch.tensors import in_stored_order
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.tiling import concatenate, pad
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.grouping import nested
from ckpttool.core.tensors import Role
from ckpttool.formats.deepspeed.layout import muon
from ckpttool.formats.deepspeed.layout.client_state import map_arrays
from ckpttool.formats.deepspeed.layout.experts import expert_ranks, local_name
from ckpttool.formats.deepspeed.layout.job import DEFAULT_SUB_GROUP_SIZE, Group, Job, Wrapper
from ckpttool.formats.deepspeed.layout.optimizer_state import STAGE0_SCALER_KEYS
from ckpttool.formats.deepspeed.layout.partitions import FlatGroup, Scattered, alignment_gaps, round_robin, sub_groups
from ckpttool.formats.deepspeed.write.rank_shards import Holding
from ckpttool.training.groups import numbered_state

_SCALERS = "deepspeed.runtime.fp16.loss_scaler"
_PARTITIONS = "the flat partitions"


def _scaler_entries(job: Job) -> dict[str, Any]:
    """The loader installs the pickled scaler as it is, so it has to be of DeepSpeed's own class."""
    dynamic = bool(job.scaling.get("dynamic"))
    scaler = instance(_SCALERS, "DynamicLossScaler" if dynamic else "LossScaler", {"cur_scale": 1.0, **job.scaling})
    scaler.state["dynamic"] = dynamic
    return {"loss_scaler": scaler, "dynamic_loss_scale": dynamic, "overflow": job.wrapper_state.get("overflow", False)}


def _stage_entry(stage: int) -> Any:
    return named("deepspeed.runtime.zero.config", "ZeroStageEnum")(stage)


def _moments(arrays: Mapping[str, Array]) -> dict[str, Array]:
    return {role: array for role, array in arrays.items() if role != Role.MASTER}


def _of_ep_rank(held: Holding, group: Group, ep: int, ep_rank: int) -> dict[str, str]:
    """A group's parameters on one expert-parallel rank, with the name that each has there."""
    return {name: local for name in group.names if (local := local_name(held.job.experts, name, ep, ep_rank))}


def _untouched(unknown: Mapping[str, Any]) -> dict[str, Any]:
    """BLAS rounds by the order in memory, and an optimizer such as SOAP magnifies the difference."""
    return {key: map_arrays(value, key, lambda _, array: in_stored_order(array)) for key, value in unknown.items()}


def whole_state(held: Holding, ep_rank: int = 0) -> dict[str, Any]:
    """Stage 0."""
    job, wrapper = held.job, held.job.layout.wrapper
    members = [list(_of_ep_rank(held, group, job.ep, ep_rank)) for group in held.groups]

    def joined(names: list[str]) -> Mapping[str, Array]:
        return {role: concatenate([flatten(held.states[name][role]) for name in names]) for role in held.roles(names)}

    if wrapper is Wrapper.FUSED:
        tensors = [[(joined(names), held.scalars(names))] for names in members]
    else:
        tensors = [[(held.states[name], held.scalars([name])) for name in names] for names in members]
    states = [[{**_untouched(scalars), **_moments(arrays)} for arrays, scalars in group] for group in tensors]
    inner = held.coder.state_dict(numbered_state(held.groups, states))
    if wrapper is Wrapper.PLAIN:
        return inner
    masters = [[arrays[Role.MASTER] for arrays, _ in group] for group in tensors]
    scaling = {"cur_scale": 1.0, "cur_iter": job.engine.get("global_steps", 0), **job.scaling}
    state: dict[str, Any] = {"dynamic_loss_scale": bool(scaling.get("dynamic"))}
    state |= {key: scaling[key] for key in STAGE0_SCALER_KEYS if key in scaling}
    if wrapper is Wrapper.FUSED and job.is_recent and held.is_bf16:
        state = {}
    state["optimizer_state_dict"] = inner
    if wrapper is Wrapper.UNFUSED:
        return {**state, "fp32_groups": masters}
    return {**state, "fp32_groups_flat": [flat for (flat,) in masters], "clip_grad": job.wrapper_state["clip_grad"]}


def universal_index(held: Holding) -> dict[str, Any]:
    job, inner = held.job, numbered_state(held.groups, [[held.scalars(group.names)] for group in held.groups])
    state = {**_scaler_entries(job), **job.clipping, "zero_stage": _stage_entry(job.layout.stage)}
    return {**state, "ds_version": job.version, "optimizer_state_dict": inner, "param_groups": inner["param_groups"]}


@dataclass(frozen=True)
class _Flat:
    """One group, for the ranks that have the same experts."""

    names: Mapping[str, str]
    """In the flat order, with the name that each has on these ranks."""
    position: Mapping[str, int]
    """In the optimizer's order."""
    sizes: Sequence[int]
    gaps: list[int]
    layout: FlatGroup
    arrays: Mapping[str, Array]
    order: Sequence[str]

    def addresses(self, rank: int) -> OrderedDict[str, Any]:
        """Where each parameter lies in a partition. Only DeepSpeed's converter reads this."""
        low, high, starts = rank * self.layout.partition, (rank + 1) * self.layout.partition, self.layout.starts
        found = []
        for index in range(max(bisect_right(starts, low) - 1, 0), bisect_right(starts, high - 1)):
            start, stop = max(starts[index], low), min(starts[index] + self.sizes[index], high)
            if start < stop:
                found.append((self.order[index], {"numel": stop - start, "start": start - low}))
        return OrderedDict(
            (self.names[name], instance("deepspeed.utils.tensor_fragment", "fragment_address", address))
            for name, address in sorted(found, key=lambda pair: self.position[pair[0]])
        )


class FlatStates:
    """Stages 1 and 2, and BF16_Optimizer."""

    def __init__(self, held: Holding) -> None:
        self._held, job = held, held.job
        self._places: list[dict[int, tuple[_Flat, int]]] = []
        for group in held.groups:
            ep = group.ep or 1
            places: dict[int, tuple[_Flat, int]] = {}
            for ep_rank in range(ep):
                ranks = expert_ranks(job.experts, job.layout.dp, ep, ep_rank)
                flat = self._flatten(_of_ep_rank(held, group, ep, ep_rank), len(ranks))
                places |= {rank: (flat, partition) for partition, rank in enumerate(ranks)}
            self._places.append(places)

    def _flatten(self, local: Mapping[str, str], ranks: int) -> _Flat:
        held, layout = self._held, self._held.job.layout
        dtypes = {held.weights[name].dtype for name in local}
        if len(dtypes) != 1:
            raise UnsupportedError(f"below stage 3 a parameter group needs weights of one dtype, and one has {dtypes}")
        is_zero = layout.wrapper is not Wrapper.BF16
        order = round_robin(list(local), ranks) if layout.round_robin and is_zero else list(local)
        sizes = [held.weights[name].array.size for name in order]
        gaps = alignment_gaps(sizes, dtypes.pop()) if layout.aligned and is_zero else [0] * len(sizes)
        flat = FlatGroup.of(sizes, gaps, ranks)
        ends = [*flat.starts[1:], flat.partition * ranks]
        spans = list(zip(order, flat.starts, ends, strict=True))
        arrays = {
            role: concatenate([pad(flatten(held.states[name][role]), 0, end - start) for name, start, end in spans])
            for role in held.roles(order)
        }
        position = {name: index for index, name in enumerate(local)}
        return _Flat({name: local[name] for name in order}, position, sizes, gaps, flat, arrays, order)

    @property
    def names(self) -> list[Mapping[str, str]]:
        """Rank 0's parameters, for each flat tensor."""
        return [places[0][0].names for places in self._places]

    def state(self, rank: int) -> dict[str, Any]:
        held, job, wrapper = self._held, self._held.job, self._held.job.layout.wrapper
        flats, is_zero = [places[rank] for places in self._places], wrapper is not Wrapper.BF16
        states, masters, paddings = [], [], []
        is_offloaded = job.settings.zero_optimization.offload_optimizer.get("device", "none") != "none"
        for group, (flat, partition) in zip(held.groups, flats, strict=True):
            size, filled = flat.layout.partition, flat.layout.filled(partition)
            lean = {role: narrow(a, 0, partition * size, partition * size + filled) for role, a in flat.arrays.items()}
            padded = {role: narrow(a, 0, partition * size, (partition + 1) * size) for role, a in flat.arrays.items()}
            states.append({**held.scalars(flat.order), **_moments(lean if wrapper is Wrapper.ELASTIC else padded)})
            if muon.is_muon(group.settings) and muon.MOMENTUM in padded and not is_offloaded:
                states[-1][muon.MOMENTUM] = muon.as_stored(
                    flat.arrays[muon.MOMENTUM], flat.layout, flat.sizes, partition
                )
            masters.append((lean if is_zero else padded)[Role.MASTER])
            at_the_end = size * flat.layout.ranks - flat.layout.length if partition == flat.layout.ranks - 1 else 0
            paddings.append(size - filled if is_zero else at_the_end)
        state = _scaler_entries(job) if is_zero else {}
        state |= job.clipping
        if wrapper is Wrapper.ELASTIC:
            state["base_optimizer_state"] = [held.coder.state(_PARTITIONS, one) for one in states]
            state |= {key: value for key, value in job.wrapper_state.items() if key == "base_optimizer_state_step"}
        else:
            inner = numbered_state(held.groups, [[one] for one in states])
            state["base_optimizer_state"] = held.coder.state_dict(inner, _PARTITIONS)
        state["single_partition_of_fp32_groups"] = masters
        if is_zero:
            state["zero_stage"] = _stage_entry(job.layout.stage)
        state["group_paddings"] = paddings
        if is_zero and (job.is_recent or job.layout.aligned):
            state["param_alignment_paddings"] = [flat.gaps for flat, _ in flats]
        state["partition_count"] = [flat.layout.ranks for flat, _ in flats]
        state["ds_version"] = job.version
        state["param_slice_mappings"] = [flat.addresses(partition) for flat, partition in flats]
        return state


class Stage3States:
    """Lays out the optimizer's state at stage 3, where each sub-group is one flat tensor."""

    def __init__(self, held: Holding) -> None:
        def dealt(names: list[str]) -> dict[str, Scattered]:
            dp = held.job.layout.dp
            return {role: Scattered([flatten(held.states[n][role]) for n in names], dp) for role in held.roles(names)}

        self._held = held
        self._groups = [[(names, dealt(names)) for names in cuts] for cuts in stage3_cuts(held)]

    @property
    def names(self) -> list[Mapping[str, str]]:
        return [{name: name for name in names} for group in self._groups for names, _ in group]

    def state(self, rank: int) -> dict[str, Any]:
        def own(names: list[str], flats: Mapping[str, Scattered]) -> dict[str, Any]:
            return {**self._held.scalars(names), **_moments({role: f.partition(rank) for role, f in flats.items()})}

        inner = numbered_state(self._held.groups, [[*starmap(own, group)] for group in self._groups])
        return {
            "zero_stage": _stage_entry(3),
            **_scaler_entries(self._held.job),
            "partition_count": self._held.job.layout.dp,
            "optimizer_state_dict": self._held.coder.state_dict(inner, _PARTITIONS),
            "fp32_flat_groups": [flats[Role.MASTER].partition(rank) for group in self._groups for _, flats in group],
        }


def stage3_cuts(held: Holding) -> list[list[list[str]]]:
    """Each group's sub-groups. Weights of different dtypes never share one."""
    layout, cuts = held.job.layout, []
    for group in held.groups:
        by_dtype = nested((held.weights[name].dtype, name, held.weights[name].array.size) for name in group.names)
        limit = layout.sub_group_size or DEFAULT_SUB_GROUP_SIZE
        cuts.append([names for sizes in by_dtype.values() for names in sub_groups(sizes, layout.dp, limit)])
    return cuts

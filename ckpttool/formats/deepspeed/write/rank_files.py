"""The files that a job would have saved, from its description and its tensors. Paths are within the step's folder."""

from __future__ import annotations

import json
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from functools import cache, partial
from typing import Any

from ckpttool.containers.pickle.inert import Size
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.grouping import nested
from ckpttool.core.output_files import OutputFile
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.layout.client_state import map_arrays
from ckpttool.formats.deepspeed.layout.experts import parse_expert
from ckpttool.formats.deepspeed.layout.job import TIED, Job, Wrapper, owner_of
from ckpttool.formats.deepspeed.layout.partitions import Scattered
from ckpttool.formats.deepspeed.read.context import NOTES
from ckpttool.formats.deepspeed.read.merge import scheduler_of_groups
from ckpttool.formats.deepspeed.read.universal import MASTER_FILE, STEP_FILE
from ckpttool.formats.deepspeed.write.optimizer import FlatStates, Stage3States, universal_index, whole_state
from ckpttool.formats.deepspeed.write.rank_shards import ByName, Holding, by_name, holding
from ckpttool.training.optimizers.low_bit import Coder

UNIVERSAL_VERSION = {"universal_checkpoint_version": 0.4}

States = FlatStates | Stage3States | None


def lay_out(job: Job, tensors: Mapping[str, Tensor], coder: Coder) -> list[OutputFile]:
    job, named = _with_checked_extras(job, tensors), by_name(tensors)
    if job.layout.universal:
        return list(_universal_files(job, named))
    ranks = (replace(holding(job, named, mp), coder=coder) for mp in range(job.layout.tp * job.layout.pp))
    return [file for held in ranks for file in _rank_files(held)]


def _with_checked_extras(job: Job, tensors: Mapping[str, Tensor]) -> Job:
    def checked(path: str, array: Array) -> Array:
        tensor = tensors.get(tensor_key(Role.EXTRA, path))
        return tensor.array if tensor else array

    first = job.clients[0][0]
    ours = {key: map_arrays(value, str(key), checked) for key, value in first.items()}
    return replace(job, clients=[[ours if client is first else client for client in by_dp] for by_dp in job.clients])


def _file(path: str, value: Callable[[], Any], notes: Mapping[str, Any] | None = None) -> OutputFile:
    records = {NOTES: json.dumps(notes).encode()} if notes else None
    return OutputFile.lazy(path, lambda: torch_segments(value(), records))


def _rank_files(held: Holding) -> Iterator[OutputFile]:
    job, kind = held.job, Stage3States if held.job.layout.stage == 3 else FlatStates
    states = kind(held) if held.groups and job.layout.wrapper.is_sharded else None
    yield from _weight_files(held, states)
    if states:
        settings = {key: job.engine[key] for key in ("ds_config", "ds_version") if key in job.engine}

        def saved(rank: int) -> dict[str, Any]:
            return {"optimizer_state_dict": states.state(rank), **settings}

        for rank in range(job.layout.dp):
            yield _file(names.optimizer_file(held.mp, rank, held.is_bf16), partial(saved, rank))
    if job.experts and not (states and job.is_recent):

        def of_experts(ep_rank: int) -> dict[str, Any]:
            return {"optimizer": whole_state(held, ep_rank) if held.groups and not states else None}

        for ep_rank in range(job.ep):
            yield _file(names.expert_optimizer_file(held.mp, ep_rank), partial(of_experts, ep_rank))


def _weight_files(held: Holding, states: States) -> Iterator[OutputFile]:
    job, notes = held.job, _notes(held)
    for rank in range(job.layout.dp) if job.layout.stage == 3 else [None]:
        state = partial(_model_state, held, states, rank or 0)
        yield _file(names.model_file(held.mp, rank), state, None if rank else notes)
    if job.pipeline:
        stage, tp_rank = divmod(held.mp, job.layout.tp)
        layers: dict[str, OrderedDict[str, Array]] = {owner: OrderedDict() for owner in job.pipeline.stages[stage]}
        for name, tensor in held.weights.items():
            layers[owner_of(name)][name.removeprefix(f"{owner_of(name)}.")] = tensor.array
        for number, owner in job.pipeline.files.items():
            if owner in layers and not any(owner in earlier for earlier in job.pipeline.stages[:stage]):
                path = names.layer_file(number, tp_rank if job.layout.tp > 1 else None)
                yield _file(path, layers[owner].copy)
    if job.experts:
        experts = nested((e[:2], name, t.array) for name, t in held.weights.items() if (e := parse_expert(name)))
        for index, (layer, count) in enumerate(job.experts.counts.items()):
            for number in range(count):
                yield _file(names.expert_file(held.mp, index, number), experts.get((layer, number), {}).copy)


def _notes(held: Holding) -> dict[str, Any]:
    """What a later reshard should know, and the files would not tell."""
    job, layout = held.job, held.job.layout
    notes: dict[str, Any] = {}
    if job.consumed_samples is not None and (layout.tp > 1 or job.consumed_samples != job.engine.get("global_samples")):
        notes["consumed_samples"] = job.consumed_samples
    if not job.config:
        notes["round_robin_gradients"], notes["parameter_alignment"] = layout.round_robin, layout.aligned
        notes["sub_group_size"] = layout.sub_group_size
    if not layout.wrapper.is_sharded and held.groups:
        notes["order"] = [group.names for group in held.groups]
    if job.pipeline and (layout.universal or "order" in notes or not held.groups):
        notes["ties"] = {number: owner for number, owner in job.pipeline.files.items() if owner.startswith(TIED)}
    return notes


def _model_state(held: Holding, states: States, rank: int) -> dict[str, Any]:
    job, layout, weights = held.job, held.job.layout, held.weights
    frozen = {name: t.array for name, t in weights.items() if t.kind is Kind.FROZEN and t.alias_of is None}
    # DeepSpeed would give every rank the first rank's frozen experts. Without the table it keeps each one's own.
    lists_frozen = layout.stage >= 2 and job.has_all_frozen and not any(map(parse_expert, frozen))
    fragments = frozen
    if layout.stage == 3:
        fragments = {name: Scattered([flatten(array)], layout.dp).partition(rank) for name, array in frozen.items()}
    aliases = {name: tensor.alias_of for name, tensor in weights.items() if tensor.alias_of}
    shapes = states and [OrderedDict((own[n], Size(weights[n].shape)) for n in own) for own in states.names]
    state = {
        "module": None if job.pipeline else _module(held),
        "buffer_names": [n for n, t in weights.items() if t.kind is Kind.BUFFER and not n.endswith("_extra_state")],
        "optimizer": whole_state(held) if held.groups and not states and (job.is_recent or not job.experts) else None,
        "param_shapes": shapes,
        "frozen_param_shapes": OrderedDict((n, Size(a.shape)) for n, a in frozen.items()) if lists_frozen else None,
        "shared_params": (aliases if (held.mp, rank) == (0, 0) else {}) if states else None,
        "frozen_param_fragments": OrderedDict(fragments) if lists_frozen else None,
        **job.engine,
        "lr_scheduler": scheduler_of_groups(job.engine.get("lr_scheduler"), held.groups),
        "dp_world_size": layout.dp,
        "mp_world_size": layout.tp * layout.pp,
    }
    if job.is_recent:
        state["checkpoint_parallel_dimensions"] = {"pp_degree": layout.pp, "tp_degree": layout.tp}
    if job.experts:
        state["num_experts"] = list(job.experts.counts.values())
        if job.is_recent:
            state["ds_autoep_layers"] = None
        else:
            del state["buffer_names"]  # the source did not tell them from frozen parameters
    if job.split_record and job.split_record.keys() - UNIVERSAL_VERSION.keys():
        state["universal_checkpoint_info"] = job.split_record
    elif job.is_recent and states and layout.tp * layout.pp == 1 and not job.experts:
        state["universal_checkpoint_info"] = job.split_record or UNIVERSAL_VERSION
    clients = job.clients[held.mp]
    return {**state, **clients[rank % len(clients)]}


def _module(held: Holding) -> OrderedDict[str, Any]:
    job, is_stage3 = held.job, held.job.layout.stage == 3
    module: OrderedDict[str, Any] = OrderedDict()
    for name, tensor in held.weights.items():
        if not (job.experts and parse_expert(name)):
            is_cut = is_stage3 and tensor.kind in (Kind.TRAINED, Kind.FROZEN)
            module[name] = _placeholder(tensor.dtype) if is_cut else tensor.array
    module.update({name: own for name, own in job.module_extras.items() if is_stage3 or not isinstance(own, Array)})
    if job.module_metadata is not None:
        vars(module)["_metadata"] = job.module_metadata
    return module


@cache
def _placeholder(dtype: DType) -> Array:
    return zeros(dtype, (0,))


def _universal_files(job: Job, tensors: ByName) -> Iterator[OutputFile]:
    """Both dialects at once, so that a job at any stage finds what it looks for."""
    held = holding(job, tensors, 0)
    yield from _weight_files(held, FlatStates(held))
    if job.pipeline is None:
        twin = replace(held, job=replace(job, layout=replace(job.layout, stage=3, dp=1, wrapper=Wrapper.STAGE3)))
        yield from _weight_files(twin, Stage3States(twin))
    for name, arrays in held.states.items():
        folder = f"{names.UNIVERSAL_FOLDER}/{name}"
        for role, array in arrays.items():
            file = MASTER_FILE if role == Role.MASTER else f"{role}.pt"
            yield _file(f"{folder}/{file}", {"cat_dim": 0, "param": array}.copy)
        if "step" in (scalars := held.scalars([name])):
            yield _file(f"{folder}/{STEP_FILE}", partial(scalars.get, "step"))
    yield _file(f"{names.UNIVERSAL_FOLDER}/{names.UNIVERSAL_INDEX}", partial(universal_index, held))

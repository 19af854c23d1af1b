"""Lays out a `torch_dist` checkpoint that Megatron 0.16 and 0.21 both load, or one for Megatron-FSDP."""

from __future__ import annotations

import itertools
import json
import posixpath
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import cache
from typing import Any

from ckpttool.containers.torch.write import torch_file, torch_segments
from ckpttool.core.arrays.boxes import replaced
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats.base import Place
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry, ValueEntry, store_files
from ckpttool.formats.common.shards import Arrays, by_role
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron import (
    BACKEND,
    COMMON,
    LATEST_TRAIN_STATE,
    RELEASE,
    RUN_CONFIG,
    STEP_FOLDER,
    TRACKER,
    TRAIN_STATE,
    step_folder_name,
)
from ckpttool.formats.megatron.layout.engine_layers import ENGINE, LOCAL, norm_names, with_engine_states
from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.objects import RNG_STATE, ObjectKey
from ckpttool.formats.megatron.layout.optimizer import Layout, is_before_adam, unusual_optimizer, uses_muon
from ckpttool.formats.megatron.layout.parameters import Parameter, split_key
from ckpttool.formats.megatron.layout.remainders import weight_of
from ckpttool.formats.megatron.layout.slots import Rank
from ckpttool.formats.megatron.read.from_fsdp import as_torch_dist, in_job_precision
from ckpttool.formats.megatron.read.rank_files import rank_folder_name
from ckpttool.formats.megatron.write import options
from ckpttool.formats.megatron.write.arguments import changed_arguments, common_state, job_to_write, run_config_text
from ckpttool.formats.megatron.write.fsdp import FsdpWriter
from ckpttool.formats.megatron.write.muon import MuonWriter
from ckpttool.formats.megatron.write.optimizer import Entries, OptimizerWriter
from ckpttool.formats.megatron.write.options import ReshardSettings
from ckpttool.formats.megatron.write.target import Target, choose_target, is_for_fsdp
from ckpttool.formats.megatron.write.tensors import WholeTensors, global_rank
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.training.vocabulary import resized

_BOTH = "both"
_BACKEND = {
    "sharded_backend": "torch_dist",
    "sharded_backend_version": 1,
    "common_backend": "torch",
    "common_backend_version": 1,
}


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    draft, source = options.draft_for(request, ReshardSettings), as_torch_dist(source)
    source = in_job_precision(source, request.dtype, needs_masters=not is_for_fsdp(source.native, draft))
    copied = {name: tensor.array for name, tensor in source.role(Role.EXTRA).items() if name in source.native.copied}
    job = job_to_write(source, draft.launch)
    name = request.revision.folder(place.folder.name) if place.run else ""
    if name and not (place.wrapped or name == RELEASE or STEP_FOLDER.fullmatch(name)):
        name = step_folder_name(str(job.step or RELEASE))
    files, target = job_files(job, by_role(source.tensors.values()), draft, name, copied)
    draft.assume(*(f"copied as it is, and not understood: {state.reason}" for state in source.opaque))
    return draft.plan(files, target.grid.topology, "" if place.wrapped else name)


def job_files(
    job: Job, arrays: Arrays, draft: Draft[ReshardSettings], step_folder: str, copied: Mapping[str, Array]
) -> tuple[list[OutputFile], Target]:
    """With a `step_folder` of Megatron's naming, the output is a run folder with its pointer files."""
    _require_writable(job)
    target = choose_target(job, draft)
    if is_for_fsdp(job, draft):
        return _fsdp_files(job, arrays, target, draft, step_folder), target
    norms = norm_names(job.parameters, job.settings)
    old, new = _kinds_of_layers(job, target, "transformer_impl" in draft.launch, norms)
    names = {name: own[new] for name, own in norms.items() if new not in (old, _BOTH) and name == own[old]}
    parameters, arrays = _for_target(job, _rounded_for(target, job, arrays), target.vocabulary_rows, names)
    grid, folder = target.grid, f"{step_folder}/" if step_folder else ""

    whole = WholeTensors(parameters, grid)
    entries: dict[str, TensorEntry | ValueEntry] = dict(whole.entries(arrays[Role.MODEL]))
    objects = with_engine_states(job.objects, parameters, job.settings) if old == LOCAL != new else job.objects
    entry_of = cache(lambda load: ValueEntry(torch_segments(load())))  # each expert has an idle one
    entries |= {str(key): entry_of(load) for key, load in objects.items()}
    entries |= {key: TensorEntry(array, [Chunk(array.box, 0)]) for key, array in copied.items()}
    is_chain = uses_muon(job.settings) or (job.optimizer and is_before_adam(job.optimizer, job.settings))
    writer = MuonWriter if is_chain else OptimizerWriter
    optimizer = writer(job.optimizer, parameters, arrays, target) if job.optimizer else None
    if optimizer:
        entries.update(optimizer.entries(whole))
    if new == _BOTH:
        twins = {parameters[name].key: _named(parameters[name], own[ENGINE]).key for name, own in norms.items()}
        stored = [key for key in entries if key.endswith(("weight", "bias"))]
        entries |= {key.replace(a, b): entries[key] for key in stored for a, b in twins.items() if key.endswith(a)}
    if job.optimizer and target.layout and target.layout is not job.optimizer.layout:
        draft.outcomes[Part.OPTIMIZER] = Outcome(Fate.KEPT, f"stored as {target.layout.value}")
    if has_rng := bool(job.rng) and _generators_follow(job, grid, draft):
        entries.update(_rng_entries(job, grid))

    changes = changed_arguments(job, target, has_rng)
    files = [torch_file(folder + COMMON, common_state(job, target, changes, optimizer and optimizer.common()))]
    files += _side_files(job, grid, changes, draft, folder)
    files += store_files(entries, grid.world, folder)
    files.append(OutputFile.text(folder + BACKEND, json.dumps(_BACKEND), commits=True))
    files += _pointers(job, step_folder)
    return files, target


def _fsdp_files(
    job: Job, arrays: Arrays, target: Target, draft: Draft[ReshardSettings], step_folder: str
) -> list[OutputFile]:
    folder = f"{step_folder}/" if step_folder else ""
    writer = FsdpWriter(job, *_for_target(job, arrays, target.vocabulary_rows, {}), target, draft)
    changes = changed_arguments(job, target, bool(writer.generators))
    store = writer.files(common_state(job, target, changes, None), folder)
    return [*_side_files(job, target.grid, changes, draft, folder), *store, *_pointers(job, step_folder)]


def _side_files(
    job: Job, grid: Grid, changes: Mapping[str, Any], draft: Draft[ReshardSettings], folder: str
) -> list[OutputFile]:
    files: list[OutputFile] = []
    files += (OutputFile.copy(posixpath.normpath(folder + path), file) for path, file in job.attachments.items())
    if job.dataloaders and job.grid.dp != grid.dp:
        note = "dataloaders saved its own state; the new job must start without --dataloader-save's"
        draft.dropped(f"each of {job.grid.dp} {note}", Part.DATA)
    else:
        loaders = folder + rank_folder_name(replace(grid, ep=1), 0, 0, 0)
        files += (OutputFile.copy(f"{loaders}/{name}", file) for name, file in job.dataloaders.items())
    if job.run_config is not None:
        files.append(OutputFile.text(folder + RUN_CONFIG, run_config_text(job.run_config, changes)))
    if job.train_state is not None:
        files.append(torch_file(folder + TRAIN_STATE, dict(job.train_state)))
    return files


def _kinds_of_layers(
    job: Job, target: Target, is_chosen: bool, norms: Mapping[str, Mapping[str, str]]
) -> tuple[str, str]:
    """Returns the kind whose names the job has, and the kind that the output is for."""
    old, new = (LOCAL if own.settings.get("transformer_impl") == LOCAL else ENGINE for own in (job, target))
    if not job.for_both_layers or is_chosen:
        return LOCAL if job.for_both_layers else old, new
    # A norm that only one kind fuses into its module has another place in flat buffers.
    moves = any(own[LOCAL] != own[ENGINE] and "layer_norm_" in own[ENGINE] for own in norms.values())
    if moves and target.layout is Layout.DP_RESHARDABLE:
        return LOCAL, ENGINE if target.order.transformer_engine else LOCAL
    return LOCAL, _BOTH


def _named(parameter: Parameter, name: str) -> Parameter:
    return replace(parameter, name=name, leaf=split_key(name)[2])


def _require_writable(job: Job) -> None:
    obstacles = [*job.obstacles, *filter(None, [job.unjoined])]
    if (job.common.get("content_metadata") or {}).get("singleton_local_shards"):
        obstacles.append("it was saved with singleton_local_shards")
    if any((job.settings.get(name) or 1) > 1 for name in ("gtp_weight_remat_size", "expert_gtp_weight_remat_size")):
        obstacles.append("its weights are sharded beyond TP (gtp_weight_remat_size)")
    name = job.optimizer and unusual_optimizer(job.optimizer, job.settings)
    if job.optimizer and name and not is_before_adam(job.optimizer, job.settings):
        obstacles.append(f"its optimizer is {name}, and only Adam, SGD, and Muon or Lion beside Adam are written")
    if job.optimizer and "pytorch-lightning_version" in job.common:
        obstacles.append("its optimizer state is wrapped by NeMo")
    if obstacles:
        raise UnsupportedError(f"this checkpoint can be read, and not written again: {'; '.join(obstacles)}")


def _rounded_for(target: Target, job: Job, arrays: Arrays) -> Arrays:
    """An optimizer with remainders rounds a master half up, and any other to even. So a change rounds them anew."""
    if not job.optimizer or job.optimizer.remainders == target.remainders:
        return arrays
    weights, masters = dict(arrays[Role.MODEL]), arrays.get(Role.MASTER, {})
    for name in (name for name in masters if weights[name].dtype is BFLOAT16):
        weights[name] = weight_of(cast(masters[name], FLOAT32)) if target.remainders else cast(masters[name], BFLOAT16)
    return {**arrays, Role.MODEL: weights}


def _for_target(
    job: Job, arrays: Arrays, rows: int | None, names: Mapping[str, str]
) -> tuple[dict[str, Parameter], Arrays]:
    """Gives the model the new job's vocabulary rows, and its names for the norms."""
    changed: dict[str, Parameter] = {}
    for name, parameter in job.parameters.items():
        if parameter.is_vocabulary and rows and rows != job.vocabulary_rows:
            parameter = replace(parameter, shape=replaced(parameter.shape, 0, rows))
        changed[name] = _named(parameter, names[name]) if name in names else parameter

    def fitted(name: str, array: Array) -> Array:
        return array if changed[name].shape == job.parameters[name].shape else resized(array, changed[name].shape[0])

    moved = {role: {changed[n].name: fitted(n, array) for n, array in own.items()} for role, own in arrays.items()}
    return {parameter.name: parameter for parameter in changed.values()}, moved


def _generators_follow(job: Job, new: Grid, draft: Draft[ReshardSettings]) -> bool:
    old, has_experts = job.grid, job.has_experts
    same_shards = (old.tp, old.pp) == (new.tp, new.pp) and (not has_experts or (old.ep, old.etp) == (new.ep, new.etp))
    fits = same_shards and len(job.rng) == new.tp * new.pp
    if not fits or (old.replicas != new.replicas and job.settings.get("data_parallel_random_init")):
        draft.dropped("each rank's generators belong to its shard; the job seeds new ones", Part.RNG)
        return False
    if old.replicas != new.replicas:
        draft.remapped(Part.RNG, "data-parallel ranks share their generators, so new ranks get copies")
    return True


def _rng_entries(job: Job, grid: Grid) -> Entries:
    """0.16 asks for one state for each model-parallel rank, and 0.21 for one for each rank."""
    for (pp, tp), loaders in job.rng.items():
        rank, states = Rank(tp, pp, None), [load() for load in loaders[: grid.replicas]]
        key = ObjectKey(RNG_STATE, (pp, tp), (grid.pp, grid.tp))
        yield str(key), ValueEntry(torch_segments(states[0]), global_rank(grid, rank, 0))
        for replica, segments in zip(range(grid.replicas), itertools.cycle(map(torch_segments, states))):
            key = ObjectKey(RNG_STATE, (pp, tp, replica), (grid.pp, grid.tp, grid.replicas))
            yield str(key), ValueEntry(segments, global_rank(grid, rank, replica))


def _pointers(job: Job, step_folder: str) -> Iterator[OutputFile]:
    match = STEP_FOLDER.fullmatch(step_folder)
    if match and job.train_state is not None and int(match[1]) == job.step:
        yield replace(torch_file(LATEST_TRAIN_STATE, dict(job.train_state)), commits=True)
    if match or step_folder == RELEASE:
        yield OutputFile.text(TRACKER, str(int(match[1])) if match else RELEASE, commits=True)

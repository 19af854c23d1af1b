"""Reads a DeepSpeed checkpoint."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.core.state import ParameterState, Part, TrainingState
from ckpttool.core.tensors import Kind, Role
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.common.agreement import all_disagreements
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT, OWN_SCALARS, Unknown, fingerprint, other_entries
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.layout.client_state import client_state, is_rng, module_state
from ckpttool.formats.deepspeed.layout.job import TIED, Job, Layout, Pipeline, Split, Trainer, Wrapper, owner_of
from ckpttool.formats.deepspeed.layout.optimizer_state import step_of
from ckpttool.formats.deepspeed.layout.splits import shard_name
from ckpttool.formats.deepspeed.layout.trainer import read_trainer, with_second_copy
from ckpttool.formats.deepspeed.read.context import Reading, comparable, entry
from ckpttool.formats.deepspeed.read.grid import Grid, find_grid
from ckpttool.formats.deepspeed.read.merge import merge_groups, merge_ranks, scheduler_of_groups
from ckpttool.formats.deepspeed.read.model_file import KEPT_KEYS, ModelFile, counter, read_model_files
from ckpttool.formats.deepspeed.read.ranks import Rank, read_pipeline_ranks, read_plain_rank
from ckpttool.formats.deepspeed.read.universal import read_universal
from ckpttool.storage.files import File
from ckpttool.training.optimizers.builtin import FOLLOW_THE_STEP, RECOMPUTED
from ckpttool.training.optimizers.registry import shown_in, slot_roles
from ckpttool.training.optimizers.state import group_remarks, hyperparameter_names, parameter_state
from ckpttool.training.schedules import PER_GROUP


def read(place: Place, options: ReadOptions) -> Checkpoint:
    reading = Reading(place.folder, options)
    grid = find_grid(reading)
    models = read_model_files(reading, grid.model_files)
    models = [_with_settings(reading, model, files) for model, files in zip(models, grid.optimizer_files, strict=True)]
    pipeline, ranks = _read_ranks(reading, grid, models)
    tp = 1 if grid.is_universal else grid.tp
    tensors, splits = merge_ranks(reading, ranks, tp)
    job = _describe(grid, ranks, tp, splits, pipeline)
    _claim_leftovers(reading, grid)

    if place.wrapped:
        job = replace(job, trainer=read_trainer(reading, place.home, grid.dp * grid.tp * grid.pp))
        tensors = with_second_copy(reading, place.home, tensors)
    state = _training_state(job, models[0], slot_roles(tensors))
    reading.findings += all_disagreements(nested(_shared_facts(ranks))) if len(ranks) > 1 else ()
    reading.findings += _check_steps(models[0], state, job.trainer, place)
    reading.findings += group_remarks(group.settings for group in job.groups)
    reading.unknown[:0] = (*client_state(job.clients), *module_state([model.module for model in models]))
    reading.unknown += _unknown_optimizer_state(job, ranks)
    reading.find_quantised(tensors.values())
    ordered, version = sorted(tensors.values(), key=lambda t: t.role != Role.MODEL), job.engine.get("ds_version")
    dialect = "universal" if grid.is_universal else "trainer" if job.trainer else None
    version = None if version is None else str(version)
    return reading.checkpoint("deepspeed", ordered, state, job.topology, dialect=dialect, version=version, native=job)


def _unknown_optimizer_state(job: Job, ranks: Sequence[Rank]) -> Iterator[Unknown]:
    """Scalars that a parameter has on every rank go by its name, which no reshard changes."""
    for rank in ranks:
        yield from rank.optimizer.unknown if rank.optimizer else ()
    known = {name: t.scalars for group in job.groups if (t := shown_in(group.settings)) for name in group.names}
    for name, scalars in job.scalars.items():
        reason = NOT_BY_ELEMENT if holds_tensors(scalars) else OWN_SCALARS
        for key in (key for key in scalars if key not in ("step", *RECOMPUTED, *known.get(name, ()))):
            portable = key in FOLLOW_THE_STEP or job.layout.tp == 1
            yield Unknown(f"optimizer.{name}.{key}", scalars[key], reason, Part.OPTIMIZER, portable)


def _with_settings(reading: Reading, model: ModelFile, optimizer_files: Sequence[File]) -> ModelFile:
    """Most releases leave the configuration and the version out of an MoE model's file."""
    if "ds_version" in model.saved or not optimizer_files:
        return model
    saved = reading.load(optimizer_files[0])
    settings = {key: saved[key] for key in ("ds_config", "ds_version") if key in saved}
    return replace(model, saved={**settings, **model.saved})


def _read_ranks(reading: Reading, grid: Grid, models: Sequence[ModelFile]) -> tuple[Pipeline | None, list[Rank]]:
    if grid.is_universal:
        rank = read_universal(reading, grid, models)
        return (_universal_pipeline(reading, rank) if grid.is_pipeline else None), [rank]
    if grid.is_pipeline:
        return read_pipeline_ranks(reading, grid, models)
    return None, [read_plain_rank(reading, grid, models, mp) for mp in range(len(models))]


def _universal_pipeline(reading: Reading, rank: Rank) -> Pipeline:
    """The converter drops the layer files, and with them the place of each tied module."""
    owners = list(dict.fromkeys(owner_of(tensor.name) for tensor in rank.weights))
    files = {int(owner): owner for owner in owners if owner.isdecimal()}
    ties = [owner for owner in owners if owner.startswith(TIED)]
    stage = (*ties, *(files[number] for number in sorted(files)))
    if "ties" in rank.model.notes:
        files |= {int(number): owner for number, owner in rank.model.notes["ties"].items()}
    else:
        for owner in ties:
            files[number := min(set(range(len(files) + 1)) - files.keys())] = owner
            reading.assume(f"the universal layout does not record which layer {owner} is; taking layer {number}")
    return Pipeline(dict(sorted(files.items())), (stage,))


def _describe(
    grid: Grid, ranks: Sequence[Rank], tp: int, splits: Mapping[str, Split] | None, pipeline: Pipeline | None
) -> Job:
    model, optimizer = ranks[0].model, ranks[0].optimizer
    saved = model.saved
    frozen = any(tensor.kind is Kind.FROZEN for rank in ranks for tensor in rank.weights)
    known = {tensor.name for tensor in ranks[0].weights}
    if pipeline:
        groups = [rank.optimizer.groups if rank.optimizer else [] for rank in ranks[::tp]]
        saved_orders = tuple(tuple(name for group in stage for name in group.names) for stage in groups)
        pipeline = replace(pipeline, orders=(pipeline.order_on(0, groups[0]),) if grid.is_universal else saved_orders)
    job = Job(
        _layout(grid, ranks, tp),
        {key: saved[key] for key in KEPT_KEYS if key in saved},
        merge_groups(ranks, tp),
        clients=[rank.model.clients for rank in ranks],
        module_extras={name: value for name, value in model.module.items() if name not in known},
        module_metadata=getattr(model.module, "_metadata", None),
        has_all_frozen=frozen or saved.get("frozen_param_shapes") is not None,
        splits=splits,
        split_record=saved.get("universal_checkpoint_info") if tp == grid.tp else None,
        consumed_samples=_consumed_samples(model),
        pipeline=pipeline,
        experts=ranks[0].experts,
    )
    if optimizer is None:
        return job
    scalars = {name: own for rank in reversed(ranks) if rank.optimizer for name, own in rank.optimizer.scalars.items()}
    job = replace(job, scaling=optimizer.scaling, wrapper_state=optimizer.wrapper_state)
    return replace(job, scalars=scalars, sub_groups=optimizer.sub_groups)


def _layout(grid: Grid, ranks: Sequence[Rank], tp: int) -> Layout:
    """What the files show comes before what the configuration says, which may not have been saved."""
    optimizers = [rank.optimizer for rank in ranks if rank.optimizer]
    zero = ranks[0].model.settings.zero_optimization
    wrapper = optimizers[0].wrapper if optimizers else Wrapper.STAGE3 if grid.is_stage3 else Wrapper.PLAIN
    stage = optimizers[0].stage if optimizers else None
    if stage is None and wrapper is Wrapper.BF16:
        stage = 0 if zero.stage == 0 else 1
    elif stage is None:
        said = zero.stage if wrapper.is_sharded or not optimizers else 0
        stage = 3 if grid.is_stage3 else said if said in (0, 1, 2) else 2 if wrapper.is_sharded else 0
    shown = [optimizer.round_robin for optimizer in optimizers if optimizer.round_robin is not None]
    return Layout(
        stage,
        grid.dp,
        wrapper,
        tp,
        1 if grid.is_universal else grid.pp,
        round_robin=any(shown) if shown else zero.round_robin_gradients,
        aligned=any(optimizer.has_gaps for optimizer in optimizers) or zero.parameter_alignment,
        sub_group_size=None if zero.sub_group_size is None else int(zero.sub_group_size),
        universal=grid.is_universal,
    )


def _claim_leftovers(reading: Reading, grid: Grid) -> None:
    """Files that belong to a save, and that nothing in it needs."""
    for name, file in reading.folder.files.items():
        is_twin = grid.is_universal and (names.RANK_MODEL.fullmatch(name) or names.LAYER.fullmatch(name))
        if is_twin or (names.EXPERT_OPTIMIZER.fullmatch(name) and grid.optimizer_files[0]):
            reading.add(file)
        elif name in names.SCRIPTS:
            reading.claim(file)


def _training_state(job: Job, model: ModelFile, roles: set[str]) -> TrainingState:
    first, trainer = job.clients[0][0], job.trainer
    usual = {key: fingerprint(value) for key, value in first.items()}
    per_rank = {
        f"mp {mp}, dp {dp}": own
        for mp, by_dp_rank in enumerate(job.clients)
        for dp, client in enumerate(by_dp_rank)
        if client is not first
        and (own := {key: plain(value) for key, value in client.items() if fingerprint(value) != usual.get(key)})
    }
    rng = {key: plain(value) for key, value in first.items() if is_rng(key)}
    rng |= {file.name: file.size for file in (trainer.rng_files if trainer else ())}
    other = {key: plain(value, lambda array: list(array.shape)) for key, value in first.items() if not is_rng(key)}
    other |= {k: comparable(v) for k in ("skipped_steps", "data_sampler", "random_ltd") if (v := job.engine.get(k))}
    if trainer and trainer.progress:
        other["trainer_state"] = trainer.progress
    scheduler = comparable(scheduler_of_groups(job.engine.get("lr_scheduler"), job.groups))
    scale = comparable(job.scaling.get("cur_scale"))
    return TrainingState(
        step=counter(model, "global_steps"),
        parameters=dict(_parameters(job, hyperparameter_names(roles))),
        scheduler=trainer.scheduler if trainer and scheduler is None else scheduler,
        loss_scale=float(scale) if scale is not None and (job.scaling["dynamic"] or scale != 1) else None,
        consumed_samples=job.consumed_samples,
        rng=rng or None,
        per_rank=per_rank,
        has_dataloader=job.engine.get("data_sampler") is not None,
        model_config=trainer.model_config if trainer else None,
        other=other,
        # No rank of another job can tell which is its own, of values that differ between ranks.
        as_saved={k: v for k, v in (other | dict(first)).items() if not any(k in own for own in per_rank.values())},
    )


def _parameters(job: Job, keys: Sequence[str]) -> Iterator[tuple[str, ParameterState]]:
    for group in job.groups:
        for name in group.names:
            state = parameter_state(group.settings, step_of(job.scalars[name], group.settings), keys, job.scalars[name])
            if job.splits is None:
                yield from ((shard_name(name, tp_rank), state) for tp_rank in range(job.layout.tp))
            else:
                yield name, state


def _consumed_samples(model: ModelFile) -> int | None:
    """Under AutoTP every tensor-parallel rank counts the same samples. A reshard notes the true number."""
    counted = counter(model, "global_samples")
    if "consumed_samples" in model.notes or counted is None:
        return model.notes.get("consumed_samples")
    record = model.saved.get("universal_checkpoint_info")
    is_mapped = isinstance(record, Mapping) and record.get("affine_map")
    is_auto = model.module and (model.settings.tensor_parallel.autotp_size or is_mapped)
    return counted // entry(model.saved, "mp_world_size", int, model.file) if is_auto else counted


def _shared_facts(ranks: Sequence[Rank]) -> Iterator[tuple[str, str, Any]]:
    """Yields a file, a name and a value for each fact that model-parallel ranks must agree on."""
    for rank in ranks:
        if isinstance(scheduler := comparable(rank.model.saved.get("lr_scheduler")), Mapping):
            yield rank.model.file.path, "scheduler state", other_entries(scheduler, PER_GROUP)
        if optimizer := rank.optimizer:
            yield optimizer.file.path, "Adam step", optimizer.adam_steps[-1:]
            yield optimizer.file.path, "loss scale", comparable(optimizer.scaling.get("cur_scale"))
            if rank.model.saved.get("module") is not None:  # a pipeline's stages need not have the same groups
                yield optimizer.file.path, "hyperparameters", comparable([group.settings for group in optimizer.groups])


def _check_steps(model: ModelFile, state: TrainingState, trainer: Trainer | None, place: Place) -> Iterator[Finding]:
    newest = max((parameter.step or 0 for parameter in state.parameters.values()), default=0)
    updates = (state.step or 0) - (counter(model, "skipped_steps") or 0)
    # Stage 0 in 16 bits, and old releases, take one step on zero gradients to create the state.
    if newest and state.step is not None and newest not in (updates, updates + 1):
        message = f"the optimizer has counted {newest} updates, and the engine {updates}"
        yield Finding(Code.STEP_UNEXPECTED, message, model.file.path)
    if trainer and trainer.progress and trainer.progress.get("global_step", state.step) != state.step:
        message = f"the Trainer is at step {trainer.progress['global_step']!r}, and DeepSpeed at {state.step}"
        yield Finding(Code.STEP_UNEXPECTED, message, place.home.path_of("trainer_state.json"))

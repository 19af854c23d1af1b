"""Plans a DeepSpeed checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Tensor
from ckpttool.formats.base import Place
from ckpttool.formats.common.trainer_files import rng_copies
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.convert.structure import restructured
from ckpttool.formats.deepspeed.layout.client_state import is_data_position, is_rng
from ckpttool.formats.deepspeed.layout.job import Group, Job
from ckpttool.formats.deepspeed.read.context import comparable
from ckpttool.formats.deepspeed.write.launch import ACCUMULATION, AUTOTP, MICRO, TOTAL, layout_settings, saved_config
from ckpttool.formats.deepspeed.write.rank_files import lay_out
from ckpttool.formats.deepspeed.write.settings import OPTIONS, ZeroDraft, ZeroSettings
from ckpttool.formats.deepspeed.write.target import retarget, universal_tp, with_precision
from ckpttool.formats.draft import Draft
from ckpttool.formats.plan import Plan, Request, one_sided
from ckpttool.mapping.architecture import Model
from ckpttool.training.batch import split_batch


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    draft = Draft.of(request, "DeepSpeed", "deepspeed", OPTIONS, ZeroSettings)
    saved: Job = source.native
    job, model = restructured(saved, Model(source.tensors, {}), draft)
    draft.assume(*source.assumptions, *model.assumptions)
    if like := draft.like(Job, "DeepSpeed"):
        job = _as_like(job, like)
        if request.zero_stage is None and not like.layout.universal:
            draft.request = replace(request, zero_stage=like.layout.stage)
    if request.dtype is not None:
        job = with_precision(job, request.dtype, source.state.loss_scale, draft)
    job = retarget(job, model.tensors, draft, request.config or source.state.model_config or {})
    if Part.OPTIMIZER not in source.parts and saved.groups:  # --weights-only
        job = weights_alone(job, draft)
    _note_outcomes(source, saved, job, draft)
    draft.not_needed("a reshard of DeepSpeed keeps the tensors' names", "family")
    is_cut_anew = job.layout.tp != saved.layout.tp or draft.given.vocab_parallel_embedding is not None
    if job.layout.tp == 1 or not is_cut_anew or (draft.given.num_key_value_heads and saved.splits):
        draft.not_needed("a reshard of DeepSpeed takes only the heads and the plan from it, for a new --tp", "config")
    suffix = names.UNIVERSAL_SUFFIX if saved.layout.universal else ""
    tag = request.revision.folder(place.folder.name.removesuffix(suffix)) if place.run else None
    total = request.revision.batch or saved.global_batch
    return plan_job(job, model.tensors, draft, tag, total, saved.settings.train_micro_batch_size_per_gpu)


def _as_like(job: Job, like: Job) -> Job:
    """Gives the job the groups of `--like`. The loader goes by position, so they must be met, in order."""
    if not (job.scalars and like.scalars):
        return job
    if odd := one_sided(job.scalars, like.scalars, "trains"):
        raise UsageError(f"--like holds another model, or names it otherwise: {odd}")
    if _dense_groups(job) == _dense_groups(like):
        return job
    if job.pipeline or job.experts:
        raise UnsupportedError(
            "--like has other parameter groups than the source, and those of a pipeline or an MoE model are only "
            "rebuilt from another format: convert --to dcp, and that --to deepspeed"
        )
    group_of = {name: group for group in job.groups for name in group.names}
    groups = tuple(_filled(group, group_of) for group in like.groups)
    return replace(job, groups=groups, sub_groups=())


def _dense_groups(job: Job) -> list[object]:
    """Expert groups follow from the expert-parallel size, and a pipeline's order from its stages."""
    return [set(group.names) if job.pipeline else group.names for group in job.groups if group.ep is None]


def _filled(theirs: Group, group_of: dict[str, Group]) -> Group:
    first, *others = {id(group_of[name]): group_of[name] for name in theirs.names}.values() or [theirs]
    settings = comparable(first.settings)
    for other in (comparable(group.settings) for group in others):
        if differing := [key for key in settings | other if key != "name" and settings.get(key) != other.get(key)]:
            names = some_of(theirs.names, 2)
            raise UsageError(f"--like has {names} in one group, but the source's differ in {some_of(differing)}")
    return replace(first, names=theirs.names)


def weights_alone(job: Job, draft: ZeroDraft) -> Job:
    """Stage 3 and the universal layout keep weights only as masters, so they still need their groups."""
    draft.launch["load_checkpoint"] = "load_module_only=True"
    keeps_groups = job.layout.stage == 3 or job.layout.universal
    steps = {} if draft.request.keeps_step else {"global_steps": 0, "skipped_steps": 0}
    start = {**steps, "global_samples": 0, "lr_scheduler": None, "data_sampler": None}
    return replace(
        job,
        engine={**job.engine, **start},
        groups=tuple(replace(group, schedule={}) for group in job.groups if keeps_groups),
        scalars={name: {} for name in job.scalars if keeps_groups},
        clients=[[{}]] * len(job.clients),
        consumed_samples=0,
        trainer=None,
    )


def plan_job(
    job: Job, tensors: Mapping[str, Tensor], draft: ZeroDraft, tag: str | None, total: int | None, micro: int | None
) -> Plan:
    """With a `tag`, a run folder with its pointer; without, the step's folder alone."""
    layout = job.layout
    batch = dict(zip((MICRO, ACCUMULATION), split_batch(draft, total, micro, layout.dp), strict=False))
    if job.config:
        job = replace(job, engine={**job.engine, "ds_config": saved_config(job, batch)})
    files = lay_out(job, tensors, draft.request.coder)
    if tag is not None:
        tag += names.UNIVERSAL_SUFFIX if layout.universal else ""
        files = [replace(file, path=f"{tag}/{file.path}") for file in files]
        if job.trainer:
            files += (OutputFile.copy(path, file) for path, file in job.trainer.files.items())
            files += rng_copies(job.trainer.rng_files, layout.ranks)
        pointer = names.UNIVERSAL_POINTER if layout.universal else names.POINTER
        files.append(OutputFile.of(pointer, [os.fsencode(tag)], commits=True))

    launch: dict[str, Any] = {"world_size": layout.ranks, **layout_settings(job), **draft.launch, **batch}
    if layout.universal:  # it loads at any layout
        tp = universal_tp(job, draft)
        launch = {"checkpoint.load_universal": True, TOTAL: total and total * tp}
        launch |= {AUTOTP: tp} if tp > 1 else {}
        launch |= {key: value for key, value in draft.launch.items() if key == "load_checkpoint"}
    if job.trainer and batch:
        launch["per_device_train_batch_size"] = batch[MICRO]
        if batch[MICRO] != micro and "trainer_state.json" in job.trainer.files:
            draft.assume(
                "the Trainer takes the per-device batch from its arguments; where it takes that of "
                "trainer_state.json (transformers 4, or auto_find_batch_size), change train_batch_size there too"
            )
    home = "" if job.trainer or tag is None else tag
    keystone = next((file.path for file in files if file.path.endswith("_model_states.pt")), None)
    draft.launch = launch
    return draft.plan(files, job.topology, home, keystone)


def _note_outcomes(source: Checkpoint, saved: Job, job: Job, draft: ZeroDraft) -> None:
    old, new = saved.layout, job.layout
    if job.topology != saved.topology or new != old:
        if (old.tp, old.pp) != (new.tp, new.pp) or 3 in (old.stage, new.stage):
            draft.remapped(Part.WEIGHTS, f"laid out for {job.topology}")
        if Part.OPTIMIZER in source.parts:
            draft.remapped(Part.OPTIMIZER, f"laid out for {job.topology}")
    if unused := _unused_stage_copies(source, job):
        note = f"fewer stages use the tied module, so the later stages' own state of {some_of(unused)} has no place"
        draft.dropped(note, Part.OPTIMIZER)

    writers = (job.layout.tp, job.layout.pp, job.layout.dp if job.layout.stage == 3 else 1)
    same_writers = writers == (saved.layout.tp, saved.layout.pp, len(saved.clients[0]))
    differing = {key for entries in source.state.per_rank.values() for key in entries}
    if source.state.rng is not None and (job.layout.ranks != saved.layout.ranks or not same_writers):
        draft.remapped(Part.RNG, "the new ranks take the old ranks' generators in turn")
    if not same_writers and (own := sorted(str(key) for key in differing if not is_rng(key))):
        note = f"client state that differs between ranks ({some_of(own)}) goes to the new ranks in turn"
        if any(map(is_data_position, own)):
            draft.dropped(f"{note}, and no longer gives their place in the data", Part.DATA)
        else:
            draft.assume(note)


def _unused_stage_copies(source: Checkpoint, job: Job) -> list[str]:
    if job.pipeline is None:
        return []
    uses = sum(any(not owner.isdecimal() for owner in owners) for owners in job.pipeline.stages)
    copies = (tensor.name.rpartition("@") for tensor in source.tensors.values())
    return sorted({name for name, at, use in copies if at and use.isdecimal() and int(use) >= uses})

"""Plan a DeepSpeed checkpoint."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Tensor
from ckpttool.formats.base import Place
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.convert.structure import (
    PIPELINE_ASSUMED,
    into_pipeline,
    job_renamed,
    llama_names,
    out_of_pipeline,
    pipeline_names,
)
from ckpttool.formats.deepspeed.layout.client_state import is_data_position, is_rng
from ckpttool.formats.deepspeed.layout.job import Job, configured
from ckpttool.formats.deepspeed.layout.precision import with_precision
from ckpttool.formats.deepspeed.layout.trainer import trainer_files
from ckpttool.formats.deepspeed.write import settings
from ckpttool.formats.deepspeed.write.launch import (
    MICRO,
    TOTAL,
    batch_settings,
    global_batch,
    layout_settings,
    saved_config,
)
from ckpttool.formats.deepspeed.write.like import as_like
from ckpttool.formats.deepspeed.write.rank_files import lay_out
from ckpttool.formats.deepspeed.write.target import Target, retarget
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.mapping.architecture import Model


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    request.accept_only("DeepSpeed", settings.OPTIONS, settings.ALL)
    saved: Job = source.native
    job, model = _restructured(saved, Model(source.tensors, {}), request)
    assume = [*source.assumptions, *model.assumptions]
    if request.like:
        job, request = as_like(job, request)
    if request.dtype is not None:
        job = with_precision(job, request.dtype, source.state.loss_scale, assume)
    target = retarget(job, model.tensors, request, request.config or source.state.model_config or {})
    target = replace(target, assumptions=[*assume, *target.assumptions])
    if Part.OPTIMIZER not in source.parts and saved.groups:  # --weights-only
        target = weights_alone(target)
    tag = (
        place.folder.name.removesuffix(names.UNIVERSAL_SUFFIX if saved.layout.universal else "") if place.run else None
    )
    planned = plan_job(target, model.tensors, tag, global_batch(saved), configured(saved.config, MICRO))
    outcomes, assumptions = _outcomes(source, saved, target.job)
    assumptions += request.not_needed("a reshard of DeepSpeed keeps the tensors' names", "family")
    is_cut_anew = target.job.layout.tp != saved.layout.tp or request.get(settings.VOCABULARY_PARALLEL) is not None
    if target.job.layout.tp == 1 or not is_cut_anew or settings.KV_HEADS.key in request.settings:
        assumptions += request.not_needed(
            "a reshard of DeepSpeed takes only the heads from it, for a new --tp", "config"
        )
    return replace(planned, outcomes=outcomes, assumptions=[*planned.assumptions, *assumptions])


def _restructured(job: Job, model: Model, request: Request) -> tuple[Job, Model]:
    """Into a `PipelineModule` or out of one, which changes the parameters' names."""
    has_stages = (request.pp or len(request.pp_layout or ())) > 1
    wanted = request.get(settings.PIPELINE)
    if (job.pipeline is not None or has_stages if wanted is None else wanted) == (job.pipeline is not None):
        return job, model
    if job.splits is None or job.experts:
        raise UnsupportedError("only a dense, Llama-like model can enter or leave a PipelineModule")
    pipeline = None
    if job.pipeline is None:
        names, pipeline = pipeline_names(model.weights)
        model = into_pipeline(model, names)
    elif found := llama_names(model.weights):
        names, model = found, out_of_pipeline(model, found)
    else:
        raise UnsupportedError(f"the pipeline cannot become a plain module unless {PIPELINE_ASSUMED}")
    job = job_renamed(job, names, model.weights)
    pipeline = pipeline and replace(pipeline, orders=(pipeline.order_on(0, job.groups),))
    job = replace(job, pipeline=pipeline, layout=replace(job.layout, pp=1))
    return job, replace(model, assumptions=(PIPELINE_ASSUMED,))


def weights_alone(target: Target) -> Target:
    """Stage 3 and the universal layout keep weights only as masters, so they still need their groups."""
    job = target.job
    keeps_groups = job.layout.stage == 3 or job.layout.universal
    start = {"global_steps": 0, "skipped_steps": 0, "global_samples": 0, "lr_scheduler": None, "data_sampler": None}
    job = replace(
        job,
        engine={**job.engine, **start},
        groups=tuple(replace(group, schedule={}) for group in job.groups if keeps_groups),
        scalars={name: {} for name in job.scalars if keeps_groups},
        clients=[[{}]] * len(job.clients),
        consumed_samples=0,
        trainer=None,
    )
    return Target(job, target.assumptions, {**target.arguments, "load_checkpoint": "load_module_only=True"})


def plan_job(
    target: Target, tensors: Mapping[str, Tensor], tag: str | None, total_batch: int | None, micro_batch: Any
) -> Plan:
    """With a `tag`, a run folder with its pointer; without, the step's folder alone."""
    job, assumptions = target.job, list(target.assumptions)
    layout = job.layout
    batch = batch_settings(total_batch, micro_batch, layout.dp, assumptions)
    if job.config:
        job = replace(job, engine={**job.engine, "ds_config": saved_config(job, batch)})
    files = lay_out(job, tensors)
    if tag is not None:
        tag += names.UNIVERSAL_SUFFIX if layout.universal else ""
        files = [replace(file, path=f"{tag}/{file.path}") for file in files]
        files += trainer_files(job.trainer, layout.ranks) if job.trainer else []
        pointer = names.UNIVERSAL_POINTER if layout.universal else names.POINTER
        files.append(OutputFile.of(pointer, [os.fsencode(tag)], commits=True))

    launch: dict[str, Any] = {"world_size": layout.ranks, **layout_settings(job), **target.arguments, **batch}
    if layout.universal:  # it loads at any layout
        launch = {"checkpoint.load_universal": True, TOTAL: total_batch}
        launch |= {key: value for key, value in target.arguments.items() if key == "load_checkpoint"}
    if job.trainer and batch:
        launch["per_device_train_batch_size"] = batch[MICRO]
        if batch[MICRO] != micro_batch and "trainer_state.json" in job.trainer.files:
            assumptions.append(
                "the Trainer takes the per-device batch from its arguments; where it takes that of "
                "trainer_state.json (transformers 4, or auto_find_batch_size), change train_batch_size there too"
            )
    home = "" if job.trainer or tag is None else tag
    keystone = next((file.path for file in files if file.path.endswith("_model_states.pt")), None)
    return Plan(files, job.topology, home=home, assumptions=assumptions, launch=launch, keystone=keystone)


def _outcomes(source: Checkpoint, saved: Job, job: Job) -> tuple[dict[Part, Outcome], list[str]]:
    outcomes: dict[Part, Outcome] = {}
    assumptions = []
    if job.topology != saved.topology or job.layout != saved.layout:
        if (saved.layout.tp, saved.layout.pp) != (job.layout.tp, job.layout.pp) or 3 in (
            saved.layout.stage,
            job.layout.stage,
        ):
            outcomes[Part.WEIGHTS] = Outcome(Fate.REMAPPED, f"laid out for {job.topology}")
        if Part.OPTIMIZER in source.parts:
            outcomes[Part.OPTIMIZER] = Outcome(Fate.REMAPPED, f"laid out for {job.topology}")
    if unused := _unused_stage_copies(source, job):
        note = f"fewer stages use the tied module, so the later stages' own state of {some_of(unused)} has no place"
        outcomes[Part.OPTIMIZER] = Outcome(Fate.DROPPED, note)

    writers = (job.layout.tp, job.layout.pp, job.layout.dp if job.layout.stage == 3 else 1)
    same_writers = writers == (saved.layout.tp, saved.layout.pp, len(saved.clients[0]))
    differing = {key for entries in source.state.per_rank.values() for key in entries}
    if source.state.rng is not None and (job.layout.ranks != saved.layout.ranks or not same_writers):
        outcomes[Part.RNG] = Outcome(Fate.REMAPPED, "the new ranks take the old ranks' generators in turn")
    if not same_writers and (own := sorted(str(key) for key in differing if not is_rng(key))):
        note = f"client state that differs between ranks ({some_of(own)}) goes to the new ranks in turn"
        if any(map(is_data_position, own)):
            outcomes[Part.DATA] = Outcome(Fate.DROPPED, f"{note}, and no longer gives their place in the data")
        else:
            assumptions.append(note)
    return outcomes, assumptions


def _unused_stage_copies(source: Checkpoint, job: Job) -> list[str]:
    if job.pipeline is None:
        return []
    uses = sum(any(not owner.isdecimal() for owner in owners) for owners in job.pipeline.stages)
    copies = (tensor.name.rpartition("@") for tensor in source.tensors.values())
    return sorted({name for name, at, use in copies if at and use.isdecimal() and int(use) >= uses})

"""Translates a DeepSpeed run to and from the neutral form."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Kind, Role
from ckpttool.engine.fetch import number
from ckpttool.formats.common.neutral import STARTS_ANEW, with_masters
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.common.own_names import config_for_tp, model_from_names
from ckpttool.formats.deepspeed.config import Rates
from ckpttool.formats.deepspeed.convert.job import new_job
from ckpttool.formats.deepspeed.convert.structure import as_the_job_names_it, plain_model
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.formats.deepspeed.write.settings import OPTIONS, ConvertSettings
from ckpttool.formats.deepspeed.write.target import retarget
from ckpttool.formats.deepspeed.write.writer import plan_job, weights_alone
from ckpttool.formats.draft import Draft
from ckpttool.formats.plan import Plan, Request
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.hf_config import family_named
from ckpttool.training.batch import consumed_samples, settled_batch
from ckpttool.training.counters import Counters
from ckpttool.training.groups import Group, idle_names, with_idle_state, with_level_steps
from ckpttool.training.optimizers.factors import gathered, is_factor
from ckpttool.training.schedules import Schedule, schedule_at, schedule_in

_DECAYS = {"WarmupLR": "constant", "WarmupDecayLR": "linear", "WarmupCosineLR": "cosine"}
_FOR_EITHER = {"last_batch_iteration", "last_epoch", "_step_count", "_last_lr", "base_lrs", "lr_lambdas"}
"""The entries that we write where the job's scheduler is unknown. They are not all that one of torch's loads."""


def model_of(source: Checkpoint, request: Request) -> Model:
    stored, config = Model(source.tensors, source.state.parameters), request.config or source.state.model_config
    if not config or family_named(config, request.catalog) is None:
        return model_from_names(stored, config, request)
    return plain_model(stored, config, request)


def counters_of(source: Checkpoint) -> Counters:
    job: Job = source.native
    state = source.state
    schedule = _schedule(state.scheduler, job) if isinstance(state.scheduler, Mapping) else None
    return Counters(state.step, schedule, state.consumed_samples, job.global_batch, loss_scale=state.loss_scale)


def _schedule(saved: Mapping[str, Any], job: Job) -> Schedule | None:
    # We write both kinds of count. A torch scheduler that has loaded DeepSpeed's saves it again, and never moves it.
    of_torch = schedule_in({key: value for key, value in saved.items() if key != "last_batch_iteration"})
    if not isinstance(saved.get("last_batch_iteration"), int) or (of_torch and saved.keys() - _FOR_EITHER):
        return of_torch
    position = of_torch.position if of_torch else saved["last_batch_iteration"] + 1  # DeepSpeed's start at -1
    config = job.settings
    decay, given, peak = _DECAYS.get(config.scheduler.type), config.scheduler.params, config.optimizer.params.lr
    if decay is None:
        return schedule_at(position, saved)
    if decay == "cosine":
        present = max((number(group.settings.get("lr")) or 0 for group in job.groups), default=0)
        # An optimizer that the job's code made has its peak in no file, and only the present rate tells it.
        if peak is None and present and (ratio := _cosine_ratio(given, position - 1)):
            peak = _as_typed(present / ratio)
        floor = peak and _as_typed(peak * given.cos_min_ratio)
    else:
        rates = (peak if given.warmup_max_lr is None else given.warmup_max_lr, given.warmup_min_lr)
        peak, floor = (max(rate) if isinstance(rate, list) else rate for rate in rates)
    return Schedule(position, peak, floor, given.warmup_num_steps, given.total_num_steps, decay)


def _cosine_ratio(given: Rates, iteration: int) -> float:
    """Returns the share of its peak that WarmupCosineLR gives after this iteration, which counts from 0."""
    warmup = max(given.warmup_num_steps, 2)
    if iteration < 0 or given.total_num_steps is None:
        return 0
    if iteration < warmup:
        done = iteration / warmup if given.warmup_type == "linear" else math.log(iteration + 1, warmup)
        return given.warmup_min_ratio + (1 - given.warmup_min_ratio) * done
    done = min(1, (iteration - warmup + 1) / max(1, given.total_num_steps - warmup))
    return given.cos_min_ratio + (1 - given.cos_min_ratio) * (1 + math.cos(math.pi * done)) / 2


def _as_typed(rate: float) -> float:
    """Drops the rounding error of a computed rate, since Megatron compares it with the number on its command line."""
    return float(f"{rate:.12g}")


def plan(
    model: Model, counters: Counters, request: Request, groups: Sequence[Group] = (), micro_batch: int | None = None
) -> Plan:
    """`groups` and `micro_batch` are the job's, where its trainer settles them."""
    draft = Draft.of(request, "DeepSpeed", "deepspeed", OPTIONS, ConvertSettings)
    like = draft.like(Job, "DeepSpeed")
    if like and like.splits is None:
        raise UsageError("--like needs a DeepSpeed checkpoint whose tensor-parallel shards can be joined")
    config = config_for_tp(model, request) or {}
    # What is left out is 1, as the source's topology was another framework's.
    stages = len(request.pp_layout) if request.pp_layout else 1
    request = replace(request, dp=request.dp or 1, tp=request.tp or 1, pp=request.pp or stages, ep=request.ep or 1)
    draft.request = request
    is_known = model.architecture is not None
    model, pipeline = as_the_job_names_it(model, request, draft.given, like)
    model = with_level_steps(_with_idle_settled(model, request, like))
    draft.assume(*model.assumptions)
    resumes, dtype = model.has_optimizer_state, _dtype(model, request)
    if any(weight.is_parameter and weight.dtype is not dtype for weight in model.weights.values()):
        draft.remapped(Part.WEIGHTS, f"{dtype}, rounded from masters that keep every bit")
    batch = settled_batch(draft, counters.batch, like.global_batch if like else None, of_run=True)
    if resumes:
        model = with_masters(_with_own_shapes(model), dtype)
        counters = replace(counters, consumed_samples=consumed_samples(draft, counters, batch))
    job, model = new_job(model, counters, draft, dtype, pipeline, is_known, groups)
    micro_batch = job.settings.train_micro_batch_size_per_gpu or micro_batch
    job = retarget(job, model.tensors, draft, config)
    if not resumes:
        job, draft.outcomes[Part.STEP] = weights_alone(job, draft), STARTS_ANEW
    return plan_job(job, model.tensors, draft, f"global_step{job.engine['global_steps']}", batch, micro_batch)


def _with_idle_settled(model: Model, request: Request, like: Job | None) -> Model:
    """torch has no state for a frozen or unused parameter. ZeRO leaves out the first, and needs it for the other."""
    stage = like.layout.stage if like and request.zero_stage is None else request.zero_stage
    model = model if stage == 0 else _without_frozen(model, like)
    if stage == 0 or not (idle := idle_names(model)):
        return model
    frozen = {name for name in idle if not (like and name in like.scalars)}
    note = f"{some_of(sorted(frozen))} had no update, and are taken to be frozen; --like PATH tells if they are unused"
    tensors = {key: t for key, t in model.tensors.items() if t.role == Role.MODEL or t.name not in frozen}
    notes = (*model.assumptions, *[note] * bool(frozen and not like))
    parameters = other_entries(model.parameters, frozen)
    return with_idle_state(replace(model, tensors=tensors, parameters=parameters, assumptions=notes))


def _without_frozen(model: Model, like: Job | None) -> Model:
    """An optimizer that keeps nothing does not show which of its parameters are frozen, unless it has masters."""
    listed = [name for name, state in model.parameters.items() if state.keeps_nothing and name in model.weights]
    if not listed or any(tensor.role == Role.MASTER for tensor in model.tensors.values()):
        return model
    if like and like.scalars:
        frozen = [name for name in listed if name not in like.scalars]
        notes = [f"{some_of(frozen)} are taken to be frozen, as in --like"] * bool(frozen)
    else:
        frozen = [name for name in listed if model.weights[name].kind is Kind.FROZEN]
        notes = ["SGD without momentum does not show a frozen parameter in its groups; --like PATH does"]
    return replace(model, parameters=other_entries(model.parameters, frozen), assumptions=(*model.assumptions, *notes))


def _with_own_shapes(model: Model) -> Model:
    shown = {name: state.optimizer for name, state in model.parameters.items()}
    factors = (tensor for tensor in model.tensors.values() if is_factor(tensor.role))
    own = {tensor.key: replace(tensor, array=gathered(tensor, shown.get(tensor.name))) for tensor in factors}
    return replace(model, tensors={**model.tensors, **own})


def _dtype(model: Model, request: Request) -> DType:
    """The job's, or else the source's. A 16-bit job rounds float32 weights as it loads them."""
    weights = request.like.role("model") if request.like and model.has_optimizer_state else model.weights
    parameters = [w for w in weights.values() if w.dtype.is_float and w.kind is not Kind.BUFFER]
    return request.dtype or max(parameters, key=lambda weight: weight.array.size).dtype

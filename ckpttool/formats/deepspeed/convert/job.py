"""Describe the DeepSpeed job that goes on with a run from another framework."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Kind, Role
from ckpttool.formats import torch_job
from ckpttool.formats.common.neutral import Counters, without_masters
from ckpttool.formats.deepspeed.layout.experts import DEFAULT_MAX_GROUP_SIZE, parse_expert, regroup
from ckpttool.formats.deepspeed.layout.job import NEWEST_VERSION, Experts, Group, Job, Layout, Pipeline, Wrapper
from ckpttool.formats.deepspeed.layout.precision import with_precision
from ckpttool.formats.deepspeed.read.merge import group_schedules
from ckpttool.formats.deepspeed.write import settings
from ckpttool.formats.param_groups import (
    ADAM_DEFAULTS,
    assumed_settings,
    group_settings,
    optimized_names,
    peak_of_group,
    settings_of,
    steps_taken,
)
from ckpttool.formats.plan import Request, one_sided
from ckpttool.formats.torch_scheduler import scheduler_at
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.lora import factor_named

# The saved groups replace the job's own. With these, torch's AdamW, FusedAdam and CPUAdam all find what they read.
_FOR_ANY_ADAM = {"bias_correction": True, "amsgrad": False, "maximize": False}
_ADAM_ROLES = (Role.MODEL, Role.MASTER, Role.EXP_AVG, Role.EXP_AVG_SQ)


def new_job(
    model: Model,
    counters: Counters,
    request: Request,
    dtype: DType,
    pipeline: Pipeline | None,
    is_known: bool,
    given: Sequence[torch_job.Group] = (),
) -> tuple[Job, Model]:
    """On one rank, or laid out as `--like` is. `is_known` says that the weights are in the module order of a family."""
    like: Job | None = request.like.native if request.like else None
    assume = list(model.assumptions)
    model = _classified(model, request, is_known, assume)
    trained = [name for name, weight in model.weights.items() if weight.kind is Kind.TRAINED and not weight.alias_of]
    job = Job(Layout(1, 1, Wrapper.ZERO), {"checkpoint_parallel_dimensions": {}, "ds_version": NEWEST_VERSION})
    if like and like.groups:
        job, groups = like, _groups_like(like, model, trained, assume)
    elif given:
        groups = tuple(Group({**_FOR_ANY_ADAM, **group.fields}, tuple(group.names)) for group in given)
    else:
        if not is_known:
            trained = _order(model, trained, request, assume)
        job, groups = replace(job, pipeline=pipeline), _usual_groups(model, trained, request, assume)
        if experts := _experts(model):
            sizes = {name: weight.array.size for name, weight in model.weights.items()}
            limit = request.get(settings.MAX_GROUP_SIZE) or DEFAULT_MAX_GROUP_SIZE
            job, groups = replace(job, experts=experts), regroup(groups, experts, sizes, 1, limit)
        if pipeline:
            job = replace(job, pipeline=replace(pipeline, orders=(pipeline.order_on(0, groups),)))

    scheduler = _scheduler(counters, groups, like) if model.has_optimizer_state else None
    schedules = group_schedules(scheduler, len(groups))
    engine = {
        **job.engine,
        "lr_scheduler": scheduler,
        "data_sampler": None,
        "random_ltd": None,
        "skipped_steps": 0,
        "global_steps": counters.step or 0,
        "ds_config": {"zero_optimization": {}, **job.config},
    }
    engine.pop("global_samples", None)  # without it, the engine takes steps x its own batch
    if counters.consumed_samples is not None:
        engine["global_samples"] = counters.consumed_samples * (1 if job.pipeline else request.tp or 1)
    job = replace(
        job,
        engine=engine,
        groups=tuple(replace(group, schedule=own) for group, own in zip(groups, schedules, strict=True)),
        scalars={name: _step(model, name, like) for name in trained},
        scaling={},
        wrapper_state={key: value for key, value in job.wrapper_state.items() if key == "clip_grad"},
        clients=[[{}]] * (job.layout.tp * job.layout.pp),
        module_extras={},
        has_all_frozen=(is_known or request.zero_stage == 3 or bool(like)) and not _is_adapter_alone(model),
        sub_groups=(),
        consumed_samples=counters.consumed_samples,
        trainer=None,
    )
    job = with_precision(job, dtype, counters.loss_scale, assume)
    return job, replace(model, assumptions=tuple(assume))


def _is_adapter_alone(model: Model) -> bool:
    """Saved without the frozen model below it, which the job loads itself."""
    factors = filter(None, map(factor_named, model.weights))
    return any(f"{factor.module}.base_layer.weight" not in model.weights for factor in factors)


def _classified(model: Model, request: Request, is_known: bool, assume: list[str]) -> Model:
    """Stage 3 cuts parameters, frozen ones too, and keeps buffers whole."""
    if odd := sorted({t.role for t in model.tensors.values()} - set(_ADAM_ROLES)) if not request.like else ():
        raise UnsupportedError(f"the optimizer keeps {some_of(odd)}, so it is not Adam; --like PATH gives its settings")
    of_job = torch_job.optimizer_roles(request.like.tensors if request.like else {})
    torch_job.require_same_optimizer(without_masters(model), of_job - {Role.MASTER}, request)
    optimized = optimized_names(model)
    theirs = request.like.role(Role.MODEL) if request.like else {}
    tensors, guessed = dict(model.tensors), []
    for name, weight in model.weights.items():
        is_parameter = weight.dtype.is_float and (weight.is_parameter or (is_known and weight.kind is not Kind.BUFFER))
        if (weight.alias_of or name) in optimized:
            kind = Kind.TRAINED
        elif name in theirs and theirs[name].kind is not Kind.UNKNOWN:
            kind = Kind.FROZEN if theirs[name].kind is Kind.TRAINED and optimized else theirs[name].kind
        elif not is_parameter:
            kind = Kind.BUFFER
        elif not optimized:
            kind = Kind.TRAINED
        else:
            kind = Kind.FROZEN
        guessed += [name] if weight.kind is Kind.UNKNOWN and kind is not Kind.TRAINED and not is_known else []
        tensors[weight.key] = replace(weight, kind=kind)
    if guessed and not theirs and request.zero_stage == 3:
        assume.append(f"whether {some_of(guessed)} are buffers or frozen parameters is judged by their names")
    return replace(model, tensors=tensors)


def _is_positional(model: Model, request: Request) -> bool:
    return not request.get(settings.UNIVERSAL) and (model.has_optimizer_state or request.zero_stage == 3)


def _order(model: Model, trained: Sequence[str], request: Request, assume: list[str]) -> list[str]:
    """For a model of no known family. An optimizer's own order is the best evidence, as files are often sorted."""
    if (found := request.catalog.recognise(trained)) and all(map(found.match, trained)):
        return sorted(trained, key=lambda name: found.naming.position(found.bare(name)))
    order = list(model.parameters if model.parameters.keys() == set(trained) else trained)
    if _is_positional(model, request):
        if len(order) > 2 and order == sorted(order):
            raise UsageError(
                "DeepSpeed loads by position, and the source lists its parameters alphabetically; give a checkpoint "
                "of the target job with --like PATH, or use --set universal=true, which loads by name"
            )
        assume.append(f"the job's parameters are in the source's order: {some_of(order)} (--like PATH gives the job's)")
    return order


def _usual_groups(model: Model, trained: Sequence[str], request: Request, assume: list[str]) -> tuple[Group, ...]:
    """Matrices, and then vectors without decay, if the settings allow that; otherwise one for each distinct setting."""
    own, weights = {name: settings_of(model, name) for name in trained}, model.weights
    if model.has_optimizer_state and any(
        name not in model.parameters or ADAM_DEFAULTS.keys() - model.parameters[name].settings.keys()
        for name in trained
    ):
        assume.append(f"Adam's settings are {ADAM_DEFAULTS} where the source does not record them")
    by_shape = all(not own[name]["weight_decay"] for name in trained if len(weights[name].shape) < 2)
    members: dict[tuple[bool, bool, str], list[str]] = {}
    for name in trained:
        key = (parse_expert(name) is not None, by_shape and len(weights[name].shape) < 2, repr(own[name]))
        members.setdefault(key, []).append(name)
    groups = tuple(
        Group({**_FOR_ANY_ADAM, **own[names[0]], **({"moe": True} if key[0] else {})}, (*names,), 1 if key[0] else None)
        for key, names in sorted(members.items(), key=lambda item: item[0][:2])
    )
    if _is_positional(model, request) or request.get(settings.UNIVERSAL):
        listed = "; ".join(f"{some_of(g.names, 2)} (weight decay {g.settings['weight_decay']})" for g in groups)
        assume.append(f"the job's optimizer has these groups, each in module order: {listed}. --like PATH gives others")
    return groups


def _groups_like(like: Job, model: Model, trained: Sequence[str], assume: list[str]) -> tuple[Group, ...]:
    if odd := one_sided(trained, like.scalars, "trains"):
        raise UsageError(odd)
    for group in like.groups if model.has_optimizer_state else ():
        assume += assumed_settings(model, group.names, group.settings)
    if not model.parameters:
        return like.groups
    groups = []
    for group in like.groups:
        known = {name: model.parameters[name].settings for name in group.names if name in model.parameters}
        values = group_settings(model, group.names, known, assume)
        # Apex's optimizers count their steps in the group.
        steps = [model.parameters[name].step for name in known]
        counted = {"step": steps[0]} if group.settings.get("step") and steps else {}
        groups.append(replace(group, settings={**group.settings, **values, **counted}))
    return tuple(groups)


def _experts(model: Model) -> Experts | None:
    counts: dict[str, int] = {}
    for expert in filter(None, map(parse_expert, model.weights)):
        counts[expert.layer] = max(counts.get(expert.layer, 0), expert.number + 1)
    return Experts(counts) if counts else None


def _step(model: Model, name: str, like: Job | None) -> dict[str, Any]:
    if f"{Role.EXP_AVG}/{name}" not in model.tensors:
        return {}
    step = steps_taken(model, name)
    is_tensor = like is not None and isinstance(like.scalars.get(name, {}).get("step"), np.ndarray)
    return {"step": np.array(step, np.float32) if is_tensor else step}


def _torch_schedule(counters: Counters, groups: Sequence[Group]) -> dict[str, Any]:
    """The state of a `LambdaLR`. What it leaves out, the job's own scheduler keeps."""
    schedule, rates = counters.schedule, [group.settings.get("lr", 0.0) for group in groups]
    position = counters.position or 0
    state = {"last_epoch": position, "_step_count": position + 1, "_last_lr": rates, "lr_lambdas": [None] * len(rates)}
    if schedule and schedule.peak_lr is not None:
        state["base_lrs"] = [peak_of_group(rate, max(rates), schedule.peak_lr) for rate in rates]
    return state


def _scheduler(counters: Counters, groups: Sequence[Group], like: Job | None) -> Mapping[str, Any] | None:
    """Without `--like`, a state that both DeepSpeed's own schedulers and torch's load."""
    state, theirs = _torch_schedule(counters, groups), like.engine.get("lr_scheduler") if like else None
    state["last_batch_iteration"] = state["last_epoch"] - 1
    if like and like.trainer and "trainer_state.json" in like.trainer.files and theirs is None:
        return None
    if not isinstance(theirs, Mapping):
        return state
    if "last_epoch" in theirs or "_schedulers" in theirs:
        peaks = state.get("base_lrs") or theirs.get("base_lrs") or state["_last_lr"]
        theirs = scheduler_at(theirs, state["last_epoch"], peaks, state["_last_lr"])
    return {**theirs, **{key: value for key, value in state.items() if key in theirs and key != "lr_lambdas"}}

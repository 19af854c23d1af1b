"""Makes Megatron's optimizer groups, scheduler and sample counters for a run that another framework began."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ckpttool.core.arrays.lazy import constant
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.optimizer import IS_EXPERT, Group, Layout, Optimizer, muon_scale
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.settings import BatchSizes
from ckpttool.formats.megatron.write.options import ConvertSettings
from ckpttool.mapping.architecture import Model
from ckpttool.training.batch import consumed_samples, settled_batch
from ckpttool.training.counters import Counters
from ckpttool.training.groups import hyperparameter
from ckpttool.training.optimizers.builtin import MUON, SGD
from ckpttool.training.optimizers.state import parameter_state
from ckpttool.training.optimizers.table import Words
from ckpttool.training.schedules import settled_schedule

# The scheduler's names for the schedule's fields. It counts the last two in samples.
_RATES = {"peak_lr": "max_lr", "min_lr": "min_lr", "decay": "lr_decay_style"}
_LENGTHS = {"warmup_steps": "lr_warmup_steps", "total_steps": "lr_decay_steps"}
_USUAL_HYSTERESIS = 2


def training_of(
    draft: Draft[ConvertSettings], model: Model, parameters: Mapping[str, Parameter], counters: Counters, fp16: bool
) -> tuple[Optimizer, dict[str, Any], int | None]:
    """Returns the optimizer, the scheduler's state and the consumed samples. `model` has Megatron's names."""
    like = draft.like(Job, "Megatron")
    theirs = [group for group in like.optimizer.groups if not group.get(IS_EXPERT)] if like and like.optimizer else []
    vectors = {name for name, parameter in parameters.items() if parameter.is_vector}
    of_muon = {name: state for name, state in model.parameters.items() if state.optimizer == MUON.name}
    if of_muon and theirs:
        raise UsageError("a run on two optimizers gives the job its groups; leave out --like")
    rest = replace(model, parameters=other_entries(model.parameters, of_muon))
    settings = _one_for_all(draft, rest, vectors, next((group for group in theirs if group.get("wd_mult")), {}))
    batch = settled_batch(draft, counters.batch, BatchSizes.of(like.settings).global_batch_size if like else None)
    if (consumed := consumed_samples(draft, counters, batch)) is None:
        draft.assume("the job counts its samples from 0; --set global_batch_size=N gives it its position")
    scheduler = _scheduler(draft, counters, settings.get("lr"), batch, like and like.common.get("opt_param_scheduler"))
    steps = {state.step for state in rest.parameters.values()} - {None}
    if len(steps) > 1:
        raise UnsupportedError(f"Megatron counts one step for all parameters, and these are at {some_of(steps)}")
    if not steps and draft.optimizer.counts_steps:
        draft.assume(f"the source does not record the optimizer's step; the job's step, {counters.step or 0}, is used")
    scaler = None
    if fp16 and counters.loss_scale:
        scale = constant(np.array([counters.loss_scale], np.float32))
        scaler = {"scale": scale, "growth_tracker": 0, "hysteresis_tracker": _USUAL_HYSTERESIS}
    keys = draft.given.keys_by_field()
    draft.launch |= {keys[field]: scheduler[name] for field, name in _RATES.items()}
    if batch:
        draft.launch["global_batch_size"] = batch
        draft.launch |= {keys[field]: scheduler[name] // batch for field, name in _LENGTHS.items()}
    else:
        draft.launch["override_opt_param_scheduler"] = True
    draft.launch |= draft.words.arguments(settings)
    draft.launch["weight_decay"] = scheduler.get("end_wd", settings["weight_decay"])
    groups, step = _groups(theirs, draft.words, settings, scheduler), next(iter(steps), counters.step)
    if of_muon:
        muon = _muon_group(draft, replace(model, parameters=of_muon), parameters, settings, scheduler)
        groups = [muon, *({**group, **MUON.frameworks[draft.framework].beside} for group in groups)]
    elif draft.optimizer is SGD:  # the distributed optimizer is for Adam alone
        draft.launch["optimizer"] = draft.words.name
        return Optimizer(Layout.NON_DISTRIBUTED, groups, None, scaler), scheduler, consumed
    return Optimizer(Layout.FULLY_RESHARDABLE, groups, step, scaler), scheduler, consumed


def _muon_group(
    draft: Draft[ConvertSettings],
    model: Model,
    parameters: Mapping[str, Parameter],
    of_adam: Mapping[str, Any],
    scheduler: Mapping[str, Any],
) -> Group:
    """`model` lists only Muon's parameters. Megatron gives it every matrix but the embeddings, at Adam's rate."""
    trained = {tensor.name for tensor in model.tensors.values() if tensor.is_optimizer_state}
    spared = {name for name in trained if parameters[name].is_vector or parameters[name].is_vocabulary}
    taken = {name for name in trained if parameters[name].is_linear} - spared
    if odd := (spared & model.parameters.keys()) | (taken - model.parameters.keys()):
        raise UnsupportedError(
            f"Megatron gives Muon all matrices but the embeddings, unlike this run: {some_of(sorted(odd))}"
        )
    muon = replace(draft, optimizer=MUON)
    settings = _one_for_all(muon, model, (), {})
    for key in (key for key in ("lr", "weight_decay") if settings.get(key) != of_adam.get(key)):
        raise UnsupportedError(
            f"Megatron has one {key} for Muon and Adam, and this run has {settings[key]} and {of_adam[key]}"
        )
    draft.launch |= {
        "optimizer": muon.words.name,
        **muon.words.arguments(settings),
        **muon_scale(settings["adjust_lr_fn"]),
    }
    in_group = {key: settings[key] for key in ("lr", "momentum", "weight_decay")}
    return _groups((), muon.words, in_group, scheduler)[0]


def _one_for_all(draft: Draft[ConvertSettings], model: Model, vectors: Collection[str], like: Group) -> dict[str, Any]:
    """Returns one set of hyperparameters. Megatron decays all matrices alike, and no vector."""
    own = {name: state.settings for name, state in model.parameters.items()}
    decays = {name: settings["weight_decay"] for name, settings in own.items() if "weight_decay" in settings}
    of_matrices = Counter(decay for name, decay in decays.items() if name not in vectors)
    keys = dict.fromkeys([*draft.optimizer.hyperparameters, "weight_decay"])
    theirs, settled = parameter_state(like, None, keys).settings, {}
    for key in keys:
        values = {settings[key] for settings in own.values() if key in settings}
        if key == "weight_decay":
            values = {decay for decay, _ in of_matrices.most_common(1)}
        if len(values) > 1:
            raise UnsupportedError(f"Megatron has one {key} for all parameters, and this run has {some_of(values)}")
        if values or key != "lr":
            settled[key] = hyperparameter(draft, key, next(iter(values), None), theirs.get(key))
    usual = settled["weight_decay"]
    if changed := [name for name, decay in decays.items() if decay != (0 if name in vectors else usual)]:
        rule = f"Megatron decays matrices by {usual} and never norms or biases"
        draft.assume(f"{rule}, so the weight decay changes for {some_of(changed, 2)}")
    return settled


def _scheduler(
    draft: Draft[ConvertSettings], counters: Counters, present_lr: float | None, batch: int | None, like: Any
) -> dict[str, Any]:
    """It counts samples. Megatron compares each of these settings with the job's, and stops if one differs."""
    given, source = draft.given, counters.schedule_or_step
    for key in given.stated(["lr_warmup_iters", "lr_decay_iters"]) if not batch else ():
        raise UsageError(f"Megatron's scheduler counts samples, so --set {key} needs --set global_batch_size=N too")
    shape, state = given if like else settled_schedule(draft, source, present_lr), dict(like or {})
    for field, name in (_RATES | _LENGTHS).items():
        if (value := getattr(shape, field)) is not None:
            state[name] = value * (batch or 1) if field in _LENGTHS else value
    if given.weight_decay is not None and "start_wd" in state:
        state["start_wd"] = state["end_wd"] = given.weight_decay
    if counters.schedule and not (given.decay or like or source.is_whole):
        why = "its shape is unknown or is none of Megatron's, and a job with another schedule stops as it loads"
        draft.dropped(f"{why}; give the job's own with {draft.remedy(*_RATES, *_LENGTHS)}", Part.SCHEDULER)
    elif counters.schedule and not batch:
        remedy = draft.remedy("global_batch_size")
        draft.dropped(f"Megatron's scheduler counts samples, so give {remedy}", Part.SCHEDULER)
    elif counters.schedule:
        draft.remapped(Part.SCHEDULER, f"counted in samples, {batch} to a step")
    return state | {"num_steps": source.position * (batch or 0)}


def _groups(
    like: Sequence[Group], words: Words, settings: Mapping[str, Any], scheduler: Mapping[str, Any]
) -> list[Group]:
    """A job finds its groups by their multipliers and flags, and from 0.21 on by their largest and least rate."""
    usual = {IS_EXPERT: False, "default_config": True, "lr_mult": 1.0, "is_decoupled_lr": False, **words.group}
    peak = scheduler["max_lr"]
    rates = {"max_lr": peak, "min_lr": scheduler["min_lr"], "lr": settings.get("lr", peak)}
    return [
        {
            **group,
            **(rates if group.get("default_config", True) and not group.get("is_decoupled_lr") else {}),
            **{key: value for key, value in settings.items() if key not in ("lr", "weight_decay")},
            "weight_decay": settings["weight_decay"] * group.get("wd_mult", 1),
        }
        for group in like or [usual | {"wd_mult": 1.0}, usual | {"wd_mult": 0.0}]
    ]

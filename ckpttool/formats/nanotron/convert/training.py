"""Translates the optimizer's settings and the learning rate schedule, to and from the neutral form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import tensor_key
from ckpttool.formats.draft import Draft
from ckpttool.formats.nanotron.layout.architecture import FINAL_NORM
from ckpttool.formats.nanotron.layout.documents import Document
from ckpttool.formats.nanotron.layout.job import Job
from ckpttool.formats.nanotron.layout.versions import OLD, group_in, require_one_group
from ckpttool.formats.nanotron.read.optimizer import Trained
from ckpttool.formats.nanotron.read.rank_state import LAMBDAS, RATES
from ckpttool.formats.nanotron.write.target import ConvertSettings
from ckpttool.mapping.architecture import Model
from ckpttool.training.counters import Counters
from ckpttool.training.groups import hyperparameters, steps_taken
from ckpttool.training.optimizers.table import Words
from ckpttool.training.schedules import Schedule, peak_of_group, peak_rate
from ckpttool.training.settings import Settings

SCHEDULER = "optimizer.learning_rate_scheduler"


def schedule_of(saved: Job) -> Schedule | None:
    if not (state := saved.scheduler):
        return None
    config, peak = saved.settings.learning_rate_scheduler, peak_rate(state)
    torch_state = state if all(len(state[key]) == 1 for key in RATES) else None
    schedule = Schedule(state["last_epoch"], peak, torch_state=torch_state)
    if config is None:
        return schedule
    warmup = (config.lr_warmup_steps or 0) if config.lr_warmup_style == "linear" else 0
    start = (config.lr_warmup_steps or 0) if config.lr_decay_starting_step is None else config.lr_decay_starting_step
    schedule = replace(schedule, min_lr=config.min_decay_lr, warmup_steps=warmup)
    if config.min_decay_lr in (None, peak):
        return replace(schedule, decay="constant")
    # A level stretch between the warm-up and the decay has no neutral form.
    if start == warmup and config.lr_decay_style in ("linear", "cosine") and config.lr_decay_steps:
        return replace(schedule, decay=config.lr_decay_style, total_steps=start + config.lr_decay_steps)
    return schedule


def require_all_trained(model: Model, roles: Sequence[str]) -> None:
    """nanotron trains every parameter, and refuses an optimizer that lacks one."""
    owners = (name for name, weight in model.weights.items() if weight.alias_of is None)
    if frozen := [name for name in owners if any(tensor_key(role, name) not in model.tensors for role in roles)]:
        cause = f"nanotron trains all parameters, and there are no moments for {some_of(frozen)}"
        raise UnsupportedError(f"{cause}; --weights-only starts a new optimizer")


def trained_parameters(
    draft: Draft[ConvertSettings], model: Model, counters: Counters, version: str, like: Job | None
) -> dict[str, Trained]:
    """Of a model under nanotron's names. The job takes all of these settings from the checkpoint."""
    theirs = like.trained[FINAL_NORM].group if like and FINAL_NORM in like.trained else {}
    own = hyperparameters(draft, model, model.weights, theirs, but=["lr"])
    present = max((settings["lr"] for settings in own.values() if "lr" in settings), default=None)
    recorded, of_like = (counters.schedule and counters.schedule.peak_lr) or None, theirs.get("initial_lr") or None
    if not (peak := draft.settle("peak_lr", like=of_like, source=recorded, default=present, say="the schedule's peak")):
        remedy = draft.remedy("peak_lr")
        raise UsageError(f"the source records no learning rate; give the schedule's peak with {remedy}")
    decay, trained = _one_decay(draft, {s.get("weight_decay") for s in own.values()}, theirs, version), {}
    for name, settings in own.items():
        rate, state = settings.get("lr", present or peak), model.parameters.get(name)
        group = {**(theirs or {**settings, **draft.words.group}), **settings, "lr": rate, **decay}
        group = {key: tuple(value) if isinstance(value, list) else value for key, value in group.items()}
        step = counters.step if state is None or state.step is None else state.step
        step = steps_taken(model, name) if step is None else step
        group["initial_lr"] = peak_of_group(rate, present or 0, peak)
        trained[name] = Trained(group_in(version, group), step)
    if version == OLD:
        require_one_group({name: parameter.group for name, parameter in trained.items()})
    return trained


def _one_decay(draft: Draft[ConvertSettings], decays: set[Any], like: Mapping[str, Any], version: str) -> Document:
    """Returns the weight decay for all parameters, unless each keeps its own."""
    needs_one, used = version == OLD and len(decays) > 1, some_of(sorted(decays, key=str))
    chosen = draft.settle("weight_decay", like=like.get("weight_decay") if needs_one else None)
    if chosen is None and needs_one:
        cause = f"nanotron {OLD} decays all parameters alike, and the source uses {used}"
        raise UsageError(f"{cause}; choose with --set weight_decay=X, or write version 1.5")
    if chosen is not None and decays != {chosen}:
        draft.assume(f"all parameters decay by {chosen}, where the source had {used}")
    return {} if chosen is None else {"weight_decay": chosen}


def scheduler_state(trained: Mapping[str, Trained], position: int, version: str) -> Document:
    rates = {key: sorted({own.group[name] for own in trained.values()}) for key, name in RATES.items()}
    return {
        "base_lrs": rates["base_lrs"],
        "last_epoch": position,
        "_step_count": position + 1,
        "_is_initial": False,
        "_get_lr_called_within_step": False,
        "_last_lr": rates["_last_lr"],
        LAMBDAS: [None if version == OLD else {}],
    }


def optimizer_settings(job: Job, words: Words) -> Document:
    """By dotted path. Where parameters differ, the checkpoint's own groups override these."""
    groups = [own.group for own in job.trained.values()]
    usual = {key: Counter(g[key] for g in groups).most_common(1)[0][0] for key in (*words.options, "initial_lr")}
    section = "optimizer" if job.version == OLD else "optimizer.optimizer_factory"
    return {
        "optimizer.accumulate_grad_in_fp32": job.has_masters,
        "optimizer.weight_decay": max(group.get("weight_decay", 0.0) for group in groups),
        **{f"{section}.{option}": value for option, value in words.arguments(usual).items()},
        f"{SCHEDULER}.learning_rate": usual["initial_lr"],
    }


def schedule_settings(schedule: Schedule | None, peak: float, draft: Draft[Settings]) -> Document:
    """The `learning_rate_scheduler` section, less its peak."""
    warmup = (schedule and schedule.warmup_steps) or 0
    settings = {"lr_warmup_steps": warmup, "lr_warmup_style": "linear" if warmup else "constant"}
    if schedule and schedule.decay in ("linear", "cosine") and schedule.total_steps:
        steps, least = schedule.total_steps - warmup, schedule.min_lr or 0.0
        return settings | {"lr_decay_style": schedule.decay, "lr_decay_steps": steps, "min_decay_lr": least}
    if not schedule or schedule.decay != "constant":
        draft.assume("the shape of the source's schedule is not known, so the settings below hold the rate level")
    return settings | {"lr_decay_style": "linear", "lr_decay_steps": 1, "min_decay_lr": peak}

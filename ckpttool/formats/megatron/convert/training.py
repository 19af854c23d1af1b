"""Megatron's optimizer groups, scheduler and sample counters for a run that another framework began."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from ckpttool.core.arrays.lazy import constant
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import ParameterState
from ckpttool.formats.adam import parameter_state
from ckpttool.formats.common.neutral import Counters, Schedule
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.optimizer import IS_EXPERT, Group, Layout, Optimizer
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.plan import Request, Setting, count, one_of

SETTINGS: tuple[Setting[Any], ...] = (
    Setting("global_batch_size", count),
    Setting("lr", float),
    Setting("min_lr", float),
    Setting("lr_decay_style", one_of("constant", "linear", "cosine")),
    Setting("lr_warmup_iters", int),
    Setting("lr_decay_iters", count),
    Setting("weight_decay", float),
)
# The scheduler's names for the arguments that it takes as they are, and for those that it counts in samples.
_AS_GIVEN = {"lr": "max_lr", "min_lr": "min_lr", "lr_decay_style": "lr_decay_style"}
_IN_STEPS = {"lr_warmup_iters": "lr_warmup_steps", "lr_decay_iters": "lr_decay_steps"}
_USUAL_ADAM = {"betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.01}
_USUAL_HYSTERESIS = 2


@dataclass(frozen=True)
class Training:
    optimizer: Optimizer
    scheduler: Mapping[str, Any]
    consumed_samples: int | None
    arguments: Mapping[str, Any]
    """What the job must be started with."""
    assumptions: tuple[str, ...]
    has_schedule: bool
    """Something says what the schedule is. If not, the rate is held."""


def training_of(
    states: Mapping[Parameter, ParameterState], counters: Counters, request: Request, like: Job | None, fp16: bool
) -> Training:
    given = {setting.key: request.get(setting) for setting in SETTINGS if setting.key in request.settings}
    assumptions: list[str] = []
    adam = _adam(states, given, like, assumptions)
    own_batch = counters.global_batch or _implied_batch(counters)
    batch = given.get("global_batch_size") or (like and like.settings.get("global_batch_size")) or own_batch
    consumed = counters.consumed_samples
    if consumed is None and batch and counters.step is not None:
        consumed = counters.step * (own_batch or batch)
        assumptions.append(f"{counters.step} steps are taken to have consumed {consumed} samples")
    elif consumed is None:
        assumptions.append("the job counts its samples from 0; --set global_batch_size=N gives it its position")

    for key in sorted(given.keys() & _IN_STEPS.keys()) if not batch else ():
        raise UsageError(f"Megatron's scheduler counts samples, so --set {key} needs --set global_batch_size=N too")
    scheduler = _scheduler(counters, adam.get("lr"), batch, given, like, assumptions)
    steps = {state.step for state in states.values()} - {None}
    if len(steps) > 1:
        raise UnsupportedError(f"Megatron counts one Adam step for all parameters, and these are at {some_of(steps)}")
    if not steps:
        assumptions.append(f"the source does not record Adam's step; the job's step, {counters.step or 0}, is used")
    scaler = None
    if fp16 and counters.loss_scale:
        scale = constant(np.array([counters.loss_scale], np.float32))
        scaler = {"scale": scale, "growth_tracker": 0, "hysteresis_tracker": _USUAL_HYSTERESIS}
    groups = _groups(adam, scheduler, like)
    optimizer = Optimizer(Layout.FULLY_RESHARDABLE, groups, next(iter(steps), counters.step), scaler)

    arguments = {
        "lr": scheduler["max_lr"],
        "min_lr": scheduler["min_lr"],
        "lr_decay_style": scheduler["lr_decay_style"],
    }
    if batch:
        arguments["global_batch_size"] = batch
        arguments["lr_warmup_iters"] = scheduler["lr_warmup_steps"] // batch
        arguments["lr_decay_iters"] = scheduler["lr_decay_steps"] // batch
    else:
        arguments["override_opt_param_scheduler"] = True
    arguments |= {"adam_beta1": adam["betas"][0], "adam_beta2": adam["betas"][1], "adam_eps": adam["eps"]}
    arguments["weight_decay"] = scheduler.get("end_wd", adam["weight_decay"])
    stated = "lr_decay_style" in given or (like and like.common.get("opt_param_scheduler"))
    has_schedule = bool(stated or (counters.schedule and _is_whole(counters.schedule)))
    return Training(optimizer, scheduler, consumed, arguments, tuple(assumptions), has_schedule)


def _is_whole(schedule: Schedule) -> bool:
    return bool(schedule.decay and schedule.peak_lr and (schedule.total_steps or schedule.decay == "constant"))


def _implied_batch(counters: Counters) -> int | None:
    if counters.step and counters.consumed_samples and counters.consumed_samples % counters.step == 0:
        return counters.consumed_samples // counters.step
    return None


def _adam(
    states: Mapping[Parameter, ParameterState], given: Mapping[str, Any], like: Job | None, assumptions: list[str]
) -> dict[str, Any]:
    """One set of settings. Megatron decays all matrices alike, and no vector."""
    adam: dict[str, Any] = {}
    for key in ("lr", "betas", "eps"):
        values = {state.settings[key] for state in states.values() if key in state.settings}
        if len(values) > 1:
            raise UnsupportedError(f"Megatron has one {key} for all parameters, and this run has {some_of(values)}")
        if values:
            adam[key] = values.pop()
    decays = {p: state.settings["weight_decay"] for p, state in states.items() if "weight_decay" in state.settings}
    of_matrices = Counter(decay for parameter, decay in decays.items() if not parameter.is_vector)
    if "weight_decay" in given or of_matrices:
        adam["weight_decay"] = given["weight_decay"] if "weight_decay" in given else of_matrices.most_common()[0][0]
    decaying = (group for group in (like.optimizer.groups if like and like.optimizer else ()) if group.get("wd_mult"))
    of_like = parameter_state(next(decaying, {}), None).settings
    for key in sorted(_USUAL_ADAM.keys() - adam.keys()):
        whose, adam[key] = ("--like's", of_like[key]) if key in of_like else ("Megatron's default", _USUAL_ADAM[key])
        assumptions.append(f"the source does not record Adam's {key}; {whose} {adam[key]} is used")
    if changed := [p.name for p, decay in decays.items() if decay != (0 if p.is_vector else adam["weight_decay"])]:
        assumptions.append(
            f"Megatron decays matrices by {adam['weight_decay']} and never norms or biases, "
            f"so the weight decay changes for {some_of(changed, 2)}"
        )
    return adam


def _scheduler(
    counters: Counters,
    present_lr: float | None,
    batch: int | None,
    given: Mapping[str, Any],
    like: Job | None,
    assumptions: list[str],
) -> dict[str, Any]:
    """It counts samples. Megatron compares each of these settings with the job's, and stops if one differs."""
    schedule, samples = counters.schedule or Schedule(counters.step or 0), batch or 1
    model = dict((like and like.common.get("opt_param_scheduler")) or {})
    chosen = {key: given[key] for key in (*_AS_GIVEN, *_IN_STEPS) if key in given}
    if not model:
        chosen = _completed(schedule, present_lr, chosen, like, assumptions)
    model |= {name: chosen[key] for key, name in _AS_GIVEN.items() if key in chosen}
    model |= {name: chosen[key] * samples for key, name in _IN_STEPS.items() if key in chosen}
    if "weight_decay" in given and "start_wd" in model:
        model["start_wd"] = model["end_wd"] = given["weight_decay"]
    return model | {"num_steps": schedule.position * batch if batch else 0}


def _completed(
    schedule: Schedule, present_lr: float | None, given: Mapping[str, Any], like: Job | None, assumptions: list[str]
) -> dict[str, Any]:
    """The schedule's five arguments: those given, then the source's, then ones that are made up and said."""
    known: dict[str, Any] = {}
    if _is_whole(schedule):
        known = {"lr": schedule.peak_lr, "min_lr": schedule.min_lr, "lr_decay_style": schedule.decay}
        known |= {"lr_warmup_iters": schedule.warmup_steps, "lr_decay_iters": schedule.total_steps}
    known = {key: value for key, value in known.items() if value is not None} | dict(given)
    rate, or_like = known.get("lr", present_lr), "" if like else ", or use --like"
    if rate is None:
        raise UsageError(f"the source records no learning rate; give it with --set lr=X{or_like}")
    is_constant = known.get("lr_decay_style", "constant") == "constant"
    made_up = {"lr": rate, "min_lr": rate if is_constant else 0.0, "lr_decay_style": "constant", "lr_warmup_iters": 0}
    made_up["lr_decay_iters"] = max(schedule.position, known.get("lr_warmup_iters", 0)) + 1
    # Neither the least rate nor the end of the decay has any effect on a constant rate.
    idle = ("min_lr", "lr_decay_iters") if is_constant else ()
    lacking = {key: value for key, value in made_up.items() if key not in known and key not in idle}
    if "lr_decay_iters" in lacking:
        raise UsageError(f"the source does not say where the decay ends; give it with --set lr_decay_iters=N{or_like}")
    if lacking:
        used = ", ".join(f"{key} {value}" for key, value in lacking.items())
        effect = f"the rate stays at {rate}" if "lr_decay_style" in lacking else f"it is taken to have {used}"
        assumptions.append(
            f"the source's schedule is not known in full, so {effect}; "
            f"give the job's own with --set {', '.join(key for key in made_up if key not in known)}{or_like}"
        )
    return made_up | known


def _groups(adam: Mapping[str, Any], scheduler: Mapping[str, Any], like: Job | None) -> list[Group]:
    """A job finds its groups by their multipliers and flags, and from 0.21 on by their largest and least rate."""
    usual = {
        IS_EXPERT: False,
        "default_config": True,
        "lr_mult": 1.0,
        "is_decoupled_lr": False,
        "bias_correction": True,
    }
    own = [group for group in like.optimizer.groups if not group.get(IS_EXPERT)] if like and like.optimizer else []
    rates = {"max_lr": scheduler["max_lr"], "min_lr": scheduler["min_lr"], "lr": adam.get("lr", scheduler["max_lr"])}
    return [
        {
            **group,
            **(rates if group.get("default_config", True) and not group.get("is_decoupled_lr") else {}),
            "betas": adam["betas"],
            "eps": adam["eps"],
            "weight_decay": adam["weight_decay"] * group.get("wd_mult", 1),
        }
        for group in own or [usual | {"wd_mult": 1.0}, usual | {"wd_mult": 0.0}]
    ]

"""The optimizer's settings and the learning rate schedule, to and from the neutral form."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, tensor_key
from ckpttool.formats.common.neutral import Counters, Schedule
from ckpttool.formats.nanotron.layout.architecture import FINAL_NORM
from ckpttool.formats.nanotron.layout.documents import Document, setting
from ckpttool.formats.nanotron.layout.versions import OLD, group_in, require_one_group
from ckpttool.formats.nanotron.read.optimizer import Trained
from ckpttool.formats.nanotron.read.rank_state import LAMBDAS, RATES
from ckpttool.formats.nanotron.read.reader import Saved
from ckpttool.formats.plan import Request, Setting
from ckpttool.mapping.architecture import Model

LEARNING_RATE = Setting("learning_rate", float)
WEIGHT_DECAY = Setting("weight_decay", float)
SCHEDULER = "optimizer.learning_rate_scheduler"

_MOMENTS = (Role.EXP_AVG, Role.EXP_AVG_SQ)
_ADAMW = {
    "betas": (0.9, 0.95),
    "eps": 1e-8,
    "weight_decay": 0.0,
    "amsgrad": False,
    "maximize": False,
    "foreach": None,
    "capturable": False,
    "differentiable": False,
    "fused": True,
    "decoupled_weight_decay": True,
}


def schedule_of(saved: Saved) -> Schedule | None:
    if not (state := saved.scheduler.value):
        return None
    config = setting(saved.documents.run_config, SCHEDULER) or {}
    peak, least = max(state["base_lrs"], default=None), config.get("min_decay_lr")
    warmup = (config.get("lr_warmup_steps") or 0) if config.get("lr_warmup_style") == "linear" else 0
    start = config.get("lr_decay_starting_step")
    start = (config.get("lr_warmup_steps") or 0) if start is None else start
    decay, total = None, None
    if config and least in (None, peak):
        decay = "constant"
    # A level stretch between the warm-up and the decay has no neutral form.
    elif start == warmup and config.get("lr_decay_style") in ("linear", "cosine") and config.get("lr_decay_steps"):
        decay, total = config["lr_decay_style"], start + config["lr_decay_steps"]
    torch_state = state if all(len(state[key]) == 1 for key in RATES) else None
    return Schedule(state["last_epoch"], peak, least, warmup if config else None, total, decay, torch_state)


def require_adam(model: Model) -> None:
    """nanotron trains every parameter, and refuses an optimizer that lacks one."""
    known = (Role.MODEL, Role.MASTER, *_MOMENTS)
    if others := [key for key, tensor in model.tensors.items() if tensor.role not in known]:
        raise UnsupportedError(f"nanotron's AdamW has no place for {some_of(others)}; --weights-only leaves it out")
    owners = (name for name, weight in model.weights.items() if weight.alias_of is None)
    if frozen := [name for name in owners if any(tensor_key(role, name) not in model.tensors for role in _MOMENTS)]:
        cause = f"nanotron trains all parameters, and there are no moments for {some_of(frozen)}"
        raise UnsupportedError(f"{cause}; --weights-only starts a new optimizer")


def trained_parameters(
    model: Model, counters: Counters, version: str, like: Saved | None, request: Request, notes: list[str]
) -> dict[str, Trained]:
    """Of a model under nanotron's names. The job takes all of these settings from the checkpoint."""
    own = {name: dict(p.settings) if (p := model.parameters.get(name)) else {} for name in model.weights}
    theirs = like.optimizer.trained[FINAL_NORM].group if like and FINAL_NORM in like.optimizer.trained else None
    usual: Mapping[str, Any] = theirs or _ADAMW
    for key in ("betas", "eps", "weight_decay"):
        if any(key not in settings for settings in own.values()):
            notes.append(f"the source does not record {key}; it is {usual.get(key)}")

    present = max((settings["lr"] for settings in own.values() if "lr" in settings), default=None)
    recorded = counters.schedule.peak_lr if counters.schedule else None
    peak: Any = request.get(LEARNING_RATE) or usual.get("initial_lr") or recorded
    if not (peak or present):
        raise UsageError(
            f"the source records no learning rate; give the schedule's peak with --set {LEARNING_RATE.key}"
        )
    if not peak:
        peak = present
        notes.append(f"the schedule's peak is the present rate, {present}; --set {LEARNING_RATE.key} changes that")
    decay = _one_decay(own, theirs, version, request, notes)

    trained = {}
    for name, settings in own.items():
        rate = settings.get("lr", present or peak)
        group = {**usual, **settings, "lr": rate, **decay}
        group["initial_lr"] = peak * (rate / present if present else 1)
        group["betas"] = tuple(group["betas"])
        state = model.parameters.get(name)
        step = counters.step if state is None or state.step is None else state.step
        if step is None:
            raise UnsupportedError(f"the source does not say how many steps Adam has made on {name}")
        trained[name] = Trained(group_in(version, group), step)
    if version == OLD:
        require_one_group({name: parameter.group for name, parameter in trained.items()})
    return trained


def _one_decay(
    own: Mapping[str, Mapping[str, Any]],
    like: Mapping[str, Any] | None,
    version: str,
    request: Request,
    notes: list[str],
) -> Document:
    """The weight decay for all parameters, unless each keeps its own."""
    decays, chosen = {settings.get("weight_decay") for settings in own.values()}, request.get(WEIGHT_DECAY)
    if chosen is None and version == OLD and len(decays) > 1:
        if like is None:
            cause = (
                f"nanotron {OLD} decays all parameters alike, and the source uses {some_of(sorted(decays, key=str))}"
            )
            raise UsageError(f"{cause}; choose with --set {WEIGHT_DECAY.key}=X, or write version 1.5")
        chosen = like["weight_decay"]
    if chosen is None:
        return {}
    if decays != {chosen}:
        notes.append(f"all parameters decay by {chosen}, where the source had {some_of(sorted(decays, key=str))}")
    return {"weight_decay": chosen}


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


def optimizer_settings(trained: Mapping[str, Trained], version: str, has_masters: bool) -> Document:
    """By dotted path. Where parameters differ, the checkpoint's own groups override these."""

    def usual(key: str) -> Any:
        return Counter(own.group[key] for own in trained.values()).most_common(1)[0][0]

    adam = "optimizer" if version == OLD else "optimizer.optimizer_factory"
    return {
        "optimizer.accumulate_grad_in_fp32": has_masters,
        "optimizer.weight_decay": max(own.group["weight_decay"] for own in trained.values()),
        f"{adam}.adam_beta1": usual("betas")[0],
        f"{adam}.adam_beta2": usual("betas")[1],
        f"{adam}.adam_eps": usual("eps"),
        f"{SCHEDULER}.learning_rate": usual("initial_lr"),
    }


def schedule_settings(schedule: Schedule | None, peak: float, notes: list[str]) -> Document:
    """The `learning_rate_scheduler` section, less its peak."""
    warmup = (schedule and schedule.warmup_steps) or 0
    settings = {"lr_warmup_steps": warmup, "lr_warmup_style": "linear" if warmup else "constant"}
    if schedule and schedule.decay in ("linear", "cosine") and schedule.total_steps:
        steps, least = schedule.total_steps - warmup, schedule.min_lr or 0.0
        return settings | {"lr_decay_style": schedule.decay, "lr_decay_steps": steps, "min_decay_lr": least}
    if not schedule or schedule.decay != "constant":
        notes.append("the shape of the source's schedule is not known, so the settings below hold the rate level")
    return settings | {"lr_decay_style": "linear", "lr_decay_steps": 1, "min_decay_lr": peak}

"""Carries a learning rate schedule over: the job gives a scheduler's settings, and the source its position."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.engine.fetch import number
from ckpttool.training.job import TargetJob
from ckpttool.training.settings import Settings

PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""In these lists, torch's schedulers keep one element for each parameter group."""
_SHAPE = ("peak_lr", "min_lr", "decay", "warmup_steps", "total_steps")
_INNER = re.compile(r"((?:_schedulers\.)?(\d+)\.)(.+)")


@dataclass(frozen=True)
class Schedule:
    """The learning rate schedule. Each parameter's present rate is in its `ParameterState`."""

    position: int
    """Optimizer steps that the schedule has advanced by."""
    peak_lr: float | None = None
    min_lr: float | None = None
    warmup_steps: int | None = None
    total_steps: int | None = None
    """Where the decay ends, warm-up included."""
    decay: str | None = None
    """`constant`, `linear` or `cosine`."""
    torch_state: Mapping[str, Any] | None = None
    """The `state_dict` of a `torch.optim.lr_scheduler`, if that is what the source had."""

    @property
    def is_whole(self) -> bool:
        """Whether it says enough to compute the rate at any step."""
        return bool(self.decay and self.peak_lr and (self.total_steps or self.decay == "constant"))


def settled_schedule(job: TargetJob[Settings], source: Schedule, present_lr: float | None) -> Schedule:
    """Completes the schedule for a job that must state all of it. Where nothing gives a shape, the rate is held."""
    shape = {name: job.settle(name, source=getattr(source, name) if source.is_whole else None) for name in _SHAPE}
    known = {name: value for name, value in shape.items() if value is not None}
    rate, is_constant = known.get("peak_lr", present_lr), known.get("decay", "constant") == "constant"
    if rate is None:
        raise UsageError(f"the source records no learning rate; give it with {job.remedy('peak_lr')}")
    if not is_constant and "total_steps" not in known:
        raise UsageError(f"the source does not say where the decay ends; give it with {job.remedy('total_steps')}")
    end = max(source.position, known.get("warmup_steps", 0)) + 1
    made_up: dict[str, Any] = dict(zip(_SHAPE, (rate, rate if is_constant else 0.0, "constant", 0, end), strict=True))
    # Neither the least rate nor the end of the decay has any effect on a constant rate.
    idle = ("min_lr", "total_steps") if is_constant else ()
    if lacking := [name for name in _SHAPE if name not in known and name not in idle]:
        used = ", ".join(f"{job.given.keys_by_field()[name]} {made_up[name]}" for name in lacking)
        effect = f"the rate stays at {rate}" if "decay" in lacking else f"it is taken to have {used}"
        remedy = job.remedy(*shape.keys() - known.keys())
        job.assume(f"the source's schedule is not known in full, so {effect}; give the job's own with {remedy}")
    return Schedule(source.position, **made_up | known)


def peak_of_group(rate: float, highest_rate: float, peak: float) -> float:
    """Groups keep their ratios along the schedule."""
    return peak * (rate / highest_rate if highest_rate else 1.0)


def group_schedules(scheduler: Any, count: int) -> list[dict[str, Any]]:
    """Returns each group's element of every list that a scheduler keeps by group."""
    entries = scheduler.items() if isinstance(scheduler, Mapping) else ()
    lists = {key: own for key, own in entries if key in PER_GROUP and isinstance(own, list) and len(own) == count}
    return [{key: own[index] for key, own in lists.items()} for index in range(count)]


def regrouped(scheduler: Mapping[str, Any], origins: Sequence[int], count: int) -> dict[str, Any]:
    """Adapts a scheduler of `count` groups to new ones. `origins` has the old index of each."""
    old = group_schedules(scheduler, count)
    state = {**scheduler, **{key: [old[at][key] for at in origins] for own in old[:1] for key in own}}
    if "_schedulers" in state:
        state["_schedulers"] = [regrouped(inner, origins, count) for inner in state["_schedulers"]]
    return state


def peak_rate(fields: Mapping[str, Any]) -> float | None:
    """A SequentialLR has no rates of its own, only those of the schedulers in it."""
    first = (fields.get("_schedulers") or [{}])[0]
    rates: Sequence[float] = fields.get("base_lrs") or fields.get("_schedulers.0.base_lrs") or first.get("base_lrs", ())
    opened = (rate for key, rate in fields.items() if key.startswith("base_lrs."))  # DCP opens a list of tensors
    return max(map(number, rates or opened), default=None)


def schedule_in(fields: Mapping[str, Any], is_whole: bool = True) -> Schedule | None:
    """None if these are not a torch scheduler's. Unless `is_whole`, the new job cannot load them as they are."""
    position = number(fields.get("last_epoch"))
    if not isinstance(position, int):
        return None
    return Schedule(position, peak_rate(fields), torch_state=fields if is_whole else None)


def scheduler_at(
    fields: Mapping[str, Any], position: int, peaks: Sequence[float], rates: Sequence[float]
) -> dict[str, Any]:
    """`fields` may hold further schedulers, flattened or not: a list's, a SequentialLR's or a ChainedScheduler's."""
    state = {key: value for key, value in fields.items() if not _INNER.fullmatch(key)}
    inner: dict[tuple[str, int], dict[str, Any]] = {}
    for key, value in fields.items():
        if match := _INNER.fullmatch(key):
            inner.setdefault((match[1], int(match[2])), {})[match[3]] = value
    counters = {
        "base_lrs": list(peaks),
        "last_epoch": position,
        "_step_count": max(position + 1, 1),
        "_last_lr": list(rates),
    }
    state |= {key: value for key, value in counters.items() if key in state or not (inner or "_schedulers" in state)}
    if "T_cur" in state:  # CosineAnnealingWarmRestarts
        state["T_cur"], state["T_i"] = position, state["T_0"]
        while state["T_cur"] >= state["T_i"]:
            state["T_cur"], state["T_i"] = state["T_cur"] - state["T_i"], state["T_i"] * state["T_mult"]

    def moved(own: Mapping[str, Any], index: int) -> dict[str, Any]:
        at = _position_in_turn(position, state["_milestones"], index) if "_milestones" in state else position
        return scheduler_at(own, at, peaks, rates)

    if "_schedulers" in state:
        state["_schedulers"] = [moved(own, index) for index, own in enumerate(state["_schedulers"])]
    for (prefix, index), own in inner.items():
        state |= {prefix + key: value for key, value in moved(own, index).items()}
    return state


def _position_in_turn(position: int, milestones: Sequence[int], index: int) -> int:
    """A SequentialLR's scheduler stands at -1 until its turn, and stops one short of the next milestone."""
    start = milestones[index - 1] if index else 0
    last = min(position, milestones[index] - 1) if index < len(milestones) else position
    return max(last - start, -1)

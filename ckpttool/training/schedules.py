"""Carries a learning rate schedule over: the job gives a scheduler's settings, and the source its position."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate
from typing import Any

from ckpttool.containers.pickle.inert import COUNTER
from ckpttool.containers.pickle.plain import counts_of
from ckpttool.core.errors import UsageError
from ckpttool.engine.fetch import number
from ckpttool.training.job import TargetJob
from ckpttool.training.settings import Settings

PER_GROUP = ("base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums")
"""In these lists, torch's schedulers keep one element for each parameter group."""
_SHAPE = ("peak_lr", "min_lr", "decay", "warmup_steps", "total_steps")
_HISTORY = ("best", "num_bad_epochs", "cooldown_counter")
_MILESTONE = re.compile(r"milestones\.(\d+)")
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
    peaks: Mapping[float, float] = field(default_factory=dict)
    """The groups' own peaks by their present rates, where the source's scheduler lists both."""
    history: Mapping[str, Any] = field(default_factory=dict)
    """What ReduceLROnPlateau has seen. No position gives that."""

    @property
    def is_whole(self) -> bool:
        """Whether it says enough to compute the rate at any step."""
        return bool(self.decay and self.peak_lr and (self.total_steps or self.decay == "constant"))

    def state_for(self, rates: Sequence[float]) -> dict[str, Any]:
        """Returns `torch_state` for groups with these present rates, which may be others than the source had."""
        own = dict(self.torch_state or {})
        old = [number(rate) for rate in own.get("_last_lr") or ()]
        if not old or old == list(rates):
            return own
        return regrouped(own, [old.index(rate) if rate in old else 0 for rate in rates], len(old))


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


def peak_of_group(rate: float, highest_rate: float, peak: float, source: Schedule | None = None) -> float:
    """Unless the source tells, groups keep their ratios along the schedule."""
    if source and source.peak_lr and rate in source.peaks:
        return source.peaks[rate] * (peak / source.peak_lr)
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


def _entry(fields: Mapping[str, Any], key: str) -> Any:
    """A SequentialLR has no peaks of its own, and a ChainedScheduler no position either. The first one in it has."""
    first = (fields.get("_schedulers") or [{}])[0]
    return fields.get(key, fields.get(f"_schedulers.0.{key}", first.get(key)))


def _rates(fields: Mapping[str, Any], key: str) -> list[float]:
    opened = (rate for name, rate in fields.items() if name.startswith(f"{key}."))  # DCP opens a list of tensors
    return list(map(number, _entry(fields, key) or opened))


def peak_rate(fields: Mapping[str, Any]) -> float | None:
    return max(_rates(fields, "base_lrs"), default=None)


def schedule_at(position: int, fields: Mapping[str, Any]) -> Schedule:
    """Takes from a scheduler's state what any other of torch's can use."""
    each = (fields, *_side_by_side(_inner(fields)).values())
    pairs = {pair for own in each for pair in zip(_rates(own, "_last_lr"), _rates(own, "base_lrs"), strict=False)}
    peaks = dict(pairs) if len(dict(pairs)) == len(pairs) else {}
    history = {key: number(fields[key]) for key in _HISTORY if key in fields}
    peak = max((rate for own in each for rate in _rates(own, "base_lrs")), default=None)
    return Schedule(position, peak, peaks=peaks, history=history)


def schedule_in(fields: Mapping[str, Any], is_whole: bool = True) -> Schedule | None:
    """None if these are not a torch scheduler's. Unless `is_whole`, the new job cannot load them as they are."""
    if "_schedulers" in fields and "_milestones" not in fields:  # a ChainedScheduler never moves a count that it loaded
        fields = {key: value for key, value in fields.items() if key not in ("last_epoch", "_step_count")}
    position = number(_entry(fields, "last_epoch"))
    if not isinstance(position, int):
        return None
    return replace(schedule_at(position, fields), torch_state=_flat_milestones(fields) if is_whole else None)


def _flat_milestones(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Gives each milestone of a MultiStepLR an entry of its own, as DCP does."""
    state: dict[str, Any] = {}
    for key, value in fields.items():
        is_counted = key.endswith("milestones") and isinstance(counts_of(value), Mapping)
        state |= {f"{key}.{step}": count for step, count in counts_of(value).items()} if is_counted else {key: value}
    if "_schedulers" in state:
        state["_schedulers"] = list(map(_flat_milestones, state["_schedulers"]))
    return state


def as_pickled(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Nests the schedulers that DCP has flattened. Other nested entries but milestones are left to the job."""
    state = {key: value for key, value in fields.items() if "." not in key and not isinstance(value, Mapping)}
    if milestones := {int(match[1]): count for key, count in fields.items() if (match := _MILESTONE.fullmatch(key))}:
        state["milestones"] = COUNTER(milestones)
    found = sorted(_inner(fields).items(), key=lambda item: item[0][1])
    flat = (own for (prefix, _), own in found if prefix.startswith("_schedulers."))
    if inner := [{"lr_lambdas": [], **as_pickled(own)} for own in state.get("_schedulers", flat)]:
        state["_schedulers"] = inner
    return state


def _inner(fields: Mapping[str, Any]) -> dict[tuple[str, int], dict[str, Any]]:
    inner: dict[tuple[str, int], dict[str, Any]] = {}
    for key, value in fields.items():
        if match := _INNER.fullmatch(key):
            inner.setdefault((match[1], int(match[2])), {})[match[3]] = value
    return inner


def _side_by_side(inner: Mapping[tuple[str, int], dict[str, Any]]) -> dict[int, dict[str, Any]]:
    """Returns the schedulers of a list, of which each may serve an optimizer of its own."""
    return dict(sorted((index, own) for (prefix, index), own in inner.items() if prefix[0].isdecimal()))


def _shares(listed: Mapping[int, Mapping[str, Any]], groups: int) -> dict[int, slice]:
    """Deals the groups to such schedulers, unless each has them all."""
    ends = [0, *accumulate(len(_rates(own, "_last_lr")) for own in listed.values())]
    return dict(zip(listed, map(slice, ends, ends[1:]), strict=True)) if ends[-1] == groups else {}


def scheduler_at(
    fields: Mapping[str, Any], schedule: Schedule, peaks: Sequence[float], rates: Sequence[float]
) -> dict[str, Any]:
    """`fields` may hold further schedulers, flattened or not: a list's, a SequentialLR's or a ChainedScheduler's."""
    state = {key: value for key, value in fields.items() if not _INNER.fullmatch(key)}
    state |= {key: value for key, value in schedule.history.items() if key in state}
    inner, position = _inner(fields), schedule.position
    shares = _shares(_side_by_side(inner), len(rates))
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
        share = shares.get(index, slice(None))
        return scheduler_at(own, replace(schedule, position=at), peaks[share], rates[share])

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

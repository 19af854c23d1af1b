"""The state of a torch scheduler at the source's position: the job gives its settings, and none of its counters."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.engine.fetch import number
from ckpttool.formats.common.neutral import Schedule

_INNER = re.compile(r"((?:_schedulers\.)?(\d+)\.)(.+)")


def peak_rate(fields: Mapping[str, Any]) -> float | None:
    """A SequentialLR has no rates of its own, only those of the schedulers in it."""
    first = (fields.get("_schedulers") or [{}])[0]
    rates: Sequence[float] = fields.get("base_lrs") or fields.get("_schedulers.0.base_lrs") or first.get("base_lrs", ())
    return max(map(number, rates), default=None)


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

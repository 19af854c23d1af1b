"""The state of a torch scheduler at the source's position: the job gives its settings, and none of its counters."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.formats.dcp.groups import Group

_INNER = re.compile(r"((?:_schedulers\.)?(\d+)\.)(.+)")


def scheduler_at(fields: Mapping[str, Any], position: int, groups: Sequence[Group]) -> dict[str, Any]:
    """`fields` are flattened. They may hold further schedulers: a list's, a SequentialLR's or a ChainedScheduler's."""
    state = {key: value for key, value in fields.items() if not _INNER.fullmatch(key)}
    inner: dict[tuple[str, int], dict[str, Any]] = {}
    for key, value in fields.items():
        if match := _INNER.fullmatch(key):
            inner.setdefault((match[1], int(match[2])), {})[match[3]] = value
    counters = {
        "base_lrs": [group.fields["initial_lr"] for group in groups],
        "last_epoch": position,
        "_step_count": max(position + 1, 1),
        "_last_lr": [group.fields["lr"] for group in groups],
    }
    state |= {key: value for key, value in counters.items() if key in state or not inner}
    if "T_cur" in state:  # CosineAnnealingWarmRestarts
        state["T_cur"], state["T_i"] = position, state["T_0"]
        while state["T_cur"] >= state["T_i"]:
            state["T_cur"], state["T_i"] = state["T_cur"] - state["T_i"], state["T_i"] * state["T_mult"]
    for (prefix, index), own in inner.items():
        at = _position_in_turn(position, state["_milestones"], index) if "_milestones" in state else position
        state |= {prefix + key: value for key, value in scheduler_at(own, at, groups).items()}
    return state


def _position_in_turn(position: int, milestones: Sequence[int], index: int) -> int:
    """A SequentialLR's scheduler stands at -1 until its turn, and stops one short of the next milestone."""
    start = milestones[index - 1] if index else 0
    last = min(position, milestones[index] - 1) if index < len(milestones) else position
    return max(last - start, -1)

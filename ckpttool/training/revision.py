"""Changes a run's learning rate, step and data position, in any state that keeps them under their usual names."""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from copy import copy
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from ckpttool.containers.pickle.inert import Inert
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.engine.fetch import fetch, number

T = TypeVar("T")

_RATES = frozenset(
    {"lr", "initial_lr", "max_lr", "min_lr", "base_lrs", "_last_lr", "max_lrs", "min_lrs", "eta_min"}  # torch
    | {"warmup_max_lr", "warmup_min_lr", "cycle_max_lr", "cycle_min_lr"}  # DeepSpeed
    | {"decoupled_lr", "decoupled_min_lr", "lr_warmup_init", "init_lr"}  # Megatron
    | {"learning_rate", "min_decay_lr"}  # nanotron
)
STEP_NAMES = ("global_step", "step", "global_steps", "iteration", "iter_num", "train_step", "completed_steps", "steps")
SAMPLE_NAMES = ("consumed_samples", "consumed_train_samples")
_STEPS = frozenset({*STEP_NAMES, "curr_iteration", "last_train_step", "last_epoch", "_step_count"})
_FROM_MINUS_ONE = ("last_batch_iteration",)


@dataclass(frozen=True)
class Revision:
    """Each change is relative, so that groups keep their ratios, and counters their distance after skipped steps."""

    rate: float = 1.0
    """The factor for every learning rate."""
    steps: int = 0
    samples: int = 0
    old_step: int | None = None
    batch: int | None = None
    """The global batch, which the counters may have implied and no longer do."""

    def __call__(self, state: T) -> T:
        """Returns a copy of nested state with all three changes."""
        state = self.of_rates(state)
        if self.steps:
            state = _changed(state, _STEPS, self.step)
            state = _changed(state, _FROM_MINUS_ONE, lambda count: self.step(count + 1) - 1)
        return _changed(state, SAMPLE_NAMES, lambda count: count + self.samples) if self.samples else state

    def of_rates(self, settings: T) -> T:
        """Serves a config, in which a key such as `steps` counts no progress."""
        return settings if self.rate == 1 else _changed(settings, _RATES, self.scaled)

    def scaled(self, rate: float) -> float:
        """Drops the product's rounding error, since Megatron compares it with the number on its command line."""
        return float(f"{rate * self.rate:.12g}")

    def step(self, count: Any) -> Any:
        """Moves a count that goes with the run's step. One that is far from it is a setting, or has its own start."""
        if count is None or self.old_step is None or not -1 <= self.old_step - count <= most_skipped(self.old_step):
            return count
        return type(count)(max(count + self.steps, 0))

    def folder(self, name: str) -> str:
        """Renames a save that is named after its step, such as `step-100` or `iter_0000100`."""
        match = re.search(r"\d+(?=\D*$)", name)
        if not (self.steps and match and int(match[0]) == self.old_step):
            return name
        width = len(match[0]) if match[0].startswith("0") else 0
        return f"{name[: match.start()]}{self.step(self.old_step):0{width}}{name[match.end() :]}"


UNCHANGED = Revision()


def most_skipped(step: int) -> int:
    """Returns how many of its steps a healthy run with a loss scale may have skipped."""
    return step // 10 + 32


def _changed(value: Any, names: Collection[str], change: Callable[[Any], Any], is_named: bool = False) -> Any:
    """Of a dotted key, the last word counts. What has no change in it stays the same object."""
    if isinstance(value, Inert) and value.origin.name == "Namespace":
        return value.with_fields(**_changed(value.fields, names, change))
    if isinstance(value, dict):
        parts = {k: _changed(v, names, change, str(k).rpartition(".")[2] in names) for k, v in value.items()}
        if all(parts[key] is part for key, part in value.items()):
            return value
        (changed := copy(value)).update(parts)
        return changed
    if type(value) in (list, tuple):
        members = type(value)(_changed(member, names, change, is_named) for member in value)
        return value if all(new is old for new, old in zip(members, value, strict=True)) else members
    return _number_changed(value, change) if is_named else value


def _number_changed(value: Any, change: Callable[[Any], Any]) -> Any:
    if isinstance(value, Array) and value.size == 1:
        return constant(_number_changed(fetch(value), change))
    if isinstance(value, np.ndarray) and value.size == 1:
        return np.full_like(value, change(value.item()))
    return change(number(value)) if type(number(value)) in (int, float) else value

"""A target job's parameter groups, filled with the source's hyperparameters."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.formats.adam import BOOKKEEPING
from ckpttool.mapping.architecture import Model

ADAM_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


def optimized_names(model: Model) -> set[str]:
    """The weights that the optimizer holds. Refuses state that belongs to none."""
    optimized = model.parameters.keys() | {t.name for t in model.tensors.values() if t.is_optimizer_state}
    if orphans := sorted(optimized - model.weights.keys()):
        are_numbers = all(name.rpartition(".")[2].isdecimal() for name in orphans)
        remedy = "--param-order FILE names it" if are_numbers else "--weights-only leaves the optimizer out"
        raise UsageError(f"the optimizer state of {some_of(orphans)} has no weight; {remedy}")
    return optimized


def settings_of(model: Model, name: str, defaults: Mapping[str, Any] = ADAM_DEFAULTS) -> dict[str, Any]:
    """As the source records them, and otherwise the defaults."""
    return {**defaults, **(model.parameters[name].settings if name in model.parameters else {})}


def assumed_settings(model: Model, names: Iterable[str], of_job: Mapping[str, Any]) -> list[str]:
    """Name the hyperparameters in one of the job's groups that do not come from the source."""
    recorded = [model.parameters[name].settings if name in model.parameters else {} for name in names]
    assumed = {
        key: value
        for key, value in of_job.items()
        if key not in BOOKKEEPING
        and type(value) in (int, float, tuple, list)
        and any(key not in own for own in recorded)
    }
    return [f"the optimizer's settings {assumed} do not come from the source"] if assumed else []


def steps_taken(model: Model, name: str) -> int:
    state = model.parameters.get(name)
    if state is None or state.step is None:
        raise UnsupportedError(f"the source does not say how many steps the optimizer has taken for {name}")
    return state.step


def group_settings(
    model: Model, group: Sequence[str], own: Mapping[str, Mapping[str, Any]], assume: list[str]
) -> Mapping[str, Any]:
    """Those of the largest weight in `own`, which has each member's. Only the weight decay may differ among them."""
    weights = model.weights
    values = own[max(own, key=lambda name: weights[name].array.size)] if own else {}
    for key, value in values.items():
        if differing := [name for name, settings in own.items() if settings.get(key) != value]:
            if key != "weight_decay":
                raise UsageError(f"the job has {some_of(group, 2)} in one group, but the source's differ in {key}")
            assume.append(f"{some_of(differing, 2)} take the weight decay {value} of their group in the job")
    return values


def peak_of_group(rate: float, highest_rate: float, peak: float) -> float:
    """Groups keep their ratios along the schedule."""
    return peak * (rate / highest_rate if highest_rate else 1.0)

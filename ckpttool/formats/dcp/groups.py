"""A target job's parameter groups, filled with the source's hyperparameters."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.families.architecture import Model
from ckpttool.formats.dcp.template import Template
from ckpttool.shards.errors import UsageError
from ckpttool.shards.findings import some_of

_ADAM_DEFAULTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": 0.0}


@dataclass(frozen=True)
class Group:
    names: Sequence[str]
    fields: Mapping[str, Any]


def parameter_groups(model: Model, peak_lr: float | None, template: Template) -> tuple[list[Group], list[str]]:
    """The groups of the template, or else one for each distinct setting; and what had to be assumed."""
    weights = model.weights
    optimized = model.parameters.keys() | {t.name for t in model.tensors.values() if t.is_optimizer_state}
    if orphans := sorted(optimized - weights.keys()):
        raise UsageError(f"the optimizer state of {some_of(orphans)} has no weight; --param-order FILE names it")
    recorded = {name: state.settings for name, state in model.parameters.items()}
    settings = {name: {**_ADAM_DEFAULTS, **recorded.get(name, {})} for name in weights if name in optimized}
    assumptions = []
    if lacking := {k: v for k, v in _ADAM_DEFAULTS.items() if any(k not in recorded.get(n, {}) for n in settings)}:
        assumptions.append(f"Adam's settings are {lacking}, as the source does not record them")

    members = template.groups
    if members is None:
        alike: dict[str, list[str]] = {}
        for name, values in settings.items():
            alike.setdefault("" if template.one_group else repr(values), []).append(name)
        members = list(alike.values())
        decays = [settings[names[0]]["weight_decay"] for names in members]
        assumptions += [] if template.one_group else [f"the job's parameter groups have the weight decays {decays}"]
    if left := settings.keys() - {name for names in members for name in names}:
        raise UsageError(f"the optimizer of --like does not hold {some_of(sorted(left))}")

    highest, groups = max(values["lr"] for values in settings.values()), []
    for names in members:
        known = [name for name in names if name in settings] or list(settings)[:1]
        values = settings[max(known, key=lambda name: weights[name].array.size)]
        for key in _ADAM_DEFAULTS:
            if not (odd := [name for name in known if settings[name][key] != values[key]]):
                continue
            if key != "weight_decay":
                raise UsageError(f"the job has {some_of(names, 2)} in one group, but the source's differ in {key}")
            assumptions.append(f"{some_of(odd, 2)} take the weight decay {values[key]} of their group in the job")
        initial = values["lr"] if peak_lr is None else peak_lr * (values["lr"] / highest if highest else 1.0)
        usual = {key: value for key, value in template.group_fields.items() if key != "params"}
        if "step" in usual:  # fused optimizers count in the group
            usual["step"] = max((model.parameters[n].step or 0 for n in known if n in model.parameters), default=0)
        groups.append(Group(names, usual | values | {"initial_lr": initial}))
    return groups, assumptions

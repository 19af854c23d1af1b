"""A job with float32 weights and torch's own optimizer and scheduler: the target of DCP and of per-rank FSDP."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.neutral import Counters, without_masters
from ckpttool.formats.param_groups import (
    ADAM_DEFAULTS,
    assumed_settings,
    group_settings,
    optimized_names,
    peak_of_group,
    settings_of,
)
from ckpttool.formats.plan import Fate, Outcome, Request
from ckpttool.formats.torch_scheduler import schedule_in, scheduler_at
from ckpttool.mapping.architecture import Model

WITHOUT_MOMENTS = dict.fromkeys(
    (Part.OPTIMIZER, Part.SCHEDULER),
    Outcome(Fate.DROPPED, "the optimizer has settings but no moments, so only the weights are written"),
)


@dataclass(frozen=True)
class Group:
    names: Sequence[str]
    fields: Mapping[str, Any]


def counters_of(source: Checkpoint) -> Counters:
    state = source.state
    saved = {key.removeprefix("0."): value for key, value in (state.scheduler or {}).items()}
    schedule = schedule_in(saved, is_whole=not any("." in key for key in saved))
    steps = [parameter.step for parameter in state.parameters.values() if parameter.step is not None]
    return Counters(max(steps, default=None) if state.step is None else state.step, schedule, state.consumed_samples)


def masters_as_weights(model: Model, request: Request, target: str) -> tuple[Model, dict[Part, Outcome]]:
    if not any(tensor.role == Role.MASTER for tensor in model.tensors.values()):
        return model, {}
    if request.dtype not in (None, FLOAT32):
        raise UsageError(f"{target} has no master weights, so --dtype {request.dtype} would lose precision")
    return without_masters(model), {Part.WEIGHTS: Outcome(Fate.REMAPPED, "the float32 masters")}


def optimizer_roles(tensors: Mapping[str, Tensor]) -> set[str]:
    return {tensor.role for tensor in tensors.values() if tensor.is_optimizer_state}


def require_same_optimizer(model: Model, roles_of_job: set[str], request: Request) -> None:
    """A job that shows no optimizer state is taken to use Adam."""
    own, wanted = optimizer_roles(model.tensors), roles_of_job or {Role.EXP_AVG, Role.EXP_AVG_SQ}
    if own and own != wanted:
        kept = f"the optimizer keeps {some_of(sorted(own))}, and the job's keeps {some_of(sorted(wanted))}"
        other = "" if request.like else "--like PATH names a job with the same one, and "
        raise UnsupportedError(f"{kept}; {other}--weights-only leaves it out")


def parameter_groups(
    model: Model,
    counters: Counters,
    members: Sequence[Sequence[str]] | None,
    fields: Mapping[str, Any],
    one_group: bool = False,
) -> tuple[list[Group], list[str]]:
    """The job's `members`, or else a group for each distinct setting; and what had to be assumed.

    `fields` are those of one of the job's groups, for all that the source does not say.
    """
    optimized = optimized_names(model)
    # A group of the job's own shows which of Adam's settings its optimizer has at all.
    usual = {key: value for key, value in fields.items() if key != "params"}
    defaults = {key: usual[key] for key in ADAM_DEFAULTS if key in usual} or ADAM_DEFAULTS
    settings = {name: settings_of(model, name, defaults) for name in model.weights if name in optimized}
    assumptions = assumed_settings(model, settings, {**usual, **defaults})
    if members is None:
        alike: dict[str, list[str]] = {}
        for name, own in settings.items():
            alike.setdefault("" if one_group else repr(own), []).append(name)
        members = list(alike.values())
        decays = [settings[names[0]].get("weight_decay") for names in members]
        assumptions += [] if one_group else [f"the job's parameter groups have the weight decays {decays}"]
    if left := settings.keys() - {name for names in members for name in names}:
        raise UsageError(f"the optimizer of --like does not hold {some_of(sorted(left))}")

    peak = counters.schedule.peak_lr if counters.schedule else None
    highest, groups = max(own["lr"] for own in settings.values()), []
    for names in members:
        known = [name for name in names if name in settings] or list(settings)[:1]
        values = group_settings(model, names, {name: settings[name] for name in known}, assumptions)
        initial = values["lr"] if peak is None else peak_of_group(values["lr"], highest, peak)
        if "step" in usual:  # fused optimizers count in the group
            usual["step"] = max((model.parameters[n].step or 0 for n in known if n in model.parameters), default=0)
        groups.append(Group(names, {**usual, **values, "initial_lr": initial}))
    return groups, assumptions


def scheduler_for(groups: Sequence[Group], fields: Mapping[str, Any], position: int) -> dict[str, Any]:
    peaks, rates = ([group.fields[key] for group in groups] for key in ("initial_lr", "lr"))
    return scheduler_at(fields, position, peaks, rates)

"""The parameter groups of the Trainer that resumes, and its scheduler's state for them."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.formats.common.trainer_files import is_undecayed
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.formats.plan import one_sided
from ckpttool.formats.trainer.saved import SCHEDULER, TrainerSave
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.lora import as_saved
from ckpttool.training.counters import Counters
from ckpttool.training.groups import Group, optimized_names, scheduler_for, torch_groups
from ckpttool.training.job import TargetJob
from ckpttool.training.optimizers.builtin import ADAM
from ckpttool.training.optimizers.registry import optimizer_with, slot_roles
from ckpttool.training.schedules import PER_GROUP
from ckpttool.training.settings import Settings

_NOT_CARRIED = ("params", "param_names", "step", *ADAM.hyperparameters)


@dataclass(frozen=True)
class Optimizer:
    groups: Sequence[Group]
    scheduler: Mapping[str, Any]
    assumptions: Sequence[str]


def optimizer_for(
    model: Model, counters: Counters, source: TrainerSave, like: TrainerSave | None, keeps_empty: bool
) -> Optimizer:
    """DeepSpeed drops a group without parameters, such as LoRA's second. torch keeps it, and counts on it."""
    optimized = optimized_names(model)
    named = {as_saved(name): name for name in optimized}

    def members_of(save: TrainerSave) -> list[list[str]]:
        return [[named.get(as_saved(name), name) for name in group.names] for group in save.groups]

    saved = members_of(source) if source.files else []
    members = members_of(like) if like and like.groups else saved
    if members is not saved:
        if odd := one_sided(optimized, (name for names in members for name in names), "trains"):
            raise UsageError(odd)
    elif not saved or (len(saved) == 1 and isinstance(source.checkpoint.native, Job)):
        order = saved[0] if saved else [name for name in model.weights if name in optimized]
        members = [[name for name in order if is_undecayed(name) == second] for second in (False, True)]
    members = [names for names in members if names or keeps_empty]
    job = TargetJob(Settings(), "torch", bool(like), optimizer_with(slot_roles(model.tensors), "torch") or ADAM)
    groups, assumptions = torch_groups(job, model, counters, members), job.assumptions
    groups = [group if group.names else Group({**group.settings, "weight_decay": 0.0}, ()) for group in groups]

    index_of = {name: index for index, names in enumerate(saved) for name in names}
    origins = [index_of.get(names[0], 0) if names else len(saved) - 1 for names in members]
    if saved:
        groups = [_with_own_fields(group, source.groups[at]) for group, at in zip(groups, origins, strict=True)]
    if isinstance(scheduler := source.pickled(SCHEDULER), Mapping):
        return Optimizer(groups, _regrouped(scheduler, origins, len(saved)), assumptions)
    scheduler = scheduler_for(groups, {"lr_lambdas": [None] * len(groups)}, counters.position or 0)
    return Optimizer(groups, scheduler, [*assumptions, "the job's lr_scheduler_type gives the schedule its shape"])


def _with_own_fields(group: Group, origin: Group) -> Group:
    own = {key: value for key, value in origin.settings.items() if key not in _NOT_CARRIED}
    return Group({**group.settings, **own}, group.names)


def _regrouped(scheduler: Mapping[str, Any], origins: Sequence[int], saved_groups: int) -> dict[str, Any]:
    state = dict(scheduler)
    for key in PER_GROUP:
        if isinstance(values := state.get(key), list) and len(values) == saved_groups:
            state[key] = [values[origin] for origin in origins]
    if "_schedulers" in state:
        state["_schedulers"] = [_regrouped(inner, origins, saved_groups) for inner in state["_schedulers"]]
    return state

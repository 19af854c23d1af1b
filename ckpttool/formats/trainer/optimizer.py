"""Makes the optimizer of the Trainer that resumes: its groups, its scheduler, and the state that torch left out."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.formats.common.opaque import other_entries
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
from ckpttool.training.schedules import regrouped
from ckpttool.training.settings import Settings

_NOT_CARRIED = ("params", "param_names", "step", *ADAM.hyperparameters)


def groups_and_scheduler(
    model: Model, counters: Counters, source: TrainerSave, like: TrainerSave | None, keeps_empty: bool
) -> tuple[list[Group], dict[str, Any], list[str]]:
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
    job = TargetJob(Settings(), "torch", bool(like))
    with suppress(UnsupportedError):  # each back end has its own rule
        job.adopt_optimizer(model)
    groups = torch_groups(job, model, counters, members)
    groups = [group if group.names else Group({**group.settings, "weight_decay": 0.0}, ()) for group in groups]

    index_of = {name: index for index, names in enumerate(saved) for name in names}
    origins = [index_of.get(names[0], 0) if names else len(saved) - 1 for names in members]
    if saved:
        # DeepSpeed's own schedulers take their peak from ds_config, and leave a loaded `initial_lr` as it was.
        left = _NOT_CARRIED if SCHEDULER in source.files else (*_NOT_CARRIED, "initial_lr")
        own = (other_entries(source.groups[at].settings, left) for at in origins)
        groups = [Group({**group.settings, **fields}, group.names) for group, fields in zip(groups, own, strict=True)]
    if isinstance(scheduler := source.pickled(SCHEDULER), Mapping):
        return groups, regrouped(scheduler, origins, len(saved)), job.assumptions
    job.assume("the job's lr_scheduler_type gives the schedule its shape")
    return groups, scheduler_for(groups, {"lr_lambdas": [None] * len(groups)}, counters), job.assumptions

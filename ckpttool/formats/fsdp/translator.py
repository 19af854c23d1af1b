"""Translates per-rank FSDP files to and from the neutral form. The target is always the job of `--like`."""

from __future__ import annotations

from typing import Any

from ckpttool.containers.torch.write import torch_file
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import tensor_key
from ckpttool.engine.fetch import number
from ckpttool.formats.common.own_names import model_from_names, under_target_names
from ckpttool.formats.draft import Draft
from ckpttool.formats.fsdp import ACTOR, EXTRA, OPTIMIZER, TRACKER, rank_file_name, step_folder_name
from ckpttool.formats.fsdp.lay_out import GridSettings, Target, grid_for
from ckpttool.formats.fsdp.reader import CONFIG, SCHEDULER, SavedModel
from ckpttool.formats.fsdp.writer import job_of
from ckpttool.formats.plan import Plan, Request
from ckpttool.mapping.architecture import Model
from ckpttool.training.counters import Counters, torch_counters
from ckpttool.training.groups import Group, scheduler_for, torch_groups, torch_scalars
from ckpttool.training.optimizers.factors import refuse_factors
from ckpttool.training.optimizers.registry import slot_roles
from ckpttool.training.optimizers.table import Optimizer
from ckpttool.training.settings import Settings

_TAKE_ANY_NAMES = ("dcp", "deepspeed")

counters_of = torch_counters


def model_of(source: Checkpoint, request: Request) -> Model:
    stored = Model(source.tensors, source.state.parameters)
    try:
        return model_from_names(stored, source.state.model_config, request)
    except UnsupportedError:
        # The config beside the files is the base model's, which knows nothing of a value head or an added buffer.
        if request.to not in _TAKE_ANY_NAMES or request.config:
            raise
        return model_from_names(stored, None, request)


def plan(model: Model, counters: Counters, request: Request) -> Plan:
    draft = Draft.of(request, "per-rank FSDP", "torch", ["dp"], GridSettings)
    job = job_of(request.like)
    grid, optimizer = grid_for(job, draft, 1), None
    model = under_target_names(draft.masters_as_weights(model, "FSDP"), request)
    draft.assume(*model.assumptions)
    home = step_folder_name(counters.step or 0)
    prefix = f"{home}/{ACTOR}/" if job.folder.name == ACTOR else f"{home}/"
    files: list[OutputFile] = []
    if model.has_optimizer_state:
        groups = _groups(draft, model, counters, job)
        optimizer = _optimizer(model, groups, job, draft.optimizer)
        if job.scheduler is None:
            draft.dropped("--like has no scheduler", Part.SCHEDULER)
        scheduler = None if job.scheduler is None else scheduler_for(groups, job.scheduler, counters)
        extra = {SCHEDULER: scheduler}
        files += [torch_file(prefix + rank_file_name(EXTRA, grid.world, rank), extra) for rank in range(grid.world)]
    draft.dropped("the job keeps it as its dataloader's own state", Part.DATA)
    if config := job.folder.find(CONFIG):
        files.append(OutputFile.copy(prefix + CONFIG, config))
    files += Target(job, job, grid, model.tensors, optimizer, request.coder).files(prefix)
    files.append(OutputFile.text(TRACKER, str(counters.step or 0), commits=True))
    return draft.plan(files, Topology(dp=grid.world, ranks=grid.world), home)


def _groups(draft: Draft[Settings], model: Model, counters: Counters, job: SavedModel) -> list[Group]:
    if job.optimizer is None or not job.optimizer.names or job.why_not_cut:
        why = job.why_not_cut or "it has none whose parameters are known"
        raise UsageError(f"--like must show the job's optimizer ({why}); --weights-only leaves the optimizer out")
    draft.adopt_optimizer(model, draft.like_tensors)
    refuse_factors(draft.optimizer, model.tensors, "FSDP")
    draft.assume(*job.optimizer.assumptions)
    saved, names = job.ranks.first[OPTIMIZER]["param_groups"], job.optimizer.names
    members = [[name for slot in group["params"] for name in names.get(slot, ())] for group in saved]
    return torch_groups(draft, model, counters, members, saved[0])


def _optimizer(model: Model, groups: list[Group], job: SavedModel, table: Optimizer) -> dict[str, Any]:
    assert job.optimizer is not None
    saved, roles, state = job.ranks.first[OPTIMIZER], sorted(slot_roles(model.tensors)), {}
    for slot, names in job.optimizer.names.items() if roles else ():
        if all(name in model.parameters and model.parameters[name].keeps_nothing for name in names):
            continue
        lacking = [name for name in names if any(tensor_key(role, name) not in model.tensors for role in roles)]
        if len(lacking) == len(names) and slot not in job.optimizer.fields:
            continue
        if lacking:
            raise UsageError(f"the job trains {some_of(lacking)}, for which the source has no optimizer state")
        if job.optimizer.spans and names[0] not in job.optimizer.spans:
            raise UsageError(f"the source trains {names[0]}, and the job does not")
        scalars = [torch_scalars(model, name, table) for name in names]
        steps = {number(own.get("step")) for own in scalars}
        if len(steps) > 1:
            raise UnsupportedError(f"the job keeps one step count for {some_of(names)}, and the source has {steps}")
        state[slot] = {**scalars[0], **dict.fromkeys(roles)}
    written = [
        {**group.settings, **{key: own[key] for key in ("params", "param_names") if key in own}}
        for group, own in zip(groups, saved["param_groups"], strict=True)
    ]
    return {"state": state, "param_groups": written}

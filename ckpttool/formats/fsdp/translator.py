"""Per-rank FSDP files to and from the neutral form. The target is always the job of `--like`."""

from __future__ import annotations

from typing import Any

import numpy as np

from ckpttool.containers.torch.write import torch_file
from ckpttool.core.arrays.lazy import constant
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import tensor_key
from ckpttool.formats import torch_job
from ckpttool.formats.common.neutral import Counters
from ckpttool.formats.common.own_names import model_from_names, under_target_names
from ckpttool.formats.fsdp import (
    ACTOR,
    EXTRA,
    HUGGING_FACE,
    MODEL,
    OPTIMIZER,
    TRACKER,
    rank_file_name,
    step_folder_name,
)
from ckpttool.formats.fsdp.lay_out import (
    REPLICATE,
    grid_for,
    launch_settings,
    model_files,
    moment_as,
    weights_as,
    why_not_cut,
)
from ckpttool.formats.fsdp.model import SCHEDULER, SavedModel
from ckpttool.formats.fsdp.writer import job_of
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.formats.torch_job import Group
from ckpttool.mapping.architecture import Model

_TAKE_ANY_NAMES = ("dcp", "deepspeed")

counters_of = torch_job.counters_of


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
    request.accept_only("per-rank FSDP", ["dp"], [REPLICATE])
    if request.like is None or request.like.format != "fsdp":
        given = f"this one is {request.like.format}" if request.like else "at any step and world size"
        raise UsageError(
            "--to fsdp writes verl's per-rank files, which load only into the job's own mesh, wrapping and order, so "
            f"--like PATH must name such files of the job ({given}). For a Trainer's or accelerate's, use --to dcp"
        )
    like = job_of(request.like)
    job, grid = like.main, grid_for(like.main, request, 1)
    model, outcomes = torch_job.masters_as_weights(model, request, "FSDP")
    model = under_target_names(model, request)
    home = step_folder_name(counters.step or 0)
    prefix = f"{home}/{ACTOR}/" if like.is_actor else f"{home}/"

    states = {MODEL: weights_as(job, {name: weight.array for name, weight in model.weights.items()}, job)}
    files: list[OutputFile] = []
    assumptions: list[str] = []
    if model.has_optimizer_state:
        groups, assumptions = _groups(model, counters, job, request)
        states[OPTIMIZER] = _optimizer(model, groups, job)
        extra = {
            SCHEDULER: None
            if job.scheduler is None
            else torch_job.scheduler_for(groups, job.scheduler, counters.position or 0)
        }
        files += [torch_file(prefix + rank_file_name(EXTRA, grid.world, rank), extra) for rank in range(grid.world)]
        if extra[SCHEDULER] is None:
            outcomes[Part.SCHEDULER] = Outcome(Fate.DROPPED, "--like has no scheduler")
    elif model.parameters:
        outcomes |= torch_job.WITHOUT_MOMENTS
    outcomes[Part.DATA] = Outcome(Fate.DROPPED, "the job keeps it as its dataloader's own state")
    if config := like.config_file:
        files.append(OutputFile.copy(f"{prefix}{HUGGING_FACE}/config.json", config))
    files += [*model_files(prefix, states, job, grid), OutputFile.text(TRACKER, str(counters.step or 0), commits=True)]
    topology = Topology(dp=grid.world, ranks=grid.world)
    return Plan(files, topology, outcomes, home, (*model.assumptions, *assumptions), launch_settings(job, grid))


def _groups(model: Model, counters: Counters, job: SavedModel, request: Request) -> tuple[list[Group], list[str]]:
    if job.optimizer is None or not job.optimizer.names or why_not_cut(job):
        why = why_not_cut(job) or "it has none whose parameters are known"
        raise UsageError(f"--like must show the job's optimizer ({why}); --weights-only leaves the optimizer out")
    torch_job.require_same_optimizer(model, torch_job.optimizer_roles(job.tensors), request)
    saved, names = job.ranks.first[OPTIMIZER]["param_groups"], job.optimizer.names
    members = [[name for slot in group["params"] for name in names.get(slot, ())] for group in saved]
    groups, assumed = torch_job.parameter_groups(model, counters, members, saved[0])
    return groups, [*job.optimizer.assumptions, *assumed]


def _optimizer(model: Model, groups: list[Group], job: SavedModel) -> dict[str, Any]:
    assert job.optimizer is not None
    saved, roles, state = job.ranks.first[OPTIMIZER], sorted(torch_job.optimizer_roles(model.tensors)), {}
    for slot, names in job.optimizer.names.items():
        lacking = [name for name in names if any(tensor_key(role, name) not in model.tensors for role in roles)]
        if len(lacking) == len(names) and slot not in job.optimizer.fields:
            continue
        if lacking:
            raise UsageError(f"the job trains {some_of(lacking)}, for which the source has no optimizer state")
        if job.optimizer.spans and names[0] not in job.optimizer.spans:
            raise UsageError(f"the source trains {names[0]}, and the job does not")
        steps = {model.parameters[name].step if name in model.parameters else None for name in names}
        if None in steps or len(steps) > 1:
            raise UnsupportedError(f"the job keeps one step count for {some_of(names)}, and the source has {steps}")
        state[slot] = {"step": constant(np.array(steps.pop(), np.float32))}
        for role in roles:
            state[slot][role] = moment_as(job, slot, role, [model.tensors[f"{role}/{n}"].array for n in names], job)
    written = [
        {**group.fields, **{key: own[key] for key in ("params", "param_names") if key in own}}
        for group, own in zip(groups, saved["param_groups"], strict=True)
    ]
    return {"state": state, "param_groups": written}

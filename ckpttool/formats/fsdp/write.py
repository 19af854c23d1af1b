"""Write per-rank FSDP files for another world size. Everything but the tensors' cuts is carried over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.formats.adapter import Place
from ckpttool.formats.fsdp import EXTRA, FACTS, MODEL, OPTIMIZER, rank_file_name, step_folder_name
from ckpttool.formats.fsdp.lay_out import (
    REPLICATE,
    grid_for,
    launch_settings,
    model_files,
    moment_as,
    weights_as,
    why_not_cut,
)
from ckpttool.formats.fsdp.model import SavedModel
from ckpttool.formats.fsdp.read import DATALOADER, Native, extra_name
from ckpttool.formats.megatron import TRACKER
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.shards.arrays import Array
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.errors import UsageError
from ckpttool.shards.layout import OutputFile
from ckpttool.shards.state import Part, Topology
from ckpttool.shards.tensors import Role, tensor_key


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    request.accept_only("per-rank FSDP", ["dp"], [REPLICATE])
    native: Native = source.native
    resumes = bool(source.parts - {Part.WEIGHTS, Part.STEP})
    if request.dtype and Part.OPTIMIZER in source.parts:
        raise UsageError("FSDP has no master weights, so --dtype needs --weights-only")
    jobs = _jobs(native, request.like)
    grid = grid_for(next(iter(jobs.values())), request, native.main.ranks.world)
    home = place.folder.name if place.run else ""
    root = f"{home}/" if home else ""

    files: list[OutputFile] = []
    outcomes: dict[Part, Outcome] = {}
    left_out = []
    for prefix, model in native.models.items():
        arrays = _arrays(source, None if model is native.main else prefix, model)
        if not arrays:
            left_out.append(prefix)
            continue
        own_grid = grid_for(jobs[prefix], request, grid.world)
        weights = {name: arrays[tensor_key(Role.MODEL, name)] for name in model.shares}
        states = {MODEL: weights_as(model, weights, jobs[prefix])}
        if resumes and (why := why_not_cut(model)):
            outcomes[Part.OPTIMIZER] = Outcome(Fate.DROPPED, why)
        elif resumes and model.optimizer:
            states[OPTIMIZER] = _optimizer(model, arrays, jobs[prefix])
        files += _extra_states(root + prefix, model, grid.world) if resumes else ()
        files += model_files(root + prefix, states, jobs[prefix], own_grid)

    saved = native.main.ranks.world
    if Part.RNG in source.parts and grid.world != saved:
        outcomes[Part.RNG] = Outcome(Fate.REMAPPED, f"rank r takes the state of rank r % {saved}")
    for path, file in native.companions.items():
        loader = DATALOADER.fullmatch(path)
        if loader and loader[1] and resumes and grid.world != saved:
            outcomes[Part.DATA] = Outcome(Fate.DROPPED, "each rank has a dataloader state of its own")
        elif file.name != FACTS and (resumes or not loader) and not path.startswith(tuple(left_out)):
            files.append(OutputFile.copy(root + path, file))
    files.sort(key=lambda file: file.commits)
    if step_folder_name(source.state.step or 0) == home:
        files.append(OutputFile.text(TRACKER, str(source.state.step), commits=True))
    launch = launch_settings(native.main, grid)
    assumptions = [f"{prefix} is left out" for prefix in left_out]
    return Plan(files, Topology(dp=grid.world, ranks=grid.world), outcomes, home, assumptions, launch)


def job_of(like: Checkpoint | None) -> Native:
    if like is None or not isinstance(like.native, Native):
        raise UsageError(
            "per-rank FSDP files load only into the job's own mesh, wrapping and parameter order; "
            "--like PATH names per-rank files that the job has saved, at any step and world size"
        )
    return like.native


def _jobs(native: Native, like: Checkpoint | None) -> Mapping[str, SavedModel]:
    """For each model, the one whose pickled form it takes: its own, or that of `--like`."""
    if like is None:
        return native.models
    given = job_of(like)
    jobs = {p: given.main if model is native.main else given.models.get(p, model) for p, model in native.models.items()}
    for prefix, job in jobs.items():
        model = native.models[prefix]
        if {name: s.shape for name, s in job.shares.items()} != {name: s.shape for name, s in model.shares.items()}:
            raise UsageError("--like holds another model")
        units = [set(m.optimizer.names.values()) for m in (job, model) if m.version == 1 and m.optimizer]
        if job.version != model.version or units[:1] != units[-1:]:
            raise UsageError("--like is wrapped in another way; convert --to dcp, and that --to fsdp with --like")
    return jobs


def _arrays(source: Checkpoint, prefix: str | None, model: SavedModel) -> dict[str, Array]:
    """By the model's own keys. A model other than the first lies among the source's extras."""
    if prefix is None:
        return {key: tensor.array for key, tensor in source.tensors.items()}
    extras = {key: source.get(Role.EXTRA, extra_name(prefix, tensor)) for key, tensor in model.tensors.items()}
    return {key: tensor.array for key, tensor in extras.items() if tensor}


def _optimizer(model: SavedModel, arrays: Mapping[str, Array], job: SavedModel) -> dict[str, Any]:
    assert model.optimizer is not None
    saved = model.ranks.first[OPTIMIZER]
    state = {slot: dict(fields) for slot, fields in model.optimizer.fields.items()}
    for slot, fields in state.items():
        names = model.optimizer.names.get(slot, (str(slot),))
        for role in (role for role in fields if tensor_key(role, names[0]) in arrays):
            fields[role] = moment_as(model, slot, role, [arrays[tensor_key(role, name)] for name in names], job)
    return {**saved, "state": state}


def _extra_states(prefix: str, model: SavedModel, world: int) -> Iterator[OutputFile]:
    saved = model.ranks.files.get(EXTRA, [])
    for rank in range(world) if saved else ():
        yield OutputFile.copy(prefix + rank_file_name(EXTRA, world, rank), saved[rank % len(saved)])

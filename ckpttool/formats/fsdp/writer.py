"""Write per-rank FSDP files for another world size. Everything but the tensors' cuts is carried over."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.core.tensors import Role, tensor_key
from ckpttool.formats.base import Place
from ckpttool.formats.draft import Draft
from ckpttool.formats.fsdp import EXTRA, MODEL, OPTIMIZER, TRACKER, rank_file_name, step_folder_name
from ckpttool.formats.fsdp.lay_out import (
    GridSettings,
    grid_for,
    launch_settings,
    model_files,
    moment_as,
    weights_as,
    why_not_cut,
)
from ckpttool.formats.fsdp.model import SavedModel
from ckpttool.formats.fsdp.reader import Native
from ckpttool.formats.plan import Plan, Request


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    draft = Draft.of(request, "per-rank FSDP", "torch", ["dp"], GridSettings)
    request.refuse("a reshard of per-rank FSDP", "config", "family")
    model: SavedModel = source.native.main
    resumes = bool(source.parts - {Part.WEIGHTS, Part.STEP})
    if request.dtype and Part.OPTIMIZER in source.parts:
        raise UsageError("FSDP has no master weights, so --dtype needs --weights-only")
    job, saved = _job(model, request.like), model.ranks.world
    grid = grid_for(job, draft, saved)
    home = place.folder.name if place.run else ""
    root = f"{home}/" if home else ""

    arrays = {key: tensor.array for key, tensor in source.tensors.items()}
    states = {MODEL: weights_as(model, {name: arrays[tensor_key(Role.MODEL, name)] for name in model.shares}, job)}
    if resumes and (why := why_not_cut(model)):
        draft.dropped(why, Part.OPTIMIZER)
    elif resumes and model.optimizer:
        states[OPTIMIZER] = _optimizer(model, arrays, job)
    if Part.RNG in source.parts and grid.world != saved:
        draft.generators_in_turn(saved)
    files = [*(_extra_states(root, model, grid.world) if resumes else ()), *model_files(root, states, job, grid)]
    if step_folder_name(source.state.step or 0) == home:
        tracker = place.pointer.name if place.pointer else TRACKER
        files.append(OutputFile.text(tracker, str(source.state.step), commits=True))
    draft.launch = launch_settings(model, grid)
    return draft.plan(files, Topology(dp=grid.world, ranks=grid.world), home)


def job_of(like: Checkpoint | None) -> Native:
    if like is None or not isinstance(like.native, Native):
        given = f"this one is {like.format}" if like else "at any step and world size"
        raise UsageError(
            "--to fsdp writes verl's per-rank files, which load only into the job's own mesh, wrapping and order, so "
            f"--like PATH must name such files of the job ({given}). An FSDP2 job under transformers' Trainer, "
            "accelerate or torchtitan loads DCP instead: use --to dcp"
        )
    return like.native


def _job(model: SavedModel, like: Checkpoint | None) -> SavedModel:
    """The model whose pickled form is written: the source's own, or that of `--like`."""
    job = model if like is None else job_of(like).main
    if {name: s.shape for name, s in job.shares.items()} != {name: s.shape for name, s in model.shares.items()}:
        raise UsageError("--like holds another model")
    units = [set(m.optimizer.names.values()) for m in (job, model) if m.version == 1 and m.optimizer]
    if job.version != model.version or units[:1] != units[-1:]:
        raise UsageError("--like is wrapped in another way; convert --to dcp, and that --to fsdp with --like")
    return job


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

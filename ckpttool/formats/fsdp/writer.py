"""Writes per-rank FSDP files for another world size. Everything but the tensors' cuts is carried over."""

from __future__ import annotations

from itertools import cycle

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part, Topology
from ckpttool.formats.base import Place
from ckpttool.formats.draft import Draft
from ckpttool.formats.fsdp import EXTRA, OPTIMIZER, TRACKER, rank_file_name, step_folder_name
from ckpttool.formats.fsdp.lay_out import GridSettings, Target, grid_for
from ckpttool.formats.fsdp.reader import SavedModel
from ckpttool.formats.plan import Plan, Request


def plan(source: Checkpoint, place: Place, request: Request) -> Plan:
    draft = Draft.of(request, "per-rank FSDP", "torch", ["dp"], GridSettings)
    request.refuse("a reshard of per-rank FSDP", "config", "family")
    model: SavedModel = source.native
    resumes = bool(source.parts - {Part.WEIGHTS, Part.STEP})
    if request.dtype and Part.OPTIMIZER in source.parts:
        raise UsageError("FSDP has no master weights, so --dtype needs --weights-only")
    job, saved = _job(model, request.like), model.ranks.world
    grid = grid_for(job, draft, saved)
    home = place.folder.name if place.run else ""
    root = f"{home}/" if home else ""

    optimizer = None
    if resumes and model.why_not_cut:
        draft.dropped(model.why_not_cut, Part.OPTIMIZER)
    elif resumes and model.optimizer:
        optimizer = {**model.ranks.first[OPTIMIZER], "state": model.optimizer.fields}
    if Part.RNG in source.parts and grid.world != saved:
        draft.generators_in_turn(saved)
    in_turn = zip(range(grid.world), cycle(model.ranks.files.get(EXTRA, []) if resumes else ()), strict=False)
    files = [OutputFile.copy(root + rank_file_name(EXTRA, grid.world, rank), file) for rank, file in in_turn]
    files += Target(model, job, grid, source.tensors, optimizer, request.coder).files(root)
    if step_folder_name(source.state.step or 0) == home:
        tracker = place.pointer.name if place.pointer else TRACKER
        files.append(OutputFile.text(tracker, str(source.state.step), commits=True))
    return draft.plan(files, Topology(dp=grid.world, ranks=grid.world), home)


def job_of(like: Checkpoint | None) -> SavedModel:
    if like is None or not isinstance(like.native, SavedModel):
        given = f"this one is {like.format}" if like else "at any step and world size"
        raise UsageError(
            "--to fsdp writes verl's per-rank files, which load only into the job's own mesh, wrapping and order, so "
            f"--like PATH must name such files of the job ({given}). An FSDP2 job under transformers' Trainer, "
            "accelerate or torchtitan loads DCP instead: use --to dcp"
        )
    return like.native


def _job(model: SavedModel, like: Checkpoint | None) -> SavedModel:
    """The model whose pickled form is written: the source's own, or that of `--like`."""
    job = model if like is None else job_of(like)
    if {name: s.shape for name, s in job.shares.items()} != {name: s.shape for name, s in model.shares.items()}:
        raise UsageError("--like holds another model")
    units = [set(m.optimizer.names.values()) for m in (job, model) if m.version == 1 and m.optimizer]
    if job.version != model.version or units[:1] != units[-1:]:
        raise UsageError("--like is wrapped in another way; convert --to dcp, and that --to fsdp with --like")
    return job

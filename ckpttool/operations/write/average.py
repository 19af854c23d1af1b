"""Writes the mean of several saves, at any topologies and in any formats."""

from __future__ import annotations

import json
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import replace

from typing_extensions import Unpack

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import locate
from ckpttool.discovery.parts import part_paths
from ckpttool.discovery.runs.listing import read_run
from ckpttool.discovery.runs.names import is_numbered, named_step
from ckpttool.discovery.saves.pruned import SOURCES
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.formats.common.own_names import under_target_names
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import MODEL_FOLDER, format_of, namer_of
from ckpttool.mapping.hf_config import config_of, family_of
from ckpttool.operations.diff.names import neutral_pair
from ckpttool.operations.given_files import read_options
from ckpttool.operations.opening import closing_files, open_save
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.options import Conversion, WriteOptions, request_of, workers_for
from ckpttool.operations.write.pipeline import transform_and_write
from ckpttool.operations.write.report import AveragedSave, WriteReport
from ckpttool.operations.write.source import Input, open_source
from ckpttool.storage.urls import plain_path, real_path
from ckpttool.transforms.average import Average, Term


@closing_files()
def average(
    sources: PathLike | Iterable[PathLike],
    destination: PathLike,
    to: str,
    *,
    last: int | None = None,
    weights: Sequence[float] | None = None,
    ema: float | None = None,
    dtype: object = None,
    component: str | None = None,
    **options: Unpack[WriteOptions],
) -> WriteReport:
    """Writes the mean of the sources' weights. With `last`, a run stands for that many of its newest saves.

    `weights` has one number for each save, and `ema` is the decay of a moving average that starts at the first.
    """
    if options.get("parts"):
        raise UsageError("--part does not apply to average, which has several sources")
    paths, out = [path for source in part_paths(sources) for path in _saves_of(source, last)], plain_path(destination)
    shares = _shares(len(paths), weights, ema)
    conversion = Conversion(to, dtype, weights_only=True)
    with (team := CURRENT.get()).together():
        request = request_of(options, conversion)
        workers = workers_for(options, team, [*paths, out])
        source = open_source(paths[-1], component, request, options, workers)
        others, guarded = [], []
        for path in paths[:-1]:
            save = open_save(
                locate(path, (), team), read_options(True, options.get("param_order")), component, weights_only=True
            )
            save.require_one_model()
            others.append(Input(save, save.as_one(())))
            guarded.append(source.guard.also(SealCheck(save), others[-1].checkpoint, whole=False, heed_masters=True))
        read = [*others, Input(source.save, source.whole)]
        if len({real_path(each.save.located.path) for each in read}) < len(read):
            raise UsageError("a save is named twice; --weights gives one more weight")
        named = _under_one_naming([*guarded, source.guard.checkpoint], request)
        if named[-1].names_from != source.guard.checkpoint.names_from:
            source = replace(source, is_reshard=False)
        terms = [Term(each.save.located.path, own, share) for each, own, share in zip(read, named, shares, strict=True)]
        record = tuple(AveragedSave(term.path, _step_of(term), term.share / sum(shares)) for term in terms)
        note = json.dumps(
            {"version": 1, "sources": [vars(own) | {"path": real_path(own.path)} for own in record]}, indent=2
        )
        mean = Average([term for term in terms if term.share or term is terms[-1]], request)
        command = (component, conversion, record)
        report = transform_and_write(
            replace(source, others=tuple(others)), [mean], out, request, options, workers, command, {SOURCES: note}
        )
        return replace(report, averaged=record)


def _step_of(term: Term) -> int | None:
    """A save that was slimmed may have its step only in its name."""
    return term.checkpoint.state.step or named_step(os.path.basename(term.path)) or term.checkpoint.state.step


def _saves_of(path: str, last: int | None) -> list[str]:
    if last is None:
        return [path]
    if last < 1:
        raise UsageError("--last must be at least 1")
    if (run := read_run(path)).is_one_save:
        return [path]
    placed = [save for save in run.saves if save.position is not None]
    # One named `best` is mostly a copy of a numbered one, which would count twice.
    numbered = {save.position for save in placed if is_numbered(save.name)}
    saves = [save.path for save in placed if is_numbered(save.name) or save.position not in numbered]
    if len(saves) < last:
        raise UsageError(f"--last {last}: {path} has only {len(saves)} saves with a step")
    for save in placed:
        if save.files and not save.files.has_model and save.path in saves[-last:]:
            raise DamagedError(*save.files.faults())
    return saves[-last:]


def _shares(count: int, weights: Sequence[float] | None, ema: float | None) -> list[float]:
    if count < 2:
        raise UsageError("an average needs two saves or more; name them, or a run with --last N")
    if ema is not None:
        if weights is not None or not 0 < ema < 1:
            raise UsageError("--ema takes a decay between 0 and 1, and does not go with --weights")
        return [ema ** (count - 1 - at) * (1 - ema if at else 1) for at in range(count)]
    shares = [1.0] * count if weights is None else list(map(float, weights))
    if len(shares) != count or not all(0 <= share < math.inf for share in shares) or not any(shares):
        raise UsageError(
            f"--weights needs {count} numbers, one for each save in order: none negative, and not all zero"
        )
    return shares


def _under_one_naming(checkpoints: Sequence[Checkpoint], request: Request) -> Sequence[Checkpoint]:
    """Leaves like saves as they are. In two frameworks or releases, equal names may have rows in another order."""
    for own in checkpoints:
        format_of(own).require_unquantised(own)
    kinds = [(namer_of(own), own.role(Role.MODEL).keys(), own.version, own.state.model_config) for own in checkpoints]
    if all(kind == kinds[0] for kind in kinds):
        return checkpoints
    named = []
    for own in checkpoints:
        model, _ = neutral_pair(own, checkpoints[0] if own is checkpoints[-1] else checkpoints[-1], request)
        config = config_of(model, family_of(model, request.catalog)) if model.architecture else own.state.model_config
        tensors = under_target_names(model, replace(request, like=None)).tensors
        named.append(
            replace(own, tensors=tensors, names_from=MODEL_FOLDER, state=replace(own.state, model_config=config))
        )
    return named

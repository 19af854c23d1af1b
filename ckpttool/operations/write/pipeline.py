"""Writes a checkpoint again: at another topology, in another format, or as an export."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from typing_extensions import Unpack

from ckpttool.checks.config import ConfigCheck
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import OtherOptimizerError, UsageError, unless_malformed
from ckpttool.core.state import Part
from ckpttool.core.tensors import Kind
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.engine.workers import Workers
from ckpttool.formats.plan import Request, StateEdits
from ckpttool.formats.registry import format_of, variant_of
from ckpttool.mapping.name_edits import NameEdits
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.destination import Destination
from ckpttool.operations.write.losses import outcomes_of, require_consent
from ckpttool.operations.write.options import Conversion, WriteOptions, request_of, workers_for
from ckpttool.operations.write.report import WriteReport
from ckpttool.operations.write.source import Source, heeds_masters, open_source, with_further
from ckpttool.operations.write.whole_save import plan_save
from ckpttool.storage.urls import plain_path
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import CastWeights
from ckpttool.transforms.dequantise import Dequantise
from ckpttool.transforms.edit_state import EditState
from ckpttool.transforms.fill_frozen import FillFrozen
from ckpttool.transforms.low_bit_state import low_bit_state
from ckpttool.transforms.merge_lora import MergeLora
from ckpttool.transforms.names import EditNames
from ckpttool.transforms.resize_vocabulary import ResizeVocabulary
from ckpttool.transforms.tower import Tower
from ckpttool.transforms.weights_only import WeightsOnly


def reshard(
    source: PathLike, destination: PathLike, *, component: str | None = None, **options: Unpack[WriteOptions]
) -> WriteReport:
    """Writes a checkpoint at another topology, in its own format. Raises `DamagedError` rather than copy damage."""
    return _write(source, plain_path(destination), component, None, options)


def convert(
    source: PathLike,
    destination: PathLike,
    to: str,
    *,
    dtype: object = None,
    weights_only: bool = False,
    merge_lora: bool = False,
    base: PathLike | None = None,
    quantise_like: PathLike | None = None,
    salvage: bool = False,
    include: str | Iterable[str] = (),
    exclude: str | Iterable[str] = (),
    rename: str | Iterable[str] = (),
    plain: bool = False,
    tower: str | None = None,
    resize_vocab: int | None = None,
    lr: float | None = None,
    step: int | None = None,
    consumed_samples: int | None = None,
    skip_samples: int | None = None,
    component: str | None = None,
    **options: Unpack[WriteOptions],
) -> WriteReport:
    """Writes a checkpoint in the format `to`. `dtype` is a name such as "bf16", and affects the weights only.

    `base` is the model that the job started from. `merge_lora` folds the source's adapter into it, or without it into
    the model that the adapter names. Otherwise it gives the frozen weights that the save left out. `quantise_like`
    names an FP8 or MXFP4 model, in whose scheme the weights are stored. `salvage` writes what is whole in a damaged
    source, and reports the rest as lost. `include` and `exclude` are globs of the source's names, and `rename` has
    rules "PATTERN=REPLACEMENT". `plain` writes a bare state dict. `tower` names a section of the model's config, such
    as "vision", which becomes a model of its own. `resize_vocab` is the new number of tokens. `lr` is the new peak of
    the schedule; it and the counters after it edit the run before a resume.
    """
    if merge_lora and salvage:
        raise UsageError("--salvage may leave out a part of an adapter; salvage it --to peft first, and merge that")
    base, scheme = (None if path is None else os.fspath(path) for path in (base, quantise_like))
    merged, frozen = (base, None) if merge_lora else (None, base)
    edits = NameEdits(*((own,) if isinstance(own, str) else tuple(own) for own in (include, exclude, rename)))
    conversion = Conversion(to, dtype, weights_only, merged, scheme, frozen, salvage, merge_lora, edits, plain)
    state_edits = StateEdits(lr, step, consumed_samples, skip_samples)
    conversion = replace(conversion, tower=tower, resize_vocab=resize_vocab, state_edits=state_edits)
    return _write(source, plain_path(destination), component, conversion, options)


def write_slim(source: str, destination: str, to: str, options: WriteOptions) -> WriteReport:
    """Writes the weights alone, with the step that they are from."""
    return _write(source, destination, None, Conversion(to, None, weights_only=True, keeps_step=True), options)


@closing_files()
def _write(
    path: PathLike, out: str, component: str | None, conversion: Conversion | None, options: WriteOptions
) -> WriteReport:
    with (team := CURRENT.get()).together():
        # Find and read.
        request = request_of(options, conversion)
        further = filter(None, [request.base, request.frozen_from, request.quantise_like])
        workers = workers_for(options, team, [path, out, *further])
        if conversion and conversion.salvage:
            from ckpttool.operations.salvage.source import salvage_source

            source, request = salvage_source(path, component, request, options, workers)
        else:
            source = open_source(path, component, request, options, workers)
        source, request = with_further(source, request, workers), _at_saved_degrees(request, source)
        try:
            return transform_and_write(source, (), out, request, options, workers, (component, conversion))
        except OtherOptimizerError as error:
            if not _gives_up_optimizer(request) or request.state_edits.option:
                raise
            why = str(error).partition(";")[0].partition(". ")[0]
    to = conversion or Conversion(variant_of(source.save.main.checkpoint), None, False)
    report = _write(path, out, component, replace(to, weights_only=True), options)
    return replace(report, assumptions=(f"only the weights are written: {why}", *report.assumptions))


def _at_saved_degrees(request: Request, source: Source) -> Request:
    """An edit within one format keeps the job's topology, also where it goes by way of the neutral form."""
    saved = source.whole.topology
    if source.is_reshard or not (request.edits_run or request.takes_a_part) or request.to != variant_of(source.whole):
        return request
    stage = saved.zero_stage if request.zero_stage is None else request.zero_stage
    tp, pp = request.tp or saved.tp, request.pp or saved.pp
    dp = request.dp or saved.dp or (saved.ranks and max(saved.ranks // (tp or 1) // (pp or 1), 1))
    return replace(request, tp=tp, pp=pp, dp=dp, ep=request.ep or saved.ep, zero_stage=stage)


def _gives_up_optimizer(request: Request) -> bool:
    """It must be named. Users give `--allow-loss all` for small things, and would not expect this of it."""
    return Part.OPTIMIZER.value in request.allow_loss and not request.weights_only


def transform_and_write(
    source: Source,
    first: Iterable[Transform],
    out: str,
    request: Request,
    options: WriteOptions,
    workers: Workers,
    command: object,
    notes: Mapping[str, str] | None = None,
) -> WriteReport:
    """`first` are transforms to apply before those that the request asks for, and `notes` text files to add."""
    destination = Destination(out, source, options, workers, notes or {})

    # Transform.
    checkpoint, excused, edited = source.guard.checkpoint, request.leaves_out, frozenset[Part]()
    for transform in [*first, *_transforms(source, request)]:
        checkpoint, request, excused = transform(checkpoint), transform.answered(request), excused | transform.loses
        edited |= transform.edits_parts
    if request.edits and checkpoint.state.model_config and source.target is format_of(checkpoint):
        _require_fitting_config(checkpoint, request)

    # Lay out.
    with unless_malformed(f"a setting of {source.save.located.path} has a value that cannot be carried over"):
        if source.is_reshard:
            plan = plan_save(source, checkpoint, request, options.get("like"))
        else:
            request = source.completed(request, options.get("config"), checkpoint)
            plan = source.target.lay_out(checkpoint, source.origin(checkpoint), request)
    taken = source.whole if source.takes_all else checkpoint
    outcomes = outcomes_of(source.whole, taken, plan, request.coder, edited)
    require_consent(outcomes, source.whole, request, excused)

    # Write.
    return destination.write(replace(plan, outcomes={**outcomes, **source.outcomes}), checkpoint, request, command)


def _require_fitting_config(part: Checkpoint, request: Request) -> None:
    """A model folder that keeps its names goes through no table, so nothing else holds the part against its config."""
    state = replace(part.state, model_config=request.config or part.state.model_config)
    for finding in (found for found in ConfigCheck(replace(part, state=state)).verdict().findings if found.failed):
        raise UsageError(
            f"the edited model does not fit its config: {finding.message}; "
            "give its own with --config FILE, or write one file, with --to safetensors"
        )


def _transforms(source: Source, request: Request) -> Iterator[Transform]:
    """Yields the transforms that a request asks for, in the order in which they apply."""
    stored = source.guard.checkpoint
    if request.state_edits.option:
        yield EditState.of(request, stored, source.origin(stored).counts)
    if not heeds_masters(request):
        yield WeightsOnly()  # first, so that no value is taken from a master
    if not (request.weights_only or request.leaves_out):
        yield from low_bit_state(source.whole, source.target, request, source.is_reshard, _gives_up_optimizer(request))
    if source.frozen:
        lost = {own.name for own in source.salvage.lost} if source.salvage else set()
        frozen = {key for key, tensor in source.save.main.checkpoint.tensors.items() if tensor.kind is Kind.FROZEN}
        yield FillFrozen(source.frozen.checkpoint, request, frozenset(lost - frozen))
    if source.base:
        base = source.base
        yield MergeLora(base.checkpoint, base.save.located.path, source.save.main.head.located.place, request)
    elif (request.dtype or request.quantise_like) and not source.is_reshard and format_of(stored).is_quantised(stored):
        yield Dequantise(request.config)
    if request.resize_vocab is not None:
        yield (resize := ResizeVocabulary(request.resize_vocab, request))
        request = resize.answered(request)
    if request.tower is not None:
        yield Tower(request.tower, request)
    if request.edits:
        yield EditNames(request)
    if request.dtype:
        yield CastWeights(request.dtype, goes_on=not (request.weights_only or request.leaves_out))
    if request.weights_only:
        yield WeightsOnly()

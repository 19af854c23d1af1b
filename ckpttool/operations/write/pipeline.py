"""Writes a checkpoint again: at another topology, in another format, or as an export."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import replace

from typing_extensions import Unpack

from ckpttool.core.errors import UsageError, unless_malformed
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.formats.plan import Request
from ckpttool.formats.registry import format_of
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike
from ckpttool.operations.write.destination import Destination
from ckpttool.operations.write.losses import outcomes_of, require_consent
from ckpttool.operations.write.options import Conversion, WriteOptions, request_of, workers_for
from ckpttool.operations.write.report import WriteReport
from ckpttool.operations.write.source import Source, heeds_masters, open_source
from ckpttool.operations.write.whole_save import plan_save
from ckpttool.storage.urls import plain_path
from ckpttool.transforms.base import Transform
from ckpttool.transforms.cast import CastWeights
from ckpttool.transforms.dequantise import Dequantise
from ckpttool.transforms.merge_lora import MergeLora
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
    component: str | None = None,
    **options: Unpack[WriteOptions],
) -> WriteReport:
    """Writes a checkpoint in the format `to`. `dtype` is a name such as "bf16", and affects the weights only.

    `merge_lora` folds the source's adapter into the model at `base`. `quantise_like` names an FP8 or MXFP4 model, in
    whose scheme the weights are stored.
    """
    if merge_lora != (base is not None):
        raise UsageError("--merge-lora and --base PATH go together: PATH is the model that the adapter was trained on")
    conversion = Conversion(
        to, dtype, weights_only, *(None if p is None else os.fspath(p) for p in (base, quantise_like))
    )
    return _write(source, plain_path(destination), component, conversion, options)


@closing_files()
def _write(
    path: PathLike, out: str, component: str | None, conversion: Conversion | None, options: WriteOptions
) -> WriteReport:
    with (team := CURRENT.get()).together():
        # Find and read.
        request = request_of(options, conversion)
        workers = workers_for(options, team, [path, out, *filter(None, [request.base, request.quantise_like])])
        source = open_source(path, component, request, options, workers)
        destination = Destination(out, source, options, workers)

        # Transform.
        checkpoint, excused = source.guard.checkpoint, request.leaves_out
        for transform in list(_transforms(source, request)):
            checkpoint, request, excused = transform(checkpoint), transform.answered(request), excused | transform.loses

        # Lay out.
        with unless_malformed(f"a setting of {source.save.located.path} has a value that cannot be carried over"):
            if source.is_reshard:
                plan = plan_save(source, checkpoint, request, options.get("like"))
            else:
                request = source.completed(request, options.get("config"), checkpoint)
                plan = source.target.lay_out(checkpoint, source.origin(checkpoint), request)
        outcomes = outcomes_of(source.whole, source.whole if source.takes_all else checkpoint, plan)
        require_consent(outcomes, source.whole, request, excused)

        # Write.
        return destination.write(replace(plan, outcomes=outcomes), checkpoint, request, (component, conversion))


def _transforms(source: Source, request: Request) -> Iterator[Transform]:
    """Yields the transforms that a request asks for, in the order in which they apply."""
    stored = source.guard.checkpoint
    if not heeds_masters(request):
        yield WeightsOnly()  # first, so that no value is taken from a master
    if source.base:
        yield MergeLora(source.base.checkpoint, source.save.main.head.located.place, request)
    elif (request.dtype or request.quantise_like) and not source.is_reshard and format_of(stored).is_quantised(stored):
        yield Dequantise(request.config)
    if request.dtype:
        yield CastWeights(request.dtype, goes_on=not (request.weights_only or request.leaves_out))
    if request.weights_only:
        yield WeightsOnly()

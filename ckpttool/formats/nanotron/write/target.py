"""What a new topology asks of the model and of the job's settings, whichever framework the tensors come from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any, Literal

import msgspec

from ckpttool.core.divisors import nearest
from ckpttool.core.errors import UsageError
from ckpttool.formats.draft import Draft
from ckpttool.formats.nanotron.layout.architecture import Architecture
from ckpttool.formats.nanotron.layout.documents import Document, setting
from ckpttool.formats.nanotron.layout.job import Job
from ckpttool.formats.nanotron.layout.names import Grid
from ckpttool.formats.nanotron.layout.versions import NEW
from ckpttool.formats.nanotron.schema import Parallelism, RunConfig
from ckpttool.formats.plan import Request, require_divisor
from ckpttool.training.batch import split_batch
from ckpttool.training.settings import Count, Settings

OPTIONS = ("tp", "pp", "dp", "zero_stage")


class ReshardSettings(Settings, frozen=True):
    version: Literal["1.2", "1.5"] | None = None
    rope_interleaved: bool | None = None
    vocab_size: Count | None = None
    make_vocab_size_divisible_by: Count | None = None
    global_batch_size: Count | None = None
    micro_batch_size: Count | None = None
    sequence_length: Count | None = None


class ConvertSettings(ReshardSettings, frozen=True):
    """A run from another framework takes these as well."""

    model_class: Literal["llama", "qwen2"] | None = None
    accumulate_grad_in_fp32: bool | None = None
    peak_lr: float | None = msgspec.field(default=None, name="learning_rate")
    weight_decay: float | None = None


NanotronDraft = Draft[ReshardSettings]


def target_grid(request: Request, default: Grid) -> Grid:
    if request.zero_stage not in (None, 0, 1):
        raise UsageError(f"nanotron has no ZeRO stage {request.zero_stage}; use 0 or 1")
    zero = default.zero if request.zero_stage is None else bool(request.zero_stage)
    return Grid(request.tp or default.tp, request.pp or default.pp, request.dp or default.dp, zero)


def require_fit(model: Architecture, grid: Grid) -> None:
    require_divisor("TP", grid.tp, model.tp_divides)
    if grid.pp > model.layers + 1 or not all(model.stages(grid.pp)):
        fitting = [pp for pp in range(1, model.layers + 2) if all(model.stages(pp))]
        cause = f"nanotron's split of {model.layers} layers by cost leaves a stage of PP {grid.pp} without parameters"
        raise UsageError(f"{cause}; use {nearest(grid.pp, fitting)}")


def batch_settings(draft: Draft[Settings], total: int | None, config: RunConfig, grid: Grid) -> Document:
    """`config` is that of the job whose micro batch is known to fit in memory."""
    fewest = grid.pp - 1 if config.parallelism.pp_engine == "1f1b" else 1
    sizes = split_batch(draft, total, config.batch and config.tokens.micro_batch_size, grid.dp, fewest, must_keep=True)
    if sizes and sizes[1] < fewest:
        draft.assume(f"pp_engine 1f1b needs {fewest} micro batches and gets {sizes[1]}: use afab")
    return dict(zip(("tokens.micro_batch_size", "tokens.batch_accumulation_per_replica"), sizes, strict=False))


def grid_settings(grid: Grid, old: Parallelism) -> Document:
    settings: Document = {f"parallelism.{axis}": getattr(grid, axis) for axis in ("tp", "pp", "dp")}
    if grid.tp == 1 and str(old.tp_mode).upper() == "REDUCE_SCATTER" and old.tp != 1:
        # Llama's backward pass fails under sequence parallelism with a single rank.
        settings |= {"parallelism.tp_mode": "ALL_REDUCE", "parallelism.tp_linear_async_communication": False}
    return settings


def with_settings(run_config: Mapping[str, Any], settings: Mapping[str, Any]) -> Document:
    """Settings by dotted path. A section that the configuration leaves out stays out."""
    config = copy.deepcopy(dict(run_config))
    for path, value in settings.items():
        section, _, key = path.rpartition(".")
        if isinstance(owner := setting(config, section), dict):
            owner[key] = copy.deepcopy(value)
    return config


def known_limits(job: Job, model: Architecture | None) -> list[str]:
    """What nanotron itself gets wrong with such a job, however good the checkpoint."""
    if not job.trained:
        return []
    grid, new = job.grid, job.version == NEW
    moving = any(own.group.get("lr") != own.group.get("initial_lr") for own in job.trained.values())
    limits = {
        "nanotron 1.5 loads a Qwen2 model at PP above 1, and then fails in its forward pass": (
            new and model and model.qwen2 and grid.pp > 1
        ),
        "nanotron 1.5 cannot train experts under ZeRO-1 at DP above 1": (
            new and model and model.experts and grid.optimizer_parts > 1
        ),
        "nanotron 1.5 refuses to train ZeRO-1 with accumulate_grad_in_fp32 at DP above 1": (
            new and job.has_masters and grid.optimizer_parts > 1
        ),
        "nanotron resumes a moving schedule at the wrong rate, from any checkpoint; the counters are as saved": moving,
    }
    return [limit for limit, applies in limits.items() if applies]

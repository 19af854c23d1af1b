"""What a new topology asks of the model and of the job's settings, whichever framework the tensors come from."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.formats.job_sizes import degrees_that_divide, largest_micro_batch, padded_rows
from ckpttool.formats.nanotron.layout.architecture import Architecture
from ckpttool.formats.nanotron.layout.documents import Document, setting
from ckpttool.formats.nanotron.layout.job import Job
from ckpttool.formats.nanotron.layout.names import Grid
from ckpttool.formats.nanotron.layout.versions import NEW, VERSIONS
from ckpttool.formats.plan import Request, Setting, boolean, count, divisors, nearest, one_of, require_divisor

OPTIONS = ("tp", "pp", "dp", "zero_stage")
VERSION = Setting("version", one_of(*VERSIONS))
ROPE_INTERLEAVED = Setting("rope_interleaved", boolean)
VOCAB_SIZE = Setting("vocab_size", count)
VOCAB_MULTIPLE = Setting("make_vocab_size_divisible_by", count)
GLOBAL_BATCH = Setting("global_batch_size", count)
MICRO_BATCH = Setting("micro_batch_size", count)
SEQUENCE_LENGTH = Setting("sequence_length", count)
SETTINGS: tuple[Setting[Any], ...] = (
    VERSION,
    ROPE_INTERLEAVED,
    VOCAB_SIZE,
    VOCAB_MULTIPLE,
    GLOBAL_BATCH,
    MICRO_BATCH,
    SEQUENCE_LENGTH,
)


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


def padded_vocabulary(stored: int, real: int, multiple: int, tp: int, request: Request, notes: list[str]) -> int:
    """The rows that a job builds from a vocabulary of `real` tokens."""
    rows = padded_rows(real, multiple, tp)
    if rows == stored:
        return rows
    keeps = [n for n in divisors(stored // tp) if stored % (tp * n) == 0 and stored - tp * n < real <= stored]
    remedy = f"no padding keeps them at TP {tp}"
    if keeps:
        remedy = f"--set {VOCAB_MULTIPLE.key}={min(keeps, key=lambda n: abs(n - multiple))} keeps them"
    change = f"the job would have {rows} vocabulary rows, and {stored} were trained"
    if rows < stored and not request.allows_loss("vocab"):
        raise UsageError(f"{change}; {remedy}, and --allow-loss vocab cuts them")
    notes.append(f"{change}: {'the new ones are zero' if rows > stored else 'the last ones are cut'} ({remedy})")
    return rows


@dataclass(frozen=True)
class Batch:
    """In samples."""

    total: int
    micro: int


def batch_of(run_config: Mapping[str, Any] | None) -> Batch | None:
    paths = ("tokens.micro_batch_size", "tokens.batch_accumulation_per_replica", "parallelism.dp")
    micro, accumulation, dp = sizes = [setting(run_config, path) for path in paths]
    return Batch(micro * accumulation * dp, micro) if all(type(n) is int and n > 0 for n in sizes) else None


def batch_settings(old: Batch | None, grid: Grid, engine: Any, request: Request, notes: list[str]) -> Document:
    """The largest micro batch, up to the old one, that keeps the global batch."""
    total = request.get(GLOBAL_BATCH) or (old and old.total)
    if not total:
        notes.append("the source records no batch size: keep micro_batch_size x batch_accumulation_per_replica x dp")
        return {}
    if total % grid.dp:
        fitting = degrees_that_divide(total, grid.dp)
        cause = f"the global batch of {total} samples does not divide by DP {grid.dp}"
        raise UsageError(f"{cause}; use {fitting}, or choose another with --set {GLOBAL_BATCH.key}=N")
    if old and total != old.total:
        notes.append(f"the global batch goes from {old.total} to {total} samples; the schedule counts steps")
    share, fewest = total // grid.dp, grid.pp - 1 if engine == "1f1b" else 1
    micro = request.get(MICRO_BATCH)
    if micro and share % micro:
        raise UsageError(f"--set {MICRO_BATCH.key}={micro} does not divide the {share} samples of each DP rank")
    micro = micro or largest_micro_batch(share, old.micro if old else 1, fewest)
    if share // micro < fewest:
        notes.append(f"pp_engine 1f1b needs {fewest} micro batches and gets {share // micro}: use afab")
    return {"tokens.micro_batch_size": micro, "tokens.batch_accumulation_per_replica": share // micro}


def grid_settings(grid: Grid, run_config: Mapping[str, Any] | None) -> Document:
    settings: Document = {f"parallelism.{axis}": getattr(grid, axis) for axis in ("tp", "pp", "dp")}
    mode = str(setting(run_config, "parallelism.tp_mode")).upper()
    if grid.tp == 1 and mode == "REDUCE_SCATTER" and setting(run_config, "parallelism.tp") != 1:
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

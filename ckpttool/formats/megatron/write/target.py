"""Settles the job that will load the output: what the user set, then what `--like` shows, then what the source was."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron import FSDP, TORCH_DIST
from ckpttool.formats.megatron.buffers.resolve import likely_order
from ckpttool.formats.megatron.layout.grid import Grid, hybrid_stage_settings, stage_settings
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.optimizer import Layout
from ckpttool.formats.megatron.layout.parameters import HYBRID_PATTERN
from ckpttool.formats.megatron.layout.precision import AWARE, unusual
from ckpttool.formats.megatron.layout.settings import DEGREES, BatchSizes, Settings
from ckpttool.formats.megatron.layout.slots import Order
from ckpttool.formats.megatron.write.options import JobArguments, ReshardSettings, draft_for
from ckpttool.formats.megatron.write.precision import has_remainders, precision_arguments
from ckpttool.formats.megatron.write.target_grid import target_grid
from ckpttool.formats.megatron.write.vocabulary import target_vocabulary
from ckpttool.formats.plan import Request
from ckpttool.training.batch import split_batch
from ckpttool.training.vocabulary import MULTIPLE

_FROM_LIKE = ("ddp_num_buckets", *(key for key in JobArguments.keys_by_field() if not key.endswith("_parallel_size")))
_WRITTEN_LAYOUTS = (Layout.FULLY_RESHARDABLE, Layout.DP_RESHARDABLE, Layout.NON_DISTRIBUTED)
_FSDP_SWITCHES, _STRATEGY = ("use_megatron_fsdp", "use_custom_fsdp"), "data_parallel_sharding_strategy"


@dataclass(frozen=True)
class Target:
    grid: Grid
    layout: Layout | None
    """None without an optimizer."""
    remainders: bool
    order: Order
    version: float
    vocabulary_rows: int | None
    settings: Settings
    """All that are known of the new job."""


def choose_target(job: Job, draft: Draft[ReshardSettings]) -> Target:
    """Adds the arguments that the new job must be started with to the draft."""
    like, given = draft.like(Job, "Megatron"), draft.given.stated(JobArguments.keys_by_field())
    chosen = {name: like.settings[name] for name in _FROM_LIKE if name in like.settings} if like else {}
    chosen |= {"overlap_grad_reduce": True, "ddp_num_buckets": None} if "ddp_bucket_size" in given else {}
    chosen |= given | precision_arguments(job, like, draft)
    grid, is_fsdp = target_grid(job, draft.request, chosen), is_for_fsdp(job, draft)
    settings = {**job.settings, **chosen}
    remainders = not is_fsdp and has_remainders(job, like, draft, settings)
    is_whole = is_fsdp and job.optimizer
    layout = Layout.FULLY_RESHARDABLE if is_whole else _layout(job, like, draft, bool(settings.get(AWARE)), remainders)
    rows, multiple = target_vocabulary(job, grid.tp, chosen.get(MULTIPLE), draft)
    launch = _parallel_arguments(job, grid) | {name: value for name, value in chosen.items() if value is not None}
    launch |= {MULTIPLE: multiple} if multiple else {}
    batch = BatchSizes.of(settings)
    if (total := batch.global_batch_size) and (sizes := split_batch(draft, total, batch.micro_batch_size, grid.dp)):
        launch |= {"global_batch_size": total, "micro_batch_size": sizes[0]}
    if is_fsdp:
        launch |= _fsdp_arguments(job, like, draft)
    elif job.settings.get("ckpt_format", TORCH_DIST) != TORCH_DIST:
        launch |= {"ckpt_format": TORCH_DIST} | {name: False for name in _FSDP_SWITCHES if job.settings.get(name)}
    if job.settings.get("overlap_param_gather_with_optimizer_step"):
        launch["overlap_param_gather_with_optimizer_step"] = False
    if layout is not None and not (is_fsdp and job.fsdp):
        launch["use_distributed_optimizer"] = layout is not Layout.NON_DISTRIBUTED
    settings |= launch
    if layout is Layout.DP_RESHARDABLE:
        launch |= {name: settings[name] for name in ("overlap_grad_reduce", "ddp_bucket_size") if settings.get(name)}
    elif draft.given.parameter_order:
        draft.assume("no flat buffers are written, so the output suits every parameter_order")
    draft.launch |= launch
    order = _order(job, like, draft, settings, is_needed=layout is Layout.DP_RESHARDABLE)
    return Target(grid, layout, remainders, order, _version(like or job, draft, layout), rows, settings)


def is_for_fsdp(job: Job, draft: Draft[ReshardSettings]) -> bool:
    """A reshard keeps the source's format, and `--to megatron` means `torch_dist`."""
    if asked := draft.given.ckpt_format:
        return asked == FSDP
    like = draft.like(Job, "Megatron")
    return bool(like.fsdp if like else job.fsdp and draft.request.to is None)


def loads_as_saved(checkpoint: Checkpoint) -> bool:
    """Other layouts save remainders as float32, which Transformer Engine then refuses. Unread files may hold some."""
    job = checkpoint.native
    if not job.optimizer or job.fsdp or job.optimizer.layout is Layout.DP_RESHARDABLE:
        return True
    may_have = job.settings.get(AWARE) and job.settings.get("bf16") and not unusual(job.settings)
    return not (job.optimizer.remainders or may_have)


def loads_at(checkpoint: Checkpoint, request: Request) -> bool:
    """Says whether Megatron loads a checkpoint at another topology by itself.

    Only whole tensors suit any topology. Flat buffers depend on the buckets, whose default size goes with DP.
    """
    job = checkpoint.native
    is_whole = job.optimizer and job.optimizer.layout in (Layout.NON_DISTRIBUTED, Layout.FULLY_RESHARDABLE)
    is_by_rank = job.dataloaders or job.settings.get("data_parallel_random_init")
    if checkpoint.dialect != "torch_dist" or not is_whole or is_by_rank:
        return False
    target = choose_target(job, draft_for(request, ReshardSettings))
    return bool(
        target.vocabulary_rows == job.vocabulary_rows
        and target.settings.get(MULTIPLE) == job.settings.get(MULTIPLE)
        and (target.grid.ep > 1) == (job.grid.ep > 1)  # expert parallelism chains a second optimizer
    )


def _fsdp_arguments(job: Job, like: Job | None, draft: Draft[ReshardSettings]) -> dict[str, Any]:
    for key in draft.given.stated(["optimizer_format", "parameter_order"]):
        raise UsageError(f"--set {key} does not apply to {FSDP}, which has whole tensors under their names")
    if draft.given.store_param_remainders:
        raise UsageError(f"--set store_param_remainders does not apply to {FSDP}, which has whole masters")
    saved = next(
        (one.settings[_STRATEGY] for one in (like, job) if one and one.fsdp and _STRATEGY in one.settings), None
    )
    return {"ckpt_format": FSDP, _FSDP_SWITCHES[0]: True, _STRATEGY: saved or "optim_grads_params"}


def _layout(
    job: Job, like: Job | None, draft: Draft[ReshardSettings], is_aware: bool, remainders: bool
) -> Layout | None:
    """A job cannot switch to or from the distributed optimizer as it loads, so by default that stays as it is."""
    asked = draft.given.optimizer_format
    if job.optimizer is None:
        if asked:
            raise UsageError("--set optimizer_format does not apply to weights without optimizer state")
        return None
    if remainders:
        if asked not in (None, Layout.DP_RESHARDABLE):
            raise UsageError("the precision-aware optimizer loads its 16-bit remainders from dp_reshardable only")
        return Layout.DP_RESHARDABLE
    if is_aware and asked == Layout.NON_DISTRIBUTED.value:
        raise UsageError("the precision-aware optimizer is always distributed; leave out --set optimizer_format")
    # A job that expects remainders after all stops at whole tensors, and would load flat buffers without a word.
    if asked or is_aware:
        return Layout(asked or Layout.FULLY_RESHARDABLE)
    theirs = like.optimizer if like else None
    kept = _WRITTEN_LAYOUTS if theirs else (Layout.NON_DISTRIBUTED,)
    return saved if (saved := (theirs or job.optimizer).layout) in kept else Layout.FULLY_RESHARDABLE


def _version(job: Job, draft: Draft[ReshardSettings], layout: Layout | None) -> float:
    """Both releases load 3.0. Only the keys of flat buffers differ at 3.1, and those follow the job's own."""
    if asked := draft.given.checkpoint_version:
        return float(asked)
    return 3.1 if layout is Layout.DP_RESHARDABLE and job.common.get("checkpoint_version") == 3.1 else 3.0


def _order(job: Job, like: Job | None, draft: Draft[ReshardSettings], settings: Settings, is_needed: bool) -> Order:
    """Returns the order of parameters in flat buffers, and says so if nothing but the settings speaks for it."""
    given, likely = draft.given, likely_order(settings)
    seen = next((one.optimizer.order for one in (like, job) if one and one.optimizer and one.optimizer.order), None)
    order = seen or likely
    if given.transformer_impl or given.moe_grouped_gemm is not None:
        order = replace(order, experts=likely.experts)
    if asked := given.parameter_order or given.transformer_impl:
        return Order(asked != "local", order.experts, convolution_module=order.convolution_module)
    if is_needed and not seen:
        draft.assume(
            f"flat buffers are written in {order}, going by the job's arguments. A job with another order loads them "
            "scrambled, and without an error; see --set parameter_order and moe_grouped_gemm"
        )
    return order


def _parallel_arguments(job: Job, grid: Grid) -> dict[str, Any]:
    axes = ["tp", "pp", *(["cp"] if grid.cp > 1 else [])]
    arguments: dict[str, Any] = {DEGREES[axis]: getattr(grid, axis) for axis in axes + ["ep", "etp"] * job.has_experts}
    arguments["world_size"] = grid.world
    if job.has_experts and grid.tp > 1:
        arguments["sequence_parallel"] = True
    if grid.stages and job.settings.get(HYBRID_PATTERN):
        return arguments | hybrid_stage_settings(grid.stages, job.settings)
    if grid.stages:
        stages = stage_settings(grid.stages, grid.pp, job.settings.get("mtp_num_layers") or 0)
        if grid.stages == job.grid.stages and grid.pp == job.grid.pp and _are_text(job.settings, stages):
            stages = {name: job.settings.get(name) for name in stages}
        # What the old job used and the new one must not is listed too, as None or False.
        arguments |= {name: value for name, value in stages.items() if value or job.settings.get(name)}
    if grid.vpp != job.grid.vpp or grid.vpp > 1:
        by_count = grid.vpp > 1 and not arguments.get("pipeline_model_parallel_layout")
        arguments["num_virtual_stages_per_pipeline_rank"] = grid.vpp if by_count else None
        if job.settings.get("num_layers_per_virtual_pipeline_stage"):
            arguments["num_layers_per_virtual_pipeline_stage"] = None
    return arguments


def _are_text(settings: Settings, names: Mapping[str, Any]) -> bool:
    """Whether the job's own way to state its stages can be given on a command line."""
    values = [settings.get(name) for name in names]
    return any(values) and all(isinstance(value, str | int | None) for value in values)

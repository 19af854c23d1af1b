"""Derives the job that will resume a checkpoint from the job that saved it, and a request."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.inert import named
from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpttool.core.errors import OtherOptimizerError, UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.deepspeed.layout.experts import regroup
from ckpttool.formats.deepspeed.layout.job import Job, Layout, Wrapper
from ckpttool.formats.deepspeed.layout.optimizer_state import step_of
from ckpttool.formats.deepspeed.layout.splits import shard_name
from ckpttool.formats.deepspeed.write.autotp import with_tensor_parallelism
from ckpttool.formats.deepspeed.write.optimizer import stage3_cuts
from ckpttool.formats.deepspeed.write.rank_shards import by_name, holding
from ckpttool.formats.deepspeed.write.settings import ZeroDraft
from ckpttool.formats.deepspeed.write.stages import repartition
from ckpttool.formats.plan import require_divisor
from ckpttool.training.optimizers.factors import require_factors
from ckpttool.training.optimizers.registry import NO_SLOTS, shown_in

_SECTIONS = {"bf16": BFLOAT16, "fp16": FLOAT16}
_FIRST_SCALE = 2.0**16


def retarget(job: Job, tensors: Mapping[str, Tensor], draft: ZeroDraft, config: Mapping[str, Any]) -> Job:
    """`config` is the model's, in the words of transformers, as far as it is known."""
    weights = {tensor.name: tensor for tensor in tensors.values() if tensor.role == Role.MODEL}
    dtypes = {tensor.dtype for tensor in weights.values() if tensor.kind is Kind.TRAINED}
    source = job.layout
    layout = _layout(job, draft, dtypes)
    _refuse_impossible(job, layout)
    _check_whole_state(job, tensors, layout, draft)
    draft.assumptions += _idle_settings(job, layout, draft)
    if layout.stage == 3:
        _check_sub_group_size(job, tensors, layout, draft)
    elif layout.wrapper is Wrapper.ZERO and not job.config and draft.given.round_robin_gradients is None:
        taken = str(layout.round_robin).lower()
        draft.assume(f"ds_config was saved as a path; round_robin_gradients is taken as {taken}")

    if layout.tp != source.tp or (layout.tp > 1 and draft.given.vocab_parallel_embedding is not None):
        job = with_tensor_parallelism(job, weights, layout.tp, draft, config)
    if job.consumed_samples and job.counts_per_sample == source.tp:
        # The job adds to this count, so it must be in the new job's units.
        counts = universal_tp(job, draft) if layout.universal else layout.tp
        job = replace(job, engine={**job.engine, "global_samples": job.consumed_samples * counts})
        if layout.universal and counts == 1 and job.pipeline is None:
            draft.assume("the job has no AutoTP, which counts a sample on each of its ranks; --tp N changes that")
    if job.pipeline and (layout.pp != source.pp or draft.request.pp_layout or draft.given.partition_method):
        sizes = {name: _shard_size(job, weights, name) for name in job.scalars}
        job = replace(job, pipeline=repartition(job.pipeline, job.groups, sizes, layout.pp, draft))
    if job.pipeline:
        draft.launch["num_stages"] = layout.pp
    if job.experts:
        job = _with_expert_parallelism(job, weights, layout, draft)
        draft.launch["ep_size"] = job.ep
    elif draft.request.ep not in (None, 1):
        raise UsageError("--ep does not apply: the model has no deepspeed.moe layers")
    if layout.universal:
        draft.assumptions += _universal_defects(job, weights)
    if FLOAT16 in dtypes and source.wrapper.is_sharded != layout.wrapper.is_sharded:
        draft.assume(
            "both jobs scale their loss alike; in fp16 at stage 0, DeepSpeed 0.20.3 does not scale it before "
            "backward, so its moments are smaller by the loss scale"
        )
    if source.stage == 3 and source.dp > 1 and any(tensor.kind is Kind.BUFFER for tensor in weights.values()):
        draft.assume("every rank gets the buffers of rank 0")

    clients = [
        job.clients[stage * source.pp // layout.pp * source.tp + tp_rank % source.tp]
        for stage in range(layout.pp)
        for tp_rank in range(layout.tp)
    ]
    job = _for_wrapper(replace(job, layout=layout, clients=clients), draft)
    draft.assume(*_deadlocks(job, tensors))
    return job


def universal_tp(job: Job, draft: ZeroDraft) -> int:
    """Returns the AutoTP size of the job that loads a universal checkpoint. Only its counts depend on that."""
    return 1 if job.pipeline or job.splits is None else draft.request.tp or 1


def with_precision(job: Job, dtype: DType, loss_scale: float | None, draft: ZeroDraft) -> Job:
    """Gives the job this dtype and its loss scaler. The loader installs a saved scaler, settings and all."""
    if dtype not in (*_SECTIONS.values(), FLOAT32):
        raise UnsupportedError(f"DeepSpeed does not train {dtype} weights")
    if job.config:
        config = {key: value for key, value in job.config.items() if _SECTIONS.get(key, dtype) is dtype}
        config |= {key: {**config.get(key, {}), "enabled": True} for key, of in _SECTIONS.items() if of is dtype}
        job = replace(job, engine={**job.engine, "ds_config": config})
    if dtype is not FLOAT16:
        return replace(job, scaling={})
    if job.scaling and loss_scale is not None:
        return job
    if static := job.settings.fp16.loss_scale:
        return replace(job, scaling={"cur_scale": static, "dynamic": False})
    window, step = job.settings.fp16.loss_scale_window, job.engine["global_steps"]
    scale = loss_scale or _FIRST_SCALE
    draft.assume(f"the loss scale is dynamic, from {scale:g}, with a window of {window} steps")
    scaling = {"cur_scale": scale, "dynamic": True, "cur_iter": step, "last_overflow_iter": step - 1}
    return replace(job, scaling={**scaling, "scale_factor": 2.0, "scale_window": window})


def _shard_size(job: Job, weights: Mapping[str, Tensor], name: str) -> int:
    if job.splits is None:
        return weights[shard_name(name, 0)].array.size
    how, size = job.splits.get(name), weights[name].array.size
    return size // how.length * how.widths[0] if how else size


def _layout(job: Job, draft: ZeroDraft, dtypes: set[DType]) -> Layout:
    source, request, like = job.layout, draft.request, draft.like(Job, "DeepSpeed")
    stage = source.stage if request.zero_stage is None else request.zero_stage
    if stage not in range(4):
        raise UsageError(f"--zero-stage {stage}: DeepSpeed has the stages 0 to 3")
    pp = request.pp or (len(request.pp_layout) if request.pp_layout else source.pp)
    if request.pp_layout and len(request.pp_layout) != pp:
        raise UsageError(f"--pp-layout has {len(request.pp_layout)} stages, and --pp is {pp}")
    dp = request.dp or source.dp
    if draft.given.universal:
        # It holds whole tensors and loads at any layout; the model files beside them need only be of one.
        return Layout(min(max(stage, 1), 2), dp, Wrapper.ZERO, universal=True)
    return Layout(
        stage,
        dp,
        _wrapper(job, stage, draft, dtypes),
        request.tp or source.tp,
        pp,
        draft.settle("round_robin_gradients", like=like and like.layout.round_robin, source=source.round_robin),
        draft.settle("parameter_alignment", like=like and like.layout.aligned, source=source.aligned),
        draft.settle("sub_group_size", source=(like or job).layout.sub_group_size),
    )


def _wrapper(job: Job, stage: int, draft: ZeroDraft, dtypes: set[DType]) -> Wrapper:
    """The one that the engine chooses from the stage, the dtypes and the optimizer's class."""
    saved, bf16, fused = job.layout, draft.given.bf16_optimizer, draft.given.fused_adam
    if bf16 and (stage != 1 or dtypes != {BFLOAT16}):
        raise UsageError("BF16_Optimizer needs bf16 weights and --zero-stage 1")
    if stage == 3:
        return Wrapper.STAGE3
    if stage == saved.stage and bf16 is None and fused is None and draft.request.dtype is None:
        return saved.wrapper
    if stage == 0:
        is_fused = draft.settle("fused_adam", source=any(_is_fused_adam(group.settings) for group in job.groups))
        return Wrapper.PLAIN if dtypes <= {FLOAT32} else Wrapper.FUSED if is_fused else Wrapper.UNFUSED
    if bf16 is None and stage == 1 and dtypes == {BFLOAT16}:
        offloads = job.settings.zero_optimization.offload_optimizer.get("device", "none") != "none"
        accumulates = job.settings.data_types.get("grad_accum_dtype") == "fp32" and not offloads
        bf16 = saved.wrapper is Wrapper.BF16 or accumulates
    return Wrapper.BF16 if bf16 else Wrapper.ELASTIC if saved.wrapper is Wrapper.ELASTIC else Wrapper.ZERO


def _is_fused_adam(group: Mapping[str, Any]) -> bool:
    return "bias_correction" in group and "maximize" not in group  # only torch's optimizers have the second


def _refuse_impossible(job: Job, layout: Layout) -> None:
    saved = job.layout
    if job.pipeline and layout.stage > 1 and not layout.universal:
        raise UsageError(
            f"a PipelineModule cannot run at ZeRO stage {layout.stage}; use --zero-stage 0 or 1, "
            "or leave the pipeline with --pp 1 --set pipeline=false"
        )
    if job.pipeline is None and layout.pp > 1:
        raise UsageError(f"PP {layout.pp} needs a PipelineModule, and the job is to have a plain module")
    if job.pipeline and layout.stage == 0 and any(job.scalars) and job.is_recent and job.settings.bf16.enabled:
        raise UsageError("DeepSpeed cannot resume a bf16 pipeline at stage 0; use --zero-stage 1")
    if job.experts and (layout.stage == 3 or layout.universal):
        raise UsageError("deepspeed.moe loads neither at stage 3 nor from the universal layout; use stage 0, 1 or 2")
    if saved.wrapper is Wrapper.ELASTIC and layout.wrapper is not Wrapper.ELASTIC:
        raise UnsupportedError("elastic_checkpoint saves no hyperparameters, and only stages 1 and 2 load without them")
    if not job.groups and (layout.universal or (layout.stage == 3) != (saved.stage == 3)):
        raise UnsupportedError("without optimizer state, neither stage 3 nor the universal layout has any weights")


def _check_whole_state(job: Job, tensors: Mapping[str, Tensor], layout: Layout, draft: ZeroDraft) -> None:
    """State that is not one value for each element needs an optimizer that sees each weight whole."""
    is_whole, named = not layout.wrapper.is_flat and layout.tp * layout.pp == 1, by_name(tensors)
    if not is_whole and (unknown := [name for name, own in job.scalars.items() if holds_tensors(own)]):
        kinds = some_of(key for key, value in job.scalars[unknown[0]].items() if holds_tensors(value))
        raise OtherOptimizerError(
            f"the optimizer is not understood, so its {kinds} for {some_of(unknown, 2)} can follow only to stage 0, "
            "without TP, PP or a fused optimizer; convert --weights-only takes the weights without it"
        )
    shown = {
        name: t for group in job.groups if (t := shown_in(group.settings)) and t.slots_vary for name in group.names
    }
    for name, table in shown.items():
        if name in named:
            slots = {role: tensor.shape for role, tensor in named[name].items() if role not in NO_SLOTS}
            weight = named[name][Role.MODEL].shape
            require_factors(table, name, weight, slots, layout.wrapper.is_flat)
            require_factors(table, name, weight, slots, not is_whole)
    if any(table.is_factored for table in shown.values()) and not is_whole and layout != job.layout:
        draft.assume("Adafactor clips and scales the update of each partition as a whole, so the next steps differ")


def _idle_settings(job: Job, layout: Layout, draft: ZeroDraft) -> list[str]:
    """They are not refused, since a launch script passes the same settings whatever the topology."""
    needs: dict[str, tuple[object, tuple[str, ...]]] = {
        "stage 3": (layout.stage == 3 or layout.universal, ("sub_group_size",)),
        "stage 1 or 2": (layout.stage in (1, 2), ("round_robin_gradients", "parameter_alignment")),
        "tensor parallelism": (layout.tp > 1, ("num_key_value_heads", "vocab_parallel_embedding")),
        "a PipelineModule": (job.pipeline, ("partition_method", "pipeline_layers")),
        "deepspeed.moe layers": (job.experts, ("max_group_size",)),
    }
    return [
        f"--set {key} was not needed: it applies only to a job with {what}"
        for what, (is_met, own) in needs.items()
        for key in own
        if not is_met and getattr(draft.given, key)
    ]


def _check_sub_group_size(job: Job, tensors: Mapping[str, Tensor], layout: Layout, draft: ZeroDraft) -> None:
    """A size that was not asked for has to explain the sub-groups that the source has."""
    if draft.given.sub_group_size is not None or draft.request.like:
        return
    if job.sub_groups and stage3_cuts(holding(job, by_name(tensors), 0)) != job.sub_groups:
        raise UsageError("the sub-groups show that the job sets sub_group_size; give it with --set sub_group_size=N")
    if not job.config and layout.sub_group_size is None:
        draft.assume("ds_config was saved as a path; sub_group_size is taken as its default")


def _deadlocks(job: Job, tensors: Mapping[str, Tensor]) -> list[str]:
    """Each flat tensor's gradient norm is a collective, so ranks with different numbers of them wait for ever."""
    layout = job.layout
    if layout.tp * layout.pp == 1 or layout.wrapper not in (Wrapper.STAGE3, Wrapper.ZERO, Wrapper.UNFUSED):
        return []
    whole = by_name(tensors)
    ranks = (holding(job, whole, mp) for mp in range(layout.tp * layout.pp))
    counts = {sum(map(len, stage3_cuts(held))) if layout.stage == 3 else len(held.groups) for held in ranks}
    what = "sub-groups; try another sub_group_size" if layout.stage == 3 else "parameter groups; try other stages"
    return [f"DeepSpeed 0.20.3 hangs when ranks have {min(counts)} to {max(counts)} {what}"] if len(counts) > 1 else []


def _with_expert_parallelism(job: Job, weights: Mapping[str, Tensor], layout: Layout, draft: ZeroDraft) -> Job:
    assert job.experts is not None
    ep, limit = draft.request.ep or job.ep, draft.given.max_group_size
    if ep != job.ep or limit:
        counts = {f"experts of {layer}": count for layer, count in job.experts.counts.items()}
        require_divisor("EP", ep, counts | {"data-parallel ranks": layout.dp})
        prefix = shard_name("", 0) if job.splits is None else ""
        names = [name.removeprefix(prefix) for name in weights if name.startswith(prefix)]
        sizes = {name: _shard_size(job, weights, name) for name in names}
        job = replace(job, groups=regroup(job.groups, job.experts, sizes, ep, limit))
    if layout.dp % ep:
        below = layout.dp // ep * ep
        fitting = f"{below} or " * bool(below) + str(below + ep)
        raise UsageError(f"DP {layout.dp} does not divide by EP {ep}; use DP {fitting}, or set --ep")
    return job


def _universal_defects(job: Job, weights: Mapping[str, Tensor]) -> list[str]:
    defects = []
    if frozen := [name for name, tensor in weights.items() if tensor.kind is Kind.FROZEN]:
        defects.append(f"the job restores its frozen parameters itself, as a universal load skips {some_of(frozen)}")
    if len(job.groups) > 1 and job.pipeline is None:
        defects.append("the job runs below stage 3, whose universal loader gives every group the first one's settings")
    return defects


def _for_wrapper(job: Job, draft: ZeroDraft) -> Job:
    """Add what the new wrapper and optimizer read, and the old ones did not save."""
    state, scaling = dict(job.wrapper_state), dict(job.scaling)
    clipping = draft.settle("gradient_clipping", source=state.get("clip_grad"), default=job.settings.gradient_clipping)
    if clipping is not None:
        state["clip_grad"] = clipping
    elif job.layout.wrapper is Wrapper.FUSED:
        raise UsageError("FP16_Optimizer takes its clipping from the checkpoint; use --set gradient_clipping=X")
    if scaling.get("dynamic") and job.layout.wrapper.is_sharded:
        fp16 = job.settings.fp16
        unsaved_at_stage0 = {
            "min_scale": fp16.min_loss_scale,
            "delayed_shift": fp16.hysteresis,
            "cur_hysteresis": fp16.hysteresis,
            "consecutive_hysteresis": fp16.consecutive_hysteresis,
            "raise_error_at_min_scale": True,
            "dtype": named("torch", "float16"),
        }
        scaling = unsaved_at_stage0 | scaling
    elif job.layout.wrapper.is_sharded:
        scaling.pop("cur_iter", None)
    job = replace(job, wrapper_state=state, scaling=scaling)
    if not draft.given.fused_adam:
        return job
    # FusedAdam needs one more setting, and counts in Python numbers. torch's Adam loads either form.
    added = {"bias_correction": True}
    groups = (replace(group, settings=added | other_entries(group.settings, ["maximize"])) for group in job.groups)
    scalars = {n: {**own, "step": int(step_of(own, {}))} if "step" in own else own for n, own in job.scalars.items()}
    return replace(job, groups=tuple(groups), scalars=scalars)

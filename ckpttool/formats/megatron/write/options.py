"""The writer's `--set` keys. All but the first three are Megatron's own arguments."""

from __future__ import annotations

from typing import Any

from ckpttool.formats.megatron.layout.optimizer import Layout
from ckpttool.formats.plan import Setting, boolean, count, one_of

WRITTEN_LAYOUTS = (Layout.FULLY_RESHARDABLE, Layout.DP_RESHARDABLE, Layout.NON_DISTRIBUTED)
_implementation = one_of("local", "transformer_engine")

DEGREES = ("tp", "pp", "dp", "ep", "vpp", "pp_layout")
OPTIMIZER_FORMAT = Setting("optimizer_format", one_of(*(layout.value for layout in WRITTEN_LAYOUTS)))
PARAMETER_ORDER = Setting("parameter_order", _implementation)
CHECKPOINT_VERSION = Setting("checkpoint_version", one_of("3.0", "3.1"))
ARGUMENTS: tuple[Setting[Any], ...] = (
    Setting("transformer_impl", _implementation),
    Setting("moe_grouped_gemm", boolean),
    Setting("overlap_grad_reduce", boolean),
    Setting("ddp_bucket_size", count),
    Setting("accumulate_allreduce_grads_in_fp32", boolean),
    Setting("make_vocab_size_divisible_by", count),
    Setting("expert_tensor_parallel_size", count),
    Setting("context_parallel_size", count),
    Setting("micro_batch_size", count),
)
_moment_dtype = one_of("fp32", "fp16", "bf16", "fp8")
PRECISION_AWARE = Setting("use_precision_aware_optimizer", boolean)
PRECISION: tuple[Setting[Any], ...] = (
    PRECISION_AWARE,
    Setting("exp_avg_dtype", _moment_dtype),
    Setting("exp_avg_sq_dtype", _moment_dtype),
)
VOCAB_SIZE = Setting("vocab_size", count)
ALL: tuple[Setting[Any], ...] = (
    OPTIMIZER_FORMAT,
    PARAMETER_ORDER,
    CHECKPOINT_VERSION,
    VOCAB_SIZE,
    *ARGUMENTS,
    *PRECISION,
)

"""Declares the writer's `--set` keys. Most are Megatron's own arguments."""

from __future__ import annotations

from dataclasses import replace
from typing import Literal, TypeVar

import msgspec

from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron import FSDP
from ckpttool.formats.megatron.read.from_fsdp import as_torch_dist, in_job_precision
from ckpttool.formats.plan import Request
from ckpttool.training.optimizers.builtin import ADAM
from ckpttool.training.settings import Count, Settings

DEGREES = ("tp", "pp", "dp", "ep", "vpp", "pp_layout")
MOMENT_DTYPES = ADAM.frameworks["megatron"].dtype_options
_Layers = Literal["local", "transformer_engine"]
_MomentDtype = Literal["fp32", "fp16", "bf16", "fp8"]


class JobArguments(Settings, frozen=True):
    """These go into the stored arguments as they are."""

    transformer_impl: _Layers | None = None
    moe_grouped_gemm: bool | None = None
    overlap_grad_reduce: bool | None = None
    ddp_bucket_size: Count | None = None
    accumulate_allreduce_grads_in_fp32: bool | None = None
    make_vocab_size_divisible_by: Count | None = None
    expert_tensor_parallel_size: Count | None = None
    context_parallel_size: Count | None = None
    micro_batch_size: Count | None = None


class ReshardSettings(JobArguments, frozen=True):
    ckpt_format: Literal["torch_dist", "fsdp_dtensor"] | None = None
    optimizer_format: Literal["fully_reshardable", "dp_reshardable", "non_distributed"] | None = None
    parameter_order: _Layers | None = None
    checkpoint_version: Literal["3.0", "3.1"] | None = None
    vocab_size: Count | None = None
    use_precision_aware_optimizer: bool | None = None
    first_moment_dtype: _MomentDtype | None = msgspec.field(default=None, name=MOMENT_DTYPES[0])
    second_moment_dtype: _MomentDtype | None = msgspec.field(default=None, name=MOMENT_DTYPES[1])
    store_param_remainders: bool | None = None


class StartSettings(ReshardSettings, frozen=True):
    """A model from another framework takes these as well."""

    tokenizer_type: str | None = None
    add_position_embedding: bool | None = None


class ConvertSettings(StartSettings, frozen=True):
    """A run that goes on with its optimizer state takes these as well."""

    params_dtype: Literal["bf16", "fp16", "fp32"] | None = None
    global_batch_size: Count | None = None
    peak_lr: float | None = msgspec.field(default=None, name="lr")
    min_lr: float | None = None
    decay: Literal["constant", "linear", "cosine"] | None = msgspec.field(default=None, name="lr_decay_style")
    warmup_steps: int | None = msgspec.field(default=None, name="lr_warmup_iters")
    total_steps: Count | None = msgspec.field(default=None, name="lr_decay_iters")
    weight_decay: float | None = None


S = TypeVar("S", bound=ReshardSettings)


def draft_for(request: Request, settings: type[S]) -> Draft[S]:
    """Starts a plan, and refuses the options that Megatron has no use for."""
    if request.like and request.like.dialect == FSDP:
        request = replace(request, like=in_job_precision(as_torch_dist(request.like)))
    return Draft.of(request, "Megatron", "megatron", DEGREES, settings)

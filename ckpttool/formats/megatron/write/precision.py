"""Settles whether the new job's optimizer is precision-aware, and whether it keeps its masters as remainders.

Megatron casts what it finds in a flat buffer to the type that it expects. So a job that is wrong about remainders
loads ruined masters, and says nothing.
"""

from __future__ import annotations

from typing import Any

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, DType
from ckpttool.core.errors import UsageError
from ckpttool.formats.draft import Draft
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.precision import (
    AWARE,
    FOR_REMAINDERS,
    MASTER_DTYPE,
    OFFLOAD,
    REMAINDERS,
    as_word,
    unusual,
)
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.write.options import MOMENT_DTYPES, ReshardSettings
from ckpttool.training.optimizers.builtin import ADAM

_KEYS = (AWARE, *MOMENT_DTYPES, REMAINDERS)
_PLAIN_ADAM = {MASTER_DTYPE: "fp32", "main_grads_dtype": "fp32", OFFLOAD: False}
"""Megatron refuses other values in any other optimizer, as it does narrow moments."""
_WIDE_GRADIENTS = "accumulate_allreduce_grads_in_fp32"


def precision_arguments(job: Job, like: Job | None, draft: Draft[ReshardSettings]) -> dict[str, Any]:
    """The moments keep their stored type whatever these say, since the job narrows them as it loads."""
    given = draft.given.stated(_KEYS)
    if not job.optimizer:
        for key in sorted(given):
            raise UsageError(f"--set {key} does not apply to weights without optimizer state")
        return {}
    model = _model_job(job, like)
    if not given.get(AWARE, _is_aware(model)):
        for key in (key for key, value in given.items() if value not in (False, "fp32")):
            raise UsageError(f"--set {key} needs --set {AWARE}=true")
        if not job.settings.get(AWARE):
            return {}
        resets = {name: _PLAIN_ADAM[name] for name in unusual(job.settings, _PLAIN_ADAM)}
        return {AWARE: False} | dict.fromkeys(MOMENT_DTYPES, "fp32") | resets
    if model is job and not given:
        return {}
    if (name := job.settings.get("optimizer")) not in (None, ADAM.frameworks["megatron"].name):
        raise UsageError(f"Megatron's precision-aware optimizer is Adam alone, and this run's is {name}")
    arguments: dict[str, Any] = {AWARE: True}
    if model is like:
        arguments |= {key: as_word(like.settings[key]) for key in MOMENT_DTYPES if key in like.settings}
        arguments |= {key: FOR_REMAINDERS[key] for key in unusual(job.settings)} | unusual(like.settings)
    if _has(job, FLOAT16) and not _is_aware(model) and draft.given.accumulate_allreduce_grads_in_fp32 is None:
        arguments[_WIDE_GRADIENTS] = True  # it cannot clip gradients of fp16
    return arguments | given


def has_remainders(job: Job, like: Job | None, draft: Draft[ReshardSettings], settings: Settings) -> bool:
    """Says whether the new job, with these `settings`, keeps its masters as the 16 bits that its bf16 weights lack."""
    model, given = _model_job(job, like), draft.given
    is_aware = _is_aware(model) if given.use_precision_aware_optimizer is None else given.use_precision_aware_optimizer
    if not (job.optimizer and is_aware) or given.store_param_remainders is False:
        return False
    against = [f"{name}={value}" for name, value in unusual(settings).items()]
    against += [] if _has(job, BFLOAT16) else ["weights that are not bfloat16"]
    if given.store_param_remainders:
        for reason in against:
            raise UsageError(f"a job with {reason} keeps no remainders; leave out --set {REMAINDERS}")
        return True
    # The files are believed first, since no setting shows a Transformer Engine from before 2.1.
    if model.optimizer and _is_aware(model) and _has(model, BFLOAT16) and not model.fsdp:
        if model.optimizer.remainders and not _has(job, BFLOAT16):
            raise UsageError("--like keeps its masters as remainders of bf16 weights; convert with --dtype bfloat16")
        return model.optimizer.remainders
    if not against:
        draft.assume(
            "the job keeps its masters as 16-bit remainders, as Megatron-LM does by default. One with an fp8_recipe "
            "other than delayed (Megatron Bridge's default), with optimizer_cpu_offload or with fp16 masters loads "
            f"them ruined, and without an error; for such a job, --set {REMAINDERS}=false"
        )
    return not against


def _model_job(job: Job, like: Job | None) -> Job:
    """Returns the job whose optimizer the new one takes after."""
    return like if like and (like.optimizer or like.settings.get(AWARE)) else job


def _is_aware(job: Job) -> bool:
    return bool(job.settings.get(AWARE) or (job.optimizer and job.optimizer.remainders))


def _has(job: Job, dtype: DType) -> bool:
    return any(parameter.dtype is dtype for parameter in job.parameters.values())

"""The job's dtype, and the loss scaler that goes with it. The loader installs a saved scaler, settings and all."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.inert import named
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.deepspeed.config import Precision
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.formats.deepspeed.write.settings import ZeroDraft

_SECTIONS = {"bf16": BFLOAT16, "fp16": FLOAT16}
_FIRST_SCALE = 2.0**16


def with_precision(job: Job, dtype: DType, loss_scale: float | None, draft: ZeroDraft) -> Job:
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


def scaler_defaults(fp16: Precision) -> dict[str, Any]:
    """The attributes of a `DynamicLossScaler` that stage 0 does not save."""
    return {
        "min_scale": fp16.min_loss_scale,
        "delayed_shift": fp16.hysteresis,
        "cur_hysteresis": fp16.hysteresis,
        "consecutive_hysteresis": fp16.consecutive_hysteresis,
        "raise_error_at_min_scale": True,
        "dtype": named("torch", "float16"),
    }

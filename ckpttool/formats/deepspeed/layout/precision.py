"""The job's dtype, and the loss scaler that goes with it. The loader installs a saved scaler, settings and all."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.inert import named
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.deepspeed.layout.job import Job, configured

_SECTIONS = {"bf16": BFLOAT16, "fp16": FLOAT16}
_FIRST_SCALE, _WINDOW, _HYSTERESIS = 2.0**16, 1000, 2


def configured_dtype(config: Any) -> DType:
    return next((dtype for key, dtype in _SECTIONS.items() if configured(config, key, "enabled")), FLOAT32)


def with_precision(job: Job, dtype: DType, loss_scale: float | None, assume: list[str]) -> Job:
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
    if static := configured(job.config, "fp16", "loss_scale"):
        return replace(job, scaling={"cur_scale": static, "dynamic": False})
    window, step = configured(job.config, "fp16", "loss_scale_window") or _WINDOW, job.engine["global_steps"]
    scaling = {
        "cur_scale": loss_scale or _FIRST_SCALE,
        "dynamic": True,
        "cur_iter": step,
        "last_overflow_iter": step - 1,
    }
    assume.append(f"the loss scale is dynamic, from {scaling['cur_scale']:g}, with a window of {window} steps")
    return replace(job, scaling={**scaling, "scale_factor": 2.0, "scale_window": window})


def scaler_defaults(config: Mapping[str, Any]) -> dict[str, Any]:
    """The attributes of a `DynamicLossScaler` that stage 0 does not save."""
    given = {key: value for key in config.get("fp16") or () if (value := configured(config, "fp16", key)) is not None}
    return {
        "min_scale": given.get("min_loss_scale", 1),
        "delayed_shift": given.get("hysteresis", _HYSTERESIS),
        "cur_hysteresis": given.get("hysteresis", _HYSTERESIS),
        "consecutive_hysteresis": given.get("consecutive_hysteresis", False),
        "raise_error_at_min_scale": True,
        "dtype": named("torch", "float16"),
    }

"""The settings with which the new job has to be started, and the `ds_config` that it would have saved."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.formats.deepspeed.layout.job import DEFAULT_SUB_GROUP_SIZE, Job, Wrapper

MICRO, ACCUMULATION, TOTAL = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
AUTOTP = "tensor_parallel.autotp_size"


def layout_settings(job: Job) -> dict[str, Any]:
    """By their paths in `ds_config`. These decide where each element lies, and DeepSpeed loads by position."""
    layout = job.layout
    found: dict[str, Any] = {"zero_optimization.stage": layout.stage}
    if layout.stage == 3:
        found["zero_optimization.sub_group_size"] = layout.sub_group_size or DEFAULT_SUB_GROUP_SIZE
    elif layout.wrapper is Wrapper.BF16:
        found["data_types.grad_accum_dtype"] = "fp32"
    elif layout.stage:
        found["zero_optimization.round_robin_gradients"] = layout.round_robin
        found["zero_optimization.parameter_alignment"] = layout.aligned
    if layout.tp > 1 and job.pipeline is None and job.splits is not None:
        found[AUTOTP] = layout.tp
    return found


def saved_config(job: Job, batch: Mapping[str, int]) -> dict[str, Any]:
    """The source's, with what the new layout changes. A later reshard starts from it."""
    layout = job.layout
    config = {key: dict(value) if isinstance(value, Mapping) else value for key, value in job.config.items()}
    config.update(batch)
    defaults = {"sub_group_size": DEFAULT_SUB_GROUP_SIZE, "round_robin_gradients": False, "parameter_alignment": False}
    for path, value in layout_settings(job).items():
        section, key = path.split(".")
        if key in config.get(section, {}) or value != defaults.get(key):
            config.setdefault(section, {})[key] = value
    if layout.tp == 1:
        config.pop("tensor_parallel", None)
    if layout.wrapper in (Wrapper.UNFUSED, Wrapper.FUSED) or (layout.wrapper, layout.stage) == (Wrapper.ZERO, 1):
        offloads = job.settings.zero_optimization.offload_optimizer and layout.stage
        if not offloads and job.settings.bf16.enabled:
            config.get("data_types", {}).pop("grad_accum_dtype", None)  # it would select BF16_Optimizer
    if TOTAL in config and batch:
        counted = layout.tp if "tensor_parallel" in config else 1
        config[TOTAL] = batch[MICRO] * batch[ACCUMULATION] * layout.dp * counted
    return config

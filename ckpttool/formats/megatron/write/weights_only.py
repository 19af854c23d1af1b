"""The job that is left of a Megatron source after `--weights-only` and `--dtype`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.inert import instance, named
from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT16
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.formats.megatron.layout.job import Job, arguments
from ckpttool.formats.megatron.layout.training_state import SAMPLE_COUNTERS

_SCHEDULERS = ("opt_param_scheduler", "lr_scheduler", "lr_schedulers", "optimizer_states")


def remaining_job(source: Checkpoint) -> tuple[Job, dict[str, Any]]:
    """With the arguments that the new job needs on that account."""
    job: Job = source.native
    launch: dict[str, Any] = {}
    if job.optimizer and Part.OPTIMIZER not in source.parts:
        common = {key: value for key, value in job.common.items() if key not in _SCHEDULERS}
        job = replace(job, common=common, optimizer=None, rng={}, train_state=None, dataloaders={})
        job = _with_arguments(job, {name: v for name, v in arguments(common).items() if name not in SAMPLE_COUNTERS})
    if job.optimizer is None:
        launch["finetune"] = True

    dtypes = {name: weight.dtype for name, weight in source.role(Role.MODEL).items()}
    for dtype in {dtype for name, dtype in dtypes.items() if dtype is not job.parameters[name].dtype}:
        if job.optimizer and job.optimizer.remainders:
            raise UsageError("--dtype does not apply to masters that are stored as remainders of bf16 weights")
        launch |= {"bf16": dtype is BFLOAT16, "fp16": dtype is FLOAT16}
        precision = {name: launch[name] for name in ("bf16", "fp16")}
        parameters = {name: replace(parameter, dtype=dtypes[name]) for name, parameter in job.parameters.items()}
        job = replace(job, parameters=parameters, settings={**job.settings, **precision})
        job = _with_arguments(job, arguments(job.common) | precision | {"params_dtype": named("torch", dtype.name)})
    return job, launch


def _with_arguments(job: Job, args: Mapping[str, Any]) -> Job:
    if "args" not in job.common:
        return job
    return replace(job, common={**job.common, "args": instance("argparse", "Namespace", dict(args))})

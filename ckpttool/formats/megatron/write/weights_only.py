"""Updates Megatron's saved arguments when the optimizer is dropped or the weights are cast."""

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
from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.megatron.layout.job import Job, arguments
from ckpttool.formats.megatron.layout.training_state import SAMPLE_COUNTERS, SCHEDULERS


def job_to_write(source: Checkpoint, launch: dict[str, Any]) -> Job:
    """Applies `--weights-only` and `--dtype` to the job, and adds the arguments that they call for to `launch`."""
    job: Job = source.native
    if job.optimizer and Part.OPTIMIZER not in source.parts:
        common = other_entries(job.common, (*SCHEDULERS, "optimizer_states"))
        job = replace(job, common=common, optimizer=None, rng={}, train_state=None, dataloaders={})
        job = _with_arguments(job, other_entries(arguments(common), SAMPLE_COUNTERS))
    if job.optimizer is None:
        launch["finetune"] = True

    dtypes = {name: weight.dtype for name, weight in source.role(Role.MODEL).items()}
    for dtype in {dtype for name, dtype in dtypes.items() if dtype is not job.parameters[name].dtype}:
        if job.optimizer and job.optimizer.remainders:
            raise UsageError("--dtype does not apply to masters that are stored as remainders of bf16 weights")
        launch |= (precision := {"bf16": dtype is BFLOAT16, "fp16": dtype is FLOAT16})
        parameters = {name: replace(parameter, dtype=dtypes[name]) for name, parameter in job.parameters.items()}
        job = replace(job, parameters=parameters, settings={**job.settings, **precision})
        job = _with_arguments(job, arguments(job.common) | precision | {"params_dtype": named("torch", dtype.name)})
    return job


def _with_arguments(job: Job, args: Mapping[str, Any]) -> Job:
    if "args" not in job.common:
        return job
    return replace(job, common={**job.common, "args": instance("argparse", "Namespace", dict(args))})

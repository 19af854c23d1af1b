"""Gives counters and settings in the neutral form, and checks that the files that repeat them agree."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import TrainingState
from ckpttool.engine.fetch import fetch
from ckpttool.formats.megatron import RUN_CONFIG, STEP_FOLDER, TRAIN_STATE
from ckpttool.formats.megatron.layout.job import SCHEDULERS, Job, arguments
from ckpttool.formats.megatron.layout.optimizer import loss_scale, state_of
from ckpttool.formats.megatron.layout.settings import model_config
from ckpttool.storage.files import Folder

_LARGEST_LISTED = 1024
# Entries of the common dict that have a place of their own, or that describe the storage.
_OF_STORAGE = ("args", "checkpoint_version", "content_metadata", "rerun_state_machine")
_ACCOUNTED_FOR = (*_OF_STORAGE, *SCHEDULERS, "iteration", "global_step", "optimizer", "optimizer_states")


def training_state(job: Job, trained: Mapping[str, Collection[str]], unknown: Mapping[str, Any]) -> TrainingState:
    """`trained` has the roles of each trained parameter's optimizer state, and `unknown` is left over."""
    common, optimizer, counters = job.common, job.optimizer, job.sample_counters
    states = {n: state_of(job.parameters[n], own, optimizer, job.settings) for n, own in trained.items() if optimizer}
    consumed = counters.pop("consumed_train_samples", None)
    other = {name: value for name, value in common.items() if name not in _ACCOUNTED_FOR} | counters | dict(unknown)
    if optimizer and optimizer.scaler:
        other["grad_scaler"] = optimizer.scaler
    return TrainingState(
        step=job.step,
        parameters=states,
        scheduler=plain(next(filter(None, map(common.get, SCHEDULERS)), None), _listed),
        loss_scale=loss_scale(optimizer.scaler) if optimizer else None,
        consumed_samples=consumed,
        rng={f"pp {pp}, tp {tp}": states[0]() for (pp, tp), states in job.rng.items()} or None,
        per_rank={name: file.size for name, file in job.dataloaders.items()},
        has_dataloader=bool(job.dataloaders),
        model_config=model_config(job.settings, job.vocabulary_rows),
        other=plain(other, _listed),
        as_saved=other,
    )


def _listed(array: Array) -> Any:
    return fetch(array).tolist() if array.size <= _LARGEST_LISTED else f"{array.dtype} {list(array.shape)}"


def counter_findings(job: Job, folder: Folder) -> Iterator[Finding]:
    step, iteration, args = job.step, job.iteration, arguments(job.common)
    if job.train_state and isinstance(iteration, int) and iteration != step:
        message = f"its step is {step}, against {iteration} in the rest of the checkpoint"
        yield Finding(Code.RANKS_DISAGREE, message, folder.path_of(TRAIN_STATE))
    elif (match := STEP_FOLDER.fullmatch(folder.name)) and step is not None and int(match[1]) != step:
        yield Finding(Code.STEP_UNEXPECTED, f"holds step {step}", folder.path)
    # From checkpoint version 3.1 on, the data position is in this file alone.
    moved = (job.run_config is not None and not args) or job.common.get("checkpoint_version") == 3.1
    if moved and job.train_state is None and "consumed_train_samples" not in args and job.optimizer:
        message = "is missing, so the job would read its data from the start again"
        yield Finding(Code.FILE_MISSING, message, folder.path_of(TRAIN_STATE))
    if job.train_state and job.run_config is None:
        yield Finding(Code.FORMAT_REMARK, "is missing; Megatron then goes by args", folder.path_of(RUN_CONFIG))

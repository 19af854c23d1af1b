"""Applies edits of the training state and of the vocabulary to a job, wherever Megatron keeps them."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.containers.pickle.inert import Inert
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.tensors import Role
from ckpttool.formats.megatron.layout.job import SCHEDULERS, Job
from ckpttool.formats.megatron.layout.settings import model_config, true_vocabulary
from ckpttool.training.revision import Revision
from ckpttool.training.vocabulary import MULTIPLE, padded_rows, resized


def revised(checkpoint: Checkpoint, revision: Revision) -> Checkpoint:
    job: Job = checkpoint.native
    common, state = revision(dict(job.common)), checkpoint.state
    for name in (name for name in SCHEDULERS if revision.steps and "num_steps" in (common.get(name) or ())):
        moved = {"num_steps": max(common[name]["num_steps"] + revision.steps * (revision.batch or 0), 0)}  # samples
        common[name], state = common[name] | moved, replace(state, scheduler=state.scheduler | moved)
    if optimizer := job.optimizer:
        optimizer = replace(optimizer, groups=revision(list(optimizer.groups)), step=revision.step(optimizer.step))
    job = replace(
        job,
        common=common,
        settings=revision(dict(job.settings)),
        optimizer=optimizer,
        run_config=revision.of_rates(job.run_config),
        train_state=revision(job.train_state),
        fsdp=job.fsdp and replace(job.fsdp, groups=revision(dict(job.fsdp.groups))),
    )
    return replace(checkpoint, native=job, state=state)


def with_vocabulary(checkpoint: Checkpoint, tokens: int) -> Checkpoint:
    """Pads the resized tables as the job would, and records the new size."""
    job: Job = checkpoint.native
    weights, settings = checkpoint.role(Role.MODEL), job.settings
    tables = {name: own for name, own in job.parameters.items() if own.is_vocabulary and name in weights}
    if not tables:
        return checkpoint
    multiple = settings.get(MULTIPLE) if settings.get("pad_vocab_size", True) else None
    rows = padded_rows(tokens, multiple or 1, job.grid.tp)
    # An old NullTokenizer adds one token to the size that it is given.
    real = true_vocabulary(settings, job.vocabulary_rows or 0)
    sizes = {"vocab_size": tokens - (real - settings["vocab_size"] if real else 0), "padded_vocab_size": rows}
    tensors = {
        key: replace(own, array=resized(own.array, rows), true_rows=tokens) if own.name in tables else own
        for key, own in checkpoint.tensors.items()
    }
    args, sections = job.common.get("args"), (job.run_config or {}).items()
    job = replace(
        job,
        common={**job.common, "args": args.with_fields(**sizes)} if isinstance(args, Inert) else job.common,
        settings={**settings, **sizes},
        parameters={**job.parameters, **{n: replace(p, shape=(rows, *p.shape[1:])) for n, p in tables.items()}},
        run_config=job.run_config and {name: _sized(section, sizes["vocab_size"]) for name, section in sections},
    )
    state = replace(checkpoint.state, model_config=model_config(job.settings, rows))
    return replace(checkpoint, tensors=tensors, native=job, state=state)


def _sized(section: object, size: int) -> object:
    return section | {"vocab_size": size} if isinstance(section, dict) and section.get("vocab_size") else section

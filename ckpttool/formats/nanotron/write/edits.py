"""Applies edits of the training state and of the vocabulary to a job, wherever nanotron keeps them."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.nanotron.layout.architecture import EMBEDDING, HEAD, architecture_of
from ckpttool.formats.nanotron.layout.documents import STAGES
from ckpttool.formats.nanotron.layout.job import Job
from ckpttool.formats.nanotron.read.optimizer import Trained
from ckpttool.training.revision import Revision
from ckpttool.training.vocabulary import padded_rows, resized


def revised(checkpoint: Checkpoint, revision: Revision) -> Checkpoint:
    job: Job = checkpoint.native
    stages = job.metas.get(STAGES) or ()
    if (revision.samples and stages) or (revision.steps and len(stages) > 1):
        raise UnsupportedError("the job counts its tokens by data stage and dataset, so its position cannot be edited")
    if config := revision.of_rates(job.run_config):
        config = config | revision({key: config[key] for key in config.keys() & {"general"}})
    job = replace(
        job,
        trained={n: Trained(revision(dict(own.group)), revision.step(own.step)) for n, own in job.trained.items()},
        scheduler=revision(job.scheduler),
        metadata=revision(job.metadata),
        run_config=config,
    )
    return replace(checkpoint, native=job)


def with_vocabulary(checkpoint: Checkpoint, tokens: int) -> Checkpoint:
    """Pads the resized tables as the job would. Its saved config has the padded size."""
    job: Job = checkpoint.native
    rows = padded_rows(tokens, job.settings.make_vocab_size_divisible_by or 1, job.grid.tp)
    config, old = {**job.model_config, "vocab_size": rows}, architecture_of(job.model_config)
    model = architecture_of(config)
    if not (old and model) or old.arranged(job.grid.tp, job.grid.pp).weights != job.arrangement.weights:
        raise UnsupportedError("--resize-vocab: this model is not laid out as nanotron's own Llama or Qwen2")
    tensors = {
        key: replace(own, array=resized(own.array, rows)) if EMBEDDING in own.name or HEAD in own.name else own
        for key, own in checkpoint.tensors.items()
    }
    job = replace(job, model_config=config, arrangement=model.arranged(job.grid.tp, job.grid.pp))
    state = replace(checkpoint.state, model_config={**(checkpoint.state.model_config or {}), "vocab_size": rows})
    return replace(checkpoint, tensors=tensors, native=job, state=state)

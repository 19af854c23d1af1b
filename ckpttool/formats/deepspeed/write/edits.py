"""Applies edits of the training state to a job, wherever DeepSpeed and its user keep it."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.training.revision import Revision

_CONFIG, _SAMPLES = "ds_config", "global_samples"


def revised(job: Job, revision: Revision) -> Job:
    engine = {**revision.of_rates(dict(job.engine)), **revision(other_entries(job.engine, [_CONFIG]))}
    if revision.samples and isinstance(engine.get(_SAMPLES), int):
        engine[_SAMPLES] += revision.samples * job.counts_per_sample
    # Ranks that share one client state go on sharing it.
    clients = {id(client): revision(client) for by_dp in job.clients for client in by_dp}
    return replace(
        job,
        engine=engine,
        groups=tuple(replace(g, settings=revision(g.settings), schedule=revision(g.schedule)) for g in job.groups),
        scalars={name: revision(own) for name, own in job.scalars.items()},
        clients=[[clients[id(client)] for client in by_dp] for by_dp in job.clients],
        consumed_samples=None if job.consumed_samples is None else job.consumed_samples + revision.samples,
    )

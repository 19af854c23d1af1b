"""`--like` from DeepSpeed to DeepSpeed. The loader goes by position, so the job's groups must be met, in order."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.formats.deepspeed.layout.job import Group, Job
from ckpttool.formats.deepspeed.read.context import comparable
from ckpttool.formats.plan import one_sided


def as_like(job: Job, like: Job) -> Job:
    """Gives the job the groups of `--like`."""
    if not (job.scalars and like.scalars):
        return job
    if odd := one_sided(job.scalars, like.scalars, "trains"):
        raise UsageError(f"--like holds another model, or names it otherwise: {odd}")
    if _dense_groups(job) == _dense_groups(like):
        return job
    if job.pipeline or job.experts:
        raise UnsupportedError(
            "--like has other parameter groups than the source, and those of a pipeline or an MoE model are only "
            "rebuilt from another format: convert --to dcp, and that --to deepspeed"
        )
    group_of = {name: group for group in job.groups for name in group.names}
    groups = tuple(_filled(group, group_of) for group in like.groups)
    return replace(job, groups=groups, sub_groups=())


def _dense_groups(job: Job) -> list[object]:
    """Expert groups follow from the expert-parallel size, and a pipeline's order from its stages."""
    return [set(group.names) if job.pipeline else group.names for group in job.groups if group.ep is None]


def _filled(theirs: Group, group_of: dict[str, Group]) -> Group:
    first, *others = {id(group_of[name]): group_of[name] for name in theirs.names}.values() or [theirs]
    settings = comparable(first.settings)
    for other in (comparable(group.settings) for group in others):
        if differing := [key for key in settings | other if key != "name" and settings.get(key) != other.get(key)]:
            names = some_of(theirs.names, 2)
            raise UsageError(f"--like has {names} in one group, but the source's differ in {some_of(differing)}")
    return replace(first, names=theirs.names)

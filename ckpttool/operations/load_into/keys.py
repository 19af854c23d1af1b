"""Holds a job's keys against what a source has for them. All ranks judge alike, before a tensor is read."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.engine.fetch import same_bits
from ckpttool.formats.live.job import Job
from ckpttool.formats.live.match import Match

Patterns = str | Iterable[str]
_KEYS_SHOWN = 20


def missing_keys(job: Job, match: Match) -> tuple[str, ...]:
    return tuple(key for key in job.keys if key not in match.contents)


def require_keys(job: Job, match: Match, allow_missing: Patterns, allow_unexpected: Patterns) -> None:
    faults = []
    if keys := _beyond(missing_keys(job, match), allow_missing):
        faults.append(f"the source has nothing for {some_of(keys, _KEYS_SHOWN)}; allow_missing leaves keys as they are")
    if keys := _beyond((key for key, matters in match.unexpected.items() if matters), allow_unexpected):
        faults.append(f"the job has no key for {some_of(keys, _KEYS_SHOWN)}; allow_unexpected leaves keys unread")
    if faults := faults or list(_misfits(job, match)):
        raise UsageError(some_of(faults, _KEYS_SHOWN) if len(faults) > _KEYS_SHOWN else "\n".join(faults))


def casts(job: Job, match: Match) -> Iterator[str]:
    """Names the tensors that the job holds in another type, as `dcp.load` would cast them without a word."""
    pairs = (((ours.dtype, theirs.dtype), key) for key, ours, theirs in _tensors(job, match))
    for (ours, theirs), keys in collected(pairs).items():
        if ours is not theirs:
            yield f"{some_of(keys, 2)}: cast from {ours} to the job's {theirs}"


def _beyond(keys: Iterable[str], allowed: Patterns) -> list[str]:
    """A pattern also stands for all that lies under it."""
    patterns = [allowed] if isinstance(allowed, str) else list(allowed)
    return [key for key in keys if not any(fnmatchcase(key, p) or fnmatchcase(key, f"{p}.*") for p in patterns)]


def _tensors(job: Job, match: Match) -> Iterator[tuple[str, Array, Array]]:
    """Yields the keys that are tensors on both sides, with the source's array and the job's."""
    for key, content in match.contents.items():
        if isinstance(content, Array) and job.keys[key].is_tensor:
            yield key, content, job.keys[key].content


def _misfits(job: Job, match: Match) -> Iterator[str]:
    owners: dict[Array, tuple[str, Array]] = {}
    for key, ours, theirs in _tensors(job, match):
        owner, array = owners.setdefault(theirs, (key, ours))
        if ours.shape != theirs.shape and not ours.size == theirs.size == 1:
            yield f"{key} is {list(theirs.shape)} in the job, and {list(ours.shape)} in the source"
        elif ours.dtype.is_float != theirs.dtype.is_float and ours.size > 1:
            yield f"{key} is {theirs.dtype} in the job, and {ours.dtype} in the source"
        elif array is not ours and not same_bits(array, ours):
            yield f"the job ties {key} to {owner}, and in the source they differ"

"""Keeps the global batch and the data position when the number of ranks changes. Sizes are in samples."""

from __future__ import annotations

from ckpttool.core.divisors import divisors, nearest
from ckpttool.core.errors import UsageError
from ckpttool.training.counters import Counters
from ckpttool.training.job import TargetJob
from ckpttool.training.settings import Settings

_TOTAL, _MICRO = "global_batch_size", "micro_batch_size"


def settled_batch(job: TargetJob[Settings], source: int | None, like: int | None, of_run: bool = False) -> int | None:
    """Returns the job's global batch. It is `of_run` for a job that finds its place in the data from the step."""
    total: int | None = job.settle(_TOTAL, like=like or None, source=source, of_run=of_run)
    if source and total != source:
        job.assume(f"the global batch goes from {source} to {total} samples, as {job.origins[_TOTAL].value} gives it")
    return total


def consumed_samples(job: TargetJob[Settings], counters: Counters, total: int | None) -> int | None:
    """Where the source counts none, every step so far is taken to have had its batch, or else the job's."""
    size = counters.batch or total
    if counters.consumed_samples is not None or counters.step is None or not size:
        return counters.consumed_samples
    job.assume(f"{counters.step} steps of {size} are taken to have consumed {counters.step * size} samples")
    return counters.step * size


def split_batch(
    job: TargetJob[Settings], total: int | None, micro: int | None, dp: int, fewest: int = 1, must_keep: bool = False
) -> tuple[int, ...]:
    """Returns the micro batch, of at most `micro`, and the accumulation steps that keep the `total`, if any do."""
    if not total:
        job.assume("the global batch is not recorded; keep micro-batch x accumulation steps x DP as it was")
        return ()
    given, (share, rest) = job.settle(_MICRO), divmod(total, dp)
    if rest:
        cause, keeping = f"the global batch of {total} does not divide by DP {dp}", degrees_that_divide(total, dp)
        if must_keep or given:
            other = f", or choose another with --set {_TOTAL}=N" * (_TOTAL in job.given.keys_by_field())
            raise UsageError(f"{cause}; use {keeping}{other}")
        job.assume(f"{cause}, so it changes; DP {keeping} keeps it")
        return ()
    if given and share % given:
        raise UsageError(f"--set {_MICRO}={given} does not divide the {share} samples of each DP rank")
    micro = given or largest_micro_batch(share, micro or 1, fewest)
    return micro, share // micro


def largest_micro_batch(share: int, most: int, fewest_batches: int = 1) -> int:
    """Up to `most`, which is known to fit in memory, and such that it divides one rank's `share` of the batch."""
    return max((size for size in divisors(share) if size <= most and share // size >= fewest_batches), default=1)


def degrees_that_divide(global_batch: int, dp: int) -> str:
    """The data-parallel sizes nearest to `dp` that keep the batch, in words."""
    return nearest(dp, divisors(global_batch))

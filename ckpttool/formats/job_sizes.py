"""The arithmetic by which frameworks size a job's batch and vocabulary."""

from __future__ import annotations

from ckpttool.formats.plan import divisors, nearest


def largest_micro_batch(share: int, most: int, fewest_batches: int = 1) -> int:
    """Up to `most`, which is known to fit in memory, and such that it divides one rank's `share` of the batch."""
    return max((size for size in divisors(share) if size <= most and share // size >= fewest_batches), default=1)


def degrees_that_divide(global_batch: int, dp: int) -> str:
    """The data-parallel sizes nearest to `dp` that keep the batch, in words."""
    return nearest(dp, divisors(global_batch))


def padded_rows(vocabulary: int, multiple: int, tp: int) -> int:
    """The embedding's rows under `make_vocab_size_divisible_by`."""
    return -(-vocabulary // (multiple * tp)) * multiple * tp

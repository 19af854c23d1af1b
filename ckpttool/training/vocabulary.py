"""Pads a vocabulary to the rows that a job builds. Padding rows are trained, so their number matters."""

from __future__ import annotations

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import pad
from ckpttool.core.arrays.views import narrow
from ckpttool.core.divisors import divisors
from ckpttool.core.errors import UsageError
from ckpttool.training.job import TargetJob
from ckpttool.training.settings import Settings

MULTIPLE = "make_vocab_size_divisible_by"


def padded_rows(vocabulary: int, multiple: int, tp: int) -> int:
    """The embedding's rows under `make_vocab_size_divisible_by`."""
    return -(-vocabulary // (multiple * tp)) * multiple * tp


def keeping_multiple(rows: int, tp: int, tokens: int, near: int) -> int | None:
    """Finds the multiple under which this many tokens pad to `rows`: a power of two if possible, and near the job's."""
    keeping = () if rows % tp else (n for n in divisors(rows // tp) if padded_rows(tokens, n, tp) == rows)
    return min(keeping, key=lambda n: (n & (n - 1) != 0, abs(n - near)), default=None)


def repadded(job: TargetJob[Settings], stored: int, tokens: int, multiple: int, tp: int, may_cut: bool) -> int:
    """Returns the rows that the job builds for these tokens. If they are not the `stored` ones, it says so."""
    rows = padded_rows(tokens, multiple, tp)
    if rows == stored:
        return rows
    keeping = keeping_multiple(stored, tp, tokens, multiple)
    remedy = f"--set {MULTIPLE}={keeping} keeps them" if keeping else f"no padding keeps them at TP {tp}"
    change = f"the job would have {rows} vocabulary rows, and {stored} were trained"
    if rows < stored and not may_cut:
        raise UsageError(f"{change}; {remedy}, or --allow-loss vocab cuts them")
    effect = "the new ones are zero" if rows > stored else "the last ones are cut"
    job.assume(f"{change}: {effect}, which moves the loss a little; {remedy}")
    return rows


def resized(table: Array, rows: int) -> Array:
    """Cuts an embedding, or any state of it, to these rows, or pads it with zeros."""
    return narrow(table, 0, 0, rows) if rows < table.shape[0] else pad(table, 0, rows)

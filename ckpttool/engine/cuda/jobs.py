"""Defines the formulas that a write has fused, and implements them in plain torch, one operation for each of NumPy's.

A job is one formula on one box, whose operands lie flat in the slab. `recipes.py` says what its numbers are.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from ckpttool.core.arrays.fp4 import BIAS, GROUP, MIDPOINTS

FP8 = tuple(f"float8_{name}" for name in ("e4m3fn", "e5m2", "e4m3fnuz", "e5m2fnuz") if hasattr(torch, f"float8_{name}"))
TYPES = ("float32", "bfloat16", "float16", "float64", "uint8", *FP8)
"""A type's place here is its kind in a table."""


class Operand(NamedTuple):
    offset: int
    kind: int
    factor: float


class Job(NamedTuple):
    size: int
    """Elements of the result."""
    target: int
    """Where the result starts, in bytes."""
    kind: int
    operands: Sequence[Operand]
    numbers: Sequence[float]

    def record(self) -> list[float]:
        """Returns the job as a kernel reads it. All of it is exact in float64."""
        return [*self[:3], len(self.operands), *(n for operand in self.operands for n in operand), *self.numbers]


Formula = Callable[[Any, Any, Any, Any, Sequence[Job]], None]
"""Gets the slab, the offsets of the records in it, the bytes to fill, a flag for each job to clear if a result is not
finite, and the jobs on the host."""


def typed(data: Any, offset: int, kind: int, size: int) -> Any:
    dtype = getattr(torch, TYPES[kind])
    return data[offset : offset + size * dtype.itemsize].view(dtype)


def cast(values: Any, dtype: Any) -> Any:
    """Reaches a narrow type by way of float32, as the host does."""
    return (values.float() if values.itemsize > 4 > dtype.itemsize else values).to(dtype)


def _job_by_job(function: Callable[[Any, Job, Any], Any]) -> Formula:
    """`function` fills a result, and returns the values that have to be finite."""

    def run(slab: Any, table: Any, out: Any, finite: Any, jobs: Sequence[Job]) -> None:
        for flag, job in zip(finite, jobs, strict=True):
            flag.copy_(function(slab, job, typed(out, job.target, job.kind, job.size)).isfinite().all())

    return run


@_job_by_job
def mean(slab: Any, job: Job, out: Any) -> Any:
    terms = (typed(slab, offset, kind, job.size).double() * share for offset, kind, share in job.operands)
    total = sum(terms, next(terms))
    # Given a Python number, CUDA would multiply by its reciprocal.
    return out.copy_(cast(total / total.new_full((), job.numbers[0]), out.dtype))


@_job_by_job
def merge(slab: Any, job: Job, out: Any) -> Any:
    weight, update = (typed(slab, offset, kind, job.size) for offset, kind, _ in job.operands)
    return out.copy_(weight + update * job.operands[1].factor)


@_job_by_job
def fp8(slab: Any, job: Job, out: Any) -> Any:
    columns, cells_in_a_row, height, above, width, before = map(int, job.numbers[:6])
    rows, top, (own, grid) = job.size // columns, job.numbers[6], job.operands
    down, across = (torch.arange(low, low + n, device=slab.device) for low, n in ((above, rows), (before, columns)))
    scales = typed(slab, grid.offset, grid.kind, ((above + rows - 1) // height + 1) * cells_in_a_row)
    scales = scales.view(-1, cells_in_a_row).index_select(0, down // height).index_select(1, across // width).view(-1)
    values = typed(slab, own.offset, own.kind, job.size).float()
    out.copy_(values := torch.where(scales != 0, values / scales, values).clamp(-top, top))
    return values


@_job_by_job
def mxfp4(slab: Any, job: Job, out: Any) -> Any:
    values = typed(slab, *job.operands[0][:2], 2 * job.size).view(-1, GROUP, int(job.numbers[0])).permute(2, 0, 1)
    largest = (magnitudes := values.float().abs()).amax(-1, keepdim=True)
    fraction, exponent = torch.frexp(largest)
    exponent = (exponent - 3 + (fraction > 0.75)).masked_fill(fraction == 0, -BIAS).clamp(-BIAS, BIAS)
    scaled, codes = magnitudes * (BIAS - exponent << 23).view(torch.float32), values.signbit().byte() << 3
    for code, midpoint in enumerate(MIDPOINTS.tolist()):
        codes += scaled >= midpoint if code % 2 else scaled > midpoint
    out.copy_((codes[..., 0::2] | codes[..., 1::2] << 4).reshape(-1))
    return largest

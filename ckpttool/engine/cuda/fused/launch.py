"""Launches the kernels."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpttool.engine.cuda.fused import jobs, passes
from ckpttool.engine.cuda.jobs import Formula, Job
from ckpttool.engine.cuda.passes import Pass, Passes, Row

OPTIONS = {"enable_fp_fusion": False}
"""A fused multiply-add rounds once, where the host rounds twice."""
_EACH = 4096
"""Results for one program, on average."""


def _pass(kernel: Any, columns: int) -> Pass:
    def run(slab: Any, table: Any, rows: Sequence[Row]) -> Any:
        out = table.new_empty((len(rows), passes.PARTS.value, columns))
        kernel[out.shape[:2]](slab, table, out, **OPTIONS)
        return out

    return Pass(run, passes.PARTS.value, columns)


def _formula(kernel: Any) -> Formula:
    def run(slab: Any, table: Any, out: Any, finite: Any, own: Sequence[Job]) -> None:
        parts = 1 + sum(job.size for job in own) // (len(own) * _EACH)
        kernel[len(own), parts](slab, table, out, finite, **OPTIONS)

    return run


FUSED = Passes(
    _pass(passes.screen, 3),
    _pass(passes.sums, 3 + passes.OWN_LANES.value),
    _pass(passes.deviation, 4),
    *map(_formula, (jobs.mean, jobs.merge, jobs.fp8, jobs.mxfp4)),
)

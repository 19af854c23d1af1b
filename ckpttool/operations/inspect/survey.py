"""All that `inspect --html` shows: a run's saves, its current one, and which rank holds what."""

from __future__ import annotations

from dataclasses import dataclass, replace

from ckpttool.core.errors import CkpttoolError
from ckpttool.discovery.locate import Parts
from ckpttool.discovery.runs.listing import read_run
from ckpttool.engine.workers import Progress
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.inspect.rank_shards import Holdings, holdings
from ckpttool.operations.inspect.report import InspectReport, inspect
from ckpttool.operations.verify.run import RunReport, verify_all


@dataclass(frozen=True)
class Survey:
    """The arguments of `inspect`."""

    path: str
    tensors: str | None
    stats: bool
    fingerprint: bool
    component: str | None
    parts: Parts
    param_order: ParamOrder
    device: str
    workers: int | None
    progress: Progress | None

    def saves(self) -> RunReport | None:
        """None unless the path is a run. Every byte is checked only with `stats`."""
        try:
            run = read_run(self.path, self.parts)
        except CkpttoolError:  # a file, or something on which `inspect` has more to say
            return None
        if run.is_one_save or not run.saves:
            return None
        return verify_all(
            self.path,
            quick=not self.stats,
            component=self.component,
            parts=self.parts,
            param_order=self.param_order,
            device=self.device,
            workers=self.workers,
            progress=self.progress,
        )

    def current(self) -> tuple[InspectReport, Holdings]:
        """The report lists the tensors that are mapped, whether or not they were asked for."""
        report = inspect(
            self.path,
            tensors=self.tensors or True,
            stats=self.stats,
            fingerprint=self.fingerprint,
            component=self.component,
            parts=self.parts,
            param_order=self.param_order,
            device=self.device,
            workers=self.workers,
            progress=self.progress,
        )
        options = read_options(self.stats or self.fingerprint, self.param_order)
        mapped = {tensor.key for tensor in report.tensors or ()}
        return report, holdings(self.path, self.parts, options, mapped, self.component)

    def as_asked(self, report: InspectReport) -> InspectReport:
        """What a plain `inspect` returns."""
        return report if self.tensors or self.stats or self.fingerprint else replace(report, tensors=None)

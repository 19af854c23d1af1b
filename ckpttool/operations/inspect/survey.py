"""Gathers all that `inspect --html` shows: a run's saves, its current one, and which rank holds what."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.core.errors import CkpttoolError
from ckpttool.discovery.runs.listing import read_run
from ckpttool.operations.given_files import read_options
from ckpttool.operations.inspect.rank_shards import RankShards, rank_shards
from ckpttool.operations.inspect.report import InspectReport, inspect
from ckpttool.operations.verify.run import RunReport, verify_all


@dataclass(frozen=True)
class Survey:
    """The arguments of `inspect`."""

    path: str
    tensors: str | None
    stats: bool
    fingerprint: bool
    options: Mapping[str, Any]
    """Those that `inspect` shares with `verify`."""

    def saves(self) -> RunReport | None:
        """Verifies the run's saves, if the path is a run. Every byte is checked only with `stats`."""
        try:
            run = read_run(self.path, self.options["parts"])
        except CkpttoolError:  # a file, or something on which `inspect` has more to say
            return None
        if run.is_one_save or not run.saves:
            return None
        return verify_all(self.path, quick=not self.stats, **self.options)

    def current(self) -> tuple[InspectReport, RankShards]:
        """Inspects the current save. The report lists the mapped tensors, whether or not they were asked for."""
        given = self.options
        report = inspect(
            self.path, tensors=self.tensors or True, stats=self.stats, fingerprint=self.fingerprint, **given
        )
        options = read_options(self.stats or self.fingerprint, given["param_order"])
        mapped = {tensor.key for tensor in report.tensors or ()}
        return report, rank_shards(self.path, given["parts"], options, mapped, given["component"])

    def as_asked(self, report: InspectReport) -> InspectReport:
        """Returns the report as a plain `inspect` would."""
        return report if self.tensors or self.stats or self.fingerprint else replace(report, tensors=None)

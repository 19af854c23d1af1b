"""Checks that all of a save is from one step, in any format. Readers compare the counters that their ranks keep."""

from __future__ import annotations

from ckpttool.checks.base import Checker, Verdict, not_applicable
from ckpttool.checks.tensors.dead_state import optimizer_behind
from ckpttool.core.findings import Check, Code, Finding
from ckpttool.core.state import Topology
from ckpttool.formats.common.agreement import much_older


class StepCheck(Checker):
    line = Check.STEPS

    def verdict(self) -> Verdict:
        findings = list(optimizer_behind(checkpoint := self.checkpoint))
        # The shards of a published model are downloaded at any time. Those of a job's ranks are written together.
        for path, seconds in much_older(checkpoint.files).items() if checkpoint.topology != Topology() else ():
            age = f"is {seconds / 60:.0f} min older than the other ranks' files"
            findings.append(Finding(Code.FILE_OLDER, f"{age}: it is from an earlier save, unless a copy paused", path))
        if findings or checkpoint.state.step is not None or checkpoint.state.parameters:
            return Verdict(Check.STEPS, findings)
        return not_applicable(Check.STEPS, "no step is recorded")

"""Prints a run's saves, one to a line."""

from __future__ import annotations

import os

from ckpttool.cli.output import counted, finding_text, say, say_table, size_text, step_text
from ckpttool.core.findings import Code, some_of
from ckpttool.operations.runs.save_state import SaveReport
from ckpttool.operations.verify.run import RunReport


def passed_over_text(save: SaveReport) -> str:
    return f"Passed over {save.path}: {'' if save.ok else save.state.value + ': '}{save.reason}"


def save_row(save: SaveReport) -> list[str]:
    warnings = [finding for finding in save.findings if not finding.failed]
    shown = [f for f in warnings if f.code is Code.TENSORS_DROPPED] or warnings[: save.ok]
    notes = [save.reason, *(f"warning: {finding_text(finding, save.path)}" for finding in shown)]
    notes += [counted(len(warnings) - 1, "more warning")] * (save.ok and len(warnings) > 1)
    notes += ["sealed"] * bool(save.verified is not None and save.verified.seal_written)
    state = save.state.value.upper() if save.failed else save.state.value
    name = os.path.basename(save.path)
    return [name, step_text(save.step), size_text(save.bytes), state, "; ".join(filter(None, notes))]


def show_run(report: RunReport) -> None:
    say_table(map(save_row, report.saves), indent="")
    for finding in report.findings:
        say(finding_text(finding, report.run))
    if report.others:
        say(f"Not saves of this run: {some_of(report.others, 8)}")
    good = sum(save.ok for save in report.saves)
    say(f"{good} of {counted(len(report.saves), 'save')} good{'; no tensor data was read' * report.quick}.")

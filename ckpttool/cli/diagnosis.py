"""Words the result of `diagnose`, for the terminal and the page alike."""

from __future__ import annotations

import os

from ckpttool.cli.output import step_text
from ckpttool.core.findings import some_of
from ckpttool.operations.diagnose.history import Health
from ckpttool.operations.diagnose.report import DiagnoseReport, RunFinding

_FAULTY = (Health.UNHEALTHY, Health.DAMAGED)


def save_rows(report: DiagnoseReport) -> list[list[str]]:
    return [
        [
            os.path.basename(save.path),
            step_text(save.step),
            save.health.value.upper() if save.health in _FAULTY else save.health.value,
            "; ".join([*[save.reason] * (save.health is Health.NOT_CHECKED), *save.notes]),
        ]
        for save in report.saves
    ]


def finding_rows(finding: RunFinding) -> list[tuple[str, str]]:
    where = os.path.basename(finding.path) if finding.step is None else step_text(finding.step)
    heading = f"{'Proved' if finding.proved else 'Unusual'} at {where}"
    files = [file.removeprefix(f"{finding.path}/") for file in finding.files]
    lists = {"tensors": some_of(finding.tensors), "files": some_of(files), "held by": "; ".join(finding.holders[:8])}
    return [(heading, f"{finding.message} [{finding.code}]"), *((label, text) for label, text in lists.items() if text)]


def conclusion(report: DiagnoseReport) -> str:
    if report.last_healthy_path is None:
        return "No save is known to be healthy."
    step = report.last_healthy_step
    last = report.last_healthy_path + ("" if step is None else f", at {step_text(step)}")
    if report.ok:
        return f"Healthy up to {last}."
    unusual = sorted({finding.step for finding in report.findings if not finding.proved and finding.step is not None})
    return f"The last healthy save is {last}." + "".join(
        f" If step {n} is as you meant it, add --accept {n}." for n in unusual[:1]
    )

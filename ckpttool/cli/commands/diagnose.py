"""Defines `ckpttool diagnose`."""

from __future__ import annotations

from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.diagnosis import conclusion, finding_rows, save_rows
from ckpttool.cli.html.diagnosis import diagnosis_page
from ckpttool.cli.html.page import ensure_page_fits, write_page
from ckpttool.cli.output import finish, progress_bar, say, say_each, say_table
from ckpttool.operations.diagnose.report import DiagnoseReport, diagnose


@click.command("diagnose")
@click.argument("run", nargs=-1, required=True)
@click.option("--accept", type=int, multiple=True, metavar="STEP", help="What was found at this step is deliberate.")
@click.option("--html", metavar="FILE", help="Also write a page: updates, moments and extremes by layer and step.")
@o.together(o.component_option, o.part_option, o.param_order_option, o.config_option, o.family_option)
@o.together(o.workers_option, o.json_option)
def diagnose_command(run: tuple[str, ...], html: str | None, as_json: bool, **options: Any) -> None:
    """Find the step, the tensor and the rank where a run went wrong.

    Each save is compared with the one before. Name several runs if the job has changed its folder or its framework.

    \b
    Example:
      ckpttool diagnose finetune --html diagnosis.html
    """
    if html is not None:
        ensure_page_fits(html)
    with progress_bar() as progress:
        report = diagnose(run, progress=progress, **options)
    if html is not None:
        write_page(html, diagnosis_page(report))
    finish(report, as_json, show, report.exit_code)


def show(report: DiagnoseReport) -> None:
    say_table(save_rows(report), indent="")
    for finding in report.findings:
        heading, *details = finding_rows(finding)
        say(": ".join(heading))
        say_table(details)
    say_each("Note", report.notes)
    say(conclusion(report))
    if report.rollback:
        say(f"To roll back: {report.rollback}")

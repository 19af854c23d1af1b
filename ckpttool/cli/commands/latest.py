"""Defines `ckpttool latest`."""

from __future__ import annotations

from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import finish, progress_bar, say, show_path
from ckpttool.cli.saves import passed_over_text
from ckpttool.operations.runs.latest import latest


@click.command("latest")
@click.argument("run")
@o.quick_option
@click.option("--resumable", is_flag=True, help="Pass over saves without the step, the scheduler or the optimizer.")
@click.option("--healthy", is_flag=True, help="Pass over the saves since training went wrong, as diagnose finds.")
@click.option("--repair", is_flag=True, help="Mend a damaged save in place where possible, rather than pass over it.")
@click.option("--set-pointer", is_flag=True, help="Rewrite the framework's pointer file to name that save.")
@o.reading_options
def latest_command(run: str, as_json: bool, **options: Any) -> None:
    """Print the path of a run's newest good checkpoint.

    \b
    Example:
      ckpttool latest run --resumable --set-pointer && torchrun train.py --load run
    """
    with progress_bar() as progress:
        report = latest(run, progress=progress, **options)
    lines = [passed_over_text(save) for save in report.passed_over]
    lines += [f"Repaired {path}" for path in report.repaired]
    lines += [f"Wrote {path}" for path in report.pointers_written]
    lines += [f"Removed {path}, which would override the tracker file" for path in report.pointers_removed]
    lines += [f"Note: {note}" for note in report.notes]
    lines += [f"Warning: {warning}" for warning in report.warnings]
    if denied := next((save for save in report.passed_over if save.denied), None):
        lines += [f"ckpttool: {denied.path} may be the newest good save; allow reading it, or move it out of the run"]
    elif report.exit_code > 1:
        unchecked = next(save.path for save in report.passed_over if save.exit_code > 1)
        lines += [
            f"ckpttool: {unchecked} may be the newest good save; mend what stops its check, or move it out of the run"
        ]
    elif report.path is None:
        lines += [f"ckpttool: {report.run} holds no checkpoint that verifies"]
    for line in lines:
        say(line, err=True)
    finish(report, as_json, show_path, report.exit_code)

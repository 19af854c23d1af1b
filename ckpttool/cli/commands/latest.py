from __future__ import annotations

from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import print_json, progress_bar, say, say_path
from ckpttool.cli.saves import passed_over_text
from ckpttool.operations.runs.latest import latest


@click.command("latest")
@click.argument("run")
@click.option("--quick", is_flag=True, help="Check the files and the index, and read no tensor data.")
@click.option("--resumable", is_flag=True, help="Pass over saves without the step, the scheduler or the optimizer.")
@click.option("--set-pointer", is_flag=True, help="Rewrite the framework's pointer file to name that save.")
@o.together(o.component_option, o.part_option, o.param_order_option, o.device_option, o.workers_option, o.json_option)
def latest_command(run: str, as_json: bool, **options: Any) -> None:
    """Print the path of a run's newest good checkpoint.

    \b
    Example:
      ckpttool latest run --resumable --set-pointer && torchrun train.py --load run
    """
    with progress_bar() as progress:
        report = latest(run, progress=progress, **options)
    lines = [passed_over_text(save) for save in report.passed_over]
    lines += [f"Wrote {path}" for path in report.pointers_written]
    lines += [f"Removed {path}, which would override the tracker file" for path in report.pointers_removed]
    lines += [f"Note: {note}" for note in report.notes]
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
    if as_json:
        print_json(report.to_json())
    elif report.path is not None:
        say_path(report.path)
    raise click.exceptions.Exit(report.exit_code)

"""Defines `ckpttool prepare`."""

from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.commands.convert import reshard_command
from ckpttool.cli.output import finish, progress_bar, say, show_path
from ckpttool.cli.saves import passed_over_text
from ckpttool.cli.sections import WritingCommand
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.operations.runs.prepare import PrepareReport, prepare

_OWN_HELP = {"force": "Reshard again, although an earlier result is there."}
_DONE = {"unchanged": "The job loads {} as it is", "resharded": "Resharded {}", "reused": "Reused the reshard of {}"}


@click.command("prepare", cls=WritingCommand)
@click.argument("run")
@click.argument("workdir")
def prepare_command(run: str, workdir: str, as_json: bool, **options: Any) -> None:
    """Print the path that a restarted job must load.

    That is the run's newest good save, resharded into WORKDIR if the job could not load it as it is. Exit status 1
    means only that the run is empty.

    \b
    Example:
      ckpttool prepare run work --tp 2 --pp 1 --dp 4
    """
    options["settings"] = dict(options["settings"])
    with progress_bar() as progress:
        report = prepare(run, workdir, progress=progress, **options)
    for line in _account(report) if CURRENT.get().leads else ():
        say(line, err=True)
    finish(report, as_json, show_path, 0 if report.ok else 1)


def _account(report: PrepareReport) -> list[str]:
    if report.action is None:
        return [f"ckpttool: {report.run} holds no save yet"]
    done = "Would reshard {}" if report.dry_run and report.action == "resharded" else _DONE[report.action]
    return [
        *(passed_over_text(save) for save in report.passed_over),
        done.format(report.save),
        *(f"Note: {note}" for note in report.notes),
        *(f"Launch the job with {key} {value}" for key, value in report.launch.items()),
    ]


prepare_command.params += (
    click.Option(option.opts, is_flag=True, help=_OWN_HELP[option.name]) if option.name in _OWN_HELP else option
    for option in reshard_command.params
    if isinstance(option, click.Option)
)

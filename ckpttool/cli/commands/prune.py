"""Defines `ckpttool prune`."""

from __future__ import annotations

import os
from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import counted, finish, progress_bar, say, say_table, size_text, step_text
from ckpttool.core.findings import some_of
from ckpttool.operations.runs.prune import Action, Decision, PruneReport, prune
from ckpttool.operations.runs.save_state import SaveState

_DONE = {Action.REMOVE: "removed", Action.SLIM: "slimmed"}


@click.command("prune")
@click.argument("run")
@click.option("--keep", type=int, required=True, metavar="N", help="Keep the newest N saves that verify.")
@click.option("--keep-every", type=int, metavar="STEPS", help="Also keep those at a multiple of this step.")
@click.option("--resumable", is_flag=True, help="Count only saves with the step, the scheduler and the optimizer.")
@click.option("--healthy", is_flag=True, help="Count only the saves before training went wrong, as diagnose finds.")
@click.option("--slim", is_flag=True, help="Rewrite old saves as their weights alone, rather than delete them.")
@click.option("--yes", is_flag=True, help="Delete. Without this, only list.")
@o.together(o.component_option, o.part_option, o.param_order_option, o.running_options)
def prune_command(run: str, as_json: bool, **options: Any) -> None:
    """Delete old checkpoints, keeping enough that verify.

    \b
    Example:
      ckpttool prune run --keep 3 --keep-every 10000 --yes
    """
    with progress_bar() as progress:
        report = prune(run, progress=progress, **options)
    finish(report, as_json, show)


def show(report: PruneReport) -> None:
    say_table((_row(save, report.deleted) for save in report.saves), indent="")
    if report.others:
        say(f"Not saves of this run, and left: {some_of(report.others, 8)}")
    count = sum(save.action in (Action.REMOVE, Action.SLIM) for save in report.saves)
    slims = any(save.action is Action.SLIM for save in report.saves)
    of_what = f"{report.component} from " if report.component else "the optimizer from " * slims
    amount = f"{of_what}{counted(count, 'save')}, {size_text(report.bytes_freed)}"
    done = f"Removed {amount}." if report.deleted else f"Would remove {amount}; --yes does it."
    say(done if count else "Nothing to remove.")


def _row(save: Decision, deleted: bool) -> list[str]:
    action = _DONE.get(save.action, save.action.value) if deleted else save.action.value
    reason = save.reason if save.state is SaveState.GOOD else f"{save.state.value}: {save.reason}"
    return [os.path.basename(save.path), step_text(save.step), size_text(save.bytes), action, reason]

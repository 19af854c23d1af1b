"""Defines `ckpttool repair`."""

from __future__ import annotations

import os
from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import counted, finding_text, finish, progress_bar, say, say_each, say_table, size_text
from ckpttool.operations.repair.command import RepairReport, repair

_FINDINGS_SHOWN = 12


@click.command("repair")
@click.argument("path")
@click.option("--from", "copies", multiple=True, metavar="PATH", help="Another copy, which may be damaged elsewhere.")
@click.option("--yes", is_flag=True, help="Mend the save in place. Without this, only show how.")
@o.together(o.part_option, o.param_order_option, o.workers_option, o.json_option)
def repair_command(path: str, as_json: bool, **options: Any) -> None:
    """Mend a damaged checkpoint, byte for byte.

    It draws on the save's own redundancy, on other copies, and on parity from `verify --seal --parity N`.

    \b
    Example:
      ckpttool repair crashed/global_step5 --from zero/global_step3 --yes
    """
    with progress_bar() as progress:
        report = repair(path, progress=progress, **options)
    finish(report, as_json, show, 0 if report.ok else 1)


def show(report: RepairReport) -> None:
    home = os.path.join(report.path, "")
    say_each("Damaged", (finding_text(finding, report.path) for finding in report.damage[:_FINDINGS_SHOWN]))
    say_table(
        (
            file.path.removeprefix(home),
            size_text(file.bytes),
            f"from {', '.join(file.sources)}; proved by {file.proved_by}",
        )
        for file in report.files
    )
    say_each(
        "Beyond repair", (finding_text(finding, report.path) for finding in report.beyond_repair[:_FINDINGS_SHOWN])
    )
    say_each("Note", report.notes)
    say(_conclusion(report))


def _conclusion(report: RepairReport) -> str:
    if report.beyond_repair:
        return "Nothing was changed. --from PATH names another copy, and convert --salvage writes what is still whole."
    if report.repaired:
        return f"Repaired {counted(len(report.files) + len(report.parity_written), 'file')}."
    if report.files:
        return f"Would repair {counted(len(report.files), 'file')}; --yes does it."
    return "The save itself is sound." if report.damage else "No damage found."

"""Defines `ckpttool interval`."""

from __future__ import annotations

from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.intervals import interval_rows
from ckpttool.cli.output import finish, say_each, say_table
from ckpttool.operations.runs.interval import IntervalReport, interval


@click.command("interval")
@click.option("--mtbf", metavar="DURATION", help="Mean time between failures, such as 3.09h.")
@click.option("--failures", type=float, metavar="N", help="Instead of --mtbf: so many failures in --period.")
@click.option("--period", metavar="DURATION", help="The time in which --failures were counted, such as 54d.")
@click.option("--pause", metavar="DURATION", help="How long each save stops training.")
@click.option("--every", metavar="DURATION", help="The interval between saves. By default, the best.")
@click.option("--duration", metavar="DURATION", help="The run's length. By default --period, or 30d.")
@click.option("--restart", default="0", metavar="DURATION", help="From a failure until training goes on.")
@click.option("--checkpoint", metavar="PATH", help="Take the size of a save from this one.")
@click.option("--size", metavar="SIZE", help="The size of a save, such as 5.7TB.")
@click.option("--bandwidth", metavar="RATE", help="The whole job's write rate, such as 20GB/s. Gives the pause.")
@click.option("--async", "asynchronous", is_flag=True, help="Training stops only for the staging copy.")
@click.option("--staging-bandwidth", metavar="RATE", help="The whole job's rate for that copy. Implies --async.")
@click.option("--keep", type=int, metavar="N", help="Checkpoints kept, for the storage that they need.")
@click.option("--html", metavar="FILE", help="Also write a page that plots the effective share.")
@o.json_option
def interval_command(html: str | None, as_json: bool, **options: Any) -> None:
    """Work out what failures and saves cost, and how often to save.

    \b
    Example:
      ckpttool interval --failures 419 --period 54d --pause 3m --every 1h
    """
    report = interval(**options)
    if html is not None:
        from ckpttool.cli.html.interval import interval_page
        from ckpttool.cli.html.page import write_page

        write_page(html, interval_page(report))
    finish(report, as_json, show)


def show(report: IntervalReport) -> None:
    say_table(interval_rows(report), indent="")
    say_each("Assumed", report.assumptions)
    say_each("Warning", report.warnings)

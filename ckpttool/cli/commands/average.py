"""Defines `ckpttool average`."""

from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.commands.convert import run_write, to_option, write_options
from ckpttool.cli.sections import WritingCommand
from ckpttool.operations.write.average import average


def numbers(text: str) -> list[float]:
    return [float(part) for part in text.split(",")]


@click.command("average", cls=WritingCommand)
@click.argument("src", nargs=-1, required=True)
@click.argument("dst")
@to_option
@click.option("--last", type=int, metavar="N", help="A run stands for its newest N saves.")
@click.option("--weights", type=numbers, metavar="W,...", help="One weight for each save, in order.")
@click.option(
    "--ema", type=float, metavar="DECAY", help="Weigh as a moving average does that starts at the first save."
)
@click.option("--dtype", metavar="TYPE", help="Type of the result. By default, that of the last save's weights.")
@write_options
def average_command(**options: Any) -> None:
    """Write the mean of several checkpoints' weights.

    They may be of any topology or format. Masters are used where there are any, and summed in float64.

    \b
    Example:
      ckpttool average finetune merged --last 3 --to hf
    """
    run_write(average, **options)

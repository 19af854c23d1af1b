"""Defines the command line. A command is imported when it is asked for, as start-up is much of a short run."""

from __future__ import annotations

import importlib
import os
import signal
import sys
from functools import partial
from typing import Any

import click

from ckpttool import __version__

_GROUPS = {
    "Look at a checkpoint": {
        "inspect": ("Say what a checkpoint holds.", "run --tensors"),
        "verify": ("Check that a checkpoint is whole and can be resumed from.", "run --resumable --seal"),
        "diff": ("Say what differs between two checkpoints.", "run megatron"),
    },
    "Write it anew": {
        "reshard": ("Write a checkpoint for another number of GPUs.", "run next --tp 4 --dp 16"),
        "convert": ("Write a checkpoint in another format.", "run model --to hf"),
        "average": ("Write the mean of several checkpoints' weights.", "finetune merged --last 3 --to hf"),
    },
    "Look after a run": {
        "watch": ("Verify each save of a running job, until a signal stops it.", "run --seal"),
        "prune": ("Delete old checkpoints, keeping enough that verify.", "run --keep 3 --yes"),
        "interval": ("Work out what failures and saves cost, and how often to save.", "--mtbf 3h --pause 2m"),
    },
    "Recover": {
        "latest": ("Print the path of a run's newest good checkpoint.", "run --set-pointer"),
        "prepare": ("Print the path that a restarted job must load.", "run work --dp 4"),
        "diagnose": ("Find the step, the tensor and the rank where a run went wrong.", "finetune"),
        "repair": ("Mend a damaged checkpoint, byte for byte.", "run --yes"),
    },
}
"""The first line of each command's help, and an example. They stand here so that `--help` imports no command."""
COMMANDS = tuple(name for commands in _GROUPS.values() for name in commands)


def load_command(name: str) -> click.Command:
    module = importlib.import_module(f"{__name__}.commands.{'convert' if name == 'reshard' else name}")
    command: click.Command = getattr(module, f"{name}_command")
    return command


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        return load_command(cmd_name) if cmd_name in COMMANDS else None

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for title, commands in _GROUPS.items():
            with formatter.section(title):
                for name, (summary, example) in commands.items():
                    formatter.write(f"  {name:<10}{summary}\n  {'':<10}  ckpttool {name} {example}\n")

    def invoke(self, ctx: click.Context) -> Any:
        from ckpttool.cli.failures import reporting_failures

        return reporting_failures(partial(super().invoke, ctx), ctx)


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """Verify, reshard and convert distributed training checkpoints.

    `ckpttool COMMAND --help` has each command's options.

    Exit status: 0 good or equal, 1 damaged or different, 2 could not run.
    """


def named_command() -> str | None:
    return next((name for name in sys.argv[1:] if name in COMMANDS), None)


def main() -> None:
    # A scheduler ends a job with SIGTERM; unwinding gives up unfinished files, and keeps the others for a rerun.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if os.environ.get("_CKPTTOOL_COMPLETE"):
        from ckpttool.cli.completion import complete_values

        complete_values(cli)
    if not named_command():
        cli(prog_name="ckpttool")
    from ckpttool.cli.ranks import run_on_ranks

    run_on_ranks(lambda: cli(prog_name="ckpttool"), sys.argv[1:])

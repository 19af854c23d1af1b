"""Defines the command line, and turns every error into a message and an exit code."""

from __future__ import annotations

import importlib
import os
import signal
import sys
import traceback
from typing import Any

import click

from ckpttool import __version__
from ckpttool.cli.output import print_json, say
from ckpttool.cli.ranks import run_on_ranks
from ckpttool.core.errors import CkpttoolError, DamagedError
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.operations.results import as_json

_OF_A_SAVE = ("inspect", "verify", "repair", "diff", "reshard", "convert", "average")
COMMANDS = (*_OF_A_SAVE, "latest", "prepare", "watch", "diagnose", "prune", "interval")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        """Imported when it is asked for: start-up is a third of a typical `verify`."""
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"{__name__}.commands.{'convert' if cmd_name == 'reshard' else cmd_name}")
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Only damage may exit with 1, which is also what Python and click exit with when anything goes wrong."""
        wants_json = "--json" in ctx.args
        try:
            return super().invoke(ctx)
        except click.exceptions.Exit:
            raise
        except click.ClickException as error:  # click shows it
            if wants_json:
                _print_as_json(CkpttoolError(error.format_message()))
            raise
        except KeyboardInterrupt:
            say("ckpttool: interrupted", err=True)
            ctx.exit(128 + signal.SIGINT)
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
            ctx.exit(128 + signal.SIGPIPE)
        except CkpttoolError as error:
            _report(error, wants_json)
            ctx.exit(error.exit_code)
        except Exception as error:
            if os.environ.get("CKPTTOOL_TRACEBACK"):
                raise
            traceback.clear_frames(error.__traceback__)  # after a MemoryError, even the message needs that room
            what = "out of memory" if isinstance(error, MemoryError) else f"unexpected {type(error).__name__}"
            cause = f"{what}: {error!s:.300}".rstrip(": ") + "; CKPTTOOL_TRACEBACK=1 shows where"
            _report(CkpttoolError(cause), wants_json)
            ctx.exit(CkpttoolError.exit_code)


def _report(error: CkpttoolError, wants_json: bool) -> None:
    if not (team := CURRENT.get()).leads and team.failure and team.failure in (error, error.__cause__):
        return  # rank 0 has it too
    for line in str(error).split("\n"):
        say(f"ckpttool: {'damaged: ' if isinstance(error, DamagedError) else ''}{line}", err=True)
    if wants_json:
        _print_as_json(error)


def _print_as_json(error: CkpttoolError) -> None:
    findings = error.findings if isinstance(error, DamagedError) else ()
    print_json({"ok": False, "error": str(error), "exit_code": error.exit_code, "findings": as_json(findings)})


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__)
def cli() -> None:
    """Verify, reshard and convert distributed training checkpoints.

    \b
    Example:
      ckpttool verify run

    `ckpttool COMMAND --help` has each command's options.

    Exit status: 0 good or equal, 1 damaged or different, 2 could not run.
    """


def main() -> None:
    # A scheduler ends a job with SIGTERM; unwinding gives up unfinished files, and keeps the others for a rerun.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    if os.environ.get("_CKPTTOOL_COMPLETE"):
        from ckpttool.cli.completion import complete_values

        complete_values(cli)
    run_on_ranks(lambda: cli(prog_name="ckpttool"), sys.argv[1:])

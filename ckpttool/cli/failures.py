"""Turns every error of a command into a message and an exit code."""

from __future__ import annotations

import os
import signal
import sys
import traceback
from collections.abc import Callable
from typing import Any

import click

from ckpttool.cli.output import print_json, say
from ckpttool.core.errors import CkpttoolError, DamagedError
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.operations.results import as_json


def reporting_failures(command: Callable[[], Any], ctx: click.Context) -> Any:
    """Only damage may exit with 1, which is also what Python and click exit with when anything goes wrong."""
    wants_json = "--json" in ctx.args
    try:
        return command()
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

"""Joins the other ranks when a launcher started the command. Rank 0 speaks for all."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress

from ckpttool.cli.output import say
from ckpttool.core.errors import CkpttoolError, UsageError
from ckpttool.engine.distributed.launch import SWITCH, WAIT, Launch, launch_of
from ckpttool.engine.distributed.team import CURRENT

_SHARED = ("verify", "diff", "reshard", "convert", "average", "prepare")
_UNSHARED_OPTIONS = ("--all", "--wait")
"""What these find depends on when they look, so ranks could not keep in step."""


def run_on_ranks(command: Callable[[], object], arguments: Sequence[str]) -> None:
    """Runs `command`, which ends by raising `SystemExit`, alone or with the other ranks."""
    try:
        launch = launch_of(os.environ) if arguments and arguments[0] in _SHARED else None
        if launch and not any(argument.partition("=")[0] in _UNSHARED_OPTIONS for argument in arguments):
            _run_joined(command, launch)
        elif launch is None or launch.rank == 0:
            command()
    except CkpttoolError as error:
        say(f"ckpttool: {error}", err=True)
        sys.exit(error.exit_code)


def _run_joined(command: Callable[[], object], launch: Launch) -> None:
    from ckpttool.engine.distributed.rendezvous import AbsentError
    from ckpttool.engine.distributed.tree import TreeTeam

    try:
        CURRENT.set(team := TreeTeam(launch))
    except AbsentError as error:
        if not launch.is_tentative:
            advice = (
                f"{SWITCH}=alone runs each rank by itself, {SWITCH}=join joins through a shell, and {WAIT} waits longer"
            )
            raise UsageError(f"{error}; {advice}") from error
        say(
            f"ckpttool: {error}, so rank {launch.rank} runs alone; {SWITCH}=alone or {SWITCH}=join settles it", err=True
        )
        command()
        return
    if not team.leads:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    try:
        command()
    except SystemExit as end:
        code = end.code if isinstance(end.code, int) else 0
        with suppress(OSError):
            sys.stdout.flush()
        if code not in (128 + signal.SIGTERM, 128 + signal.SIGINT):
            with suppress(CkpttoolError):
                team.leave()
        # Not through the interpreter's shutdown, under which the threads that serve other ranks would still run.
        os._exit(code)

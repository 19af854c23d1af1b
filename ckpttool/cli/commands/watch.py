"""Defines `ckpttool watch`."""

from __future__ import annotations

import logging
import signal
from contextlib import closing, suppress
from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import print_json, say
from ckpttool.cli.saves import save_row
from ckpttool.core.errors import StorageError
from ckpttool.core.findings import some_of
from ckpttool.operations.runs.watch import watch


class _ToStderr(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(f"ckpttool: {record.getMessage()}", err=True)


@click.command("watch")
@click.argument("run")
@click.option("--seal", is_flag=True, help="Seal each good save.")
@o.parity_options
@click.option("--diagnose", is_flag=True, help="Also compare each save with the one before.")
@o.quick_option
@o.resumable_option
@click.option("--on-failure", metavar="COMMAND", help="Run this, without a shell, with the failed save's path last.")
@click.option("--metrics", metavar="FILE", help="Keep a Prometheus text file up to date.")
@click.option("--new-only", is_flag=True, help="Skip the saves that are there at the start.")
@click.option("--poll", default="2s", show_default=True, metavar="DURATION", help="Time between looks.")
@click.option(
    "--settle",
    default="60s",
    show_default=True,
    metavar="DURATION",
    help="An incomplete save is damaged after this long without a write.",
)
@o.reading_options
def watch_command(run: str, as_json: bool, **options: Any) -> None:
    """Verify each save of a running job, until a signal stops it.

    \b
    Example:
      ckpttool watch run --seal --on-failure ./page-me --metrics run.prom
    """
    log, handler = logging.getLogger("ckpttool"), _ToStderr()
    stopping = [number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) != signal.SIG_IGN]
    before = {number: signal.signal(number, signal.default_int_handler) for number in (*stopping, signal.SIGINT)}
    log.addHandler(handler)
    denied: dict[str, bool] = {}
    try:
        # Being stopped is how a watch ends. Unwinding gives up a check in progress, and leaves no file half written.
        with suppress(KeyboardInterrupt), closing(watch(run, **options)) as reports:
            for report in reports:
                denied[report.path] = report.denied
                if as_json:
                    print_json(report.to_json(), one_line=True)
                else:
                    say("  ".join(save_row(report)))
    finally:
        log.removeHandler(handler)
        for number, earlier in before.items():
            signal.signal(number, earlier)
    if unread := [path for path, is_denied in denied.items() if is_denied]:
        say(f"ckpttool: no permission to check {some_of(unread)}", err=True)
        raise click.exceptions.Exit(StorageError.exit_code)

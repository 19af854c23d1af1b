"""Defines `ckpttool verify`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import (
    component_row,
    counted,
    finding_text,
    finish,
    headline,
    print_json,
    progress_bar,
    say,
    say_each,
    say_table,
)
from ckpttool.core.errors import CkpttoolError
from ckpttool.core.findings import Check, Status, some_of
from ckpttool.engine.checksums.digests import ALGORITHMS, XXH3
from ckpttool.engine.distributed.team import CURRENT
from ckpttool.operations.verify.save import VerifyReport, verify

if TYPE_CHECKING:
    from ckpttool.operations.runs.save_state import SaveReport

_FINDINGS_SHOWN = 12


@click.command("verify")
@click.argument("path")
@o.quick_option
@o.resumable_option
@click.option("--seal", is_flag=True, help="After a clean pass, write a manifest of hashes for later checks.")
@click.option("--hash", type=click.Choice(list(ALGORITHMS), False), default=XXH3, help="The hash for --seal.")
@o.parity_options
@click.option("--all", "every", is_flag=True, help="Check every save of a run folder, and give a line for each.")
@click.option("--wait", metavar="DURATION", help="Give a save that is being written this long to finish.")
@o.reading_options
def verify_command(path: str, every: bool, wait: str | None, as_json: bool, **options: Any) -> None:
    """Check that a checkpoint is whole and can be resumed from.

    \b
    Example:
      ckpttool verify run --resumable --seal
    """
    if every or wait is not None:
        raise click.exceptions.Exit(_verify_saves(path, every, wait, as_json, options))
    with progress_bar() as progress:
        report = verify(path, progress=progress, **options)
        if not (report.ok or options["quick"] or CURRENT.get().size > 1):
            report = replace(report, repairable=_is_repairable(path, options))
    given = [word for part in options["parts"] for word in ("--part", part)]
    given += ["--param-order", options["param_order"]] if options["param_order"] else []
    finish(report, as_json, partial(show_report, words=[path, *given] if given else ()), int(not report.ok))


def _is_repairable(path: str, options: dict[str, Any]) -> bool | None:
    from ckpttool.operations.repair.command import repair

    with suppress(CkpttoolError):
        return repair(path, **{name: options[name] for name in ("parts", "param_order", "workers")}).repairable
    return None


def _verify_saves(path: str, every: bool, wait: str | None, as_json: bool, options: dict[str, Any]) -> int:
    # Imported here, since start-up is a third of a plain `verify`.
    from ckpttool.cli.saves import show_run
    from ckpttool.operations.verify.run import RunReport, verify_all, verify_when_done

    with progress_bar() as progress:
        report = (
            verify_all(path, wait=wait, progress=progress, **options)
            if every or wait is None
            else verify_when_done(path, wait, progress=progress, **options)
        )
    if as_json:
        print_json(report.to_json())
    elif isinstance(report, RunReport):
        show_run(report)
    else:
        show_save(report)
    return report.exit_code


def show_save(report: SaveReport) -> None:
    from ckpttool.operations.runs.save_state import SaveState

    if report.may_be_unfinished and report.state is SaveState.DAMAGED:
        say("The save is not whole, and nothing is writing to it.")
    if report.verified is not None:
        show_report(report.verified)
    elif report.state is SaveState.WRITING:
        say(f"{report.path} is still being written; give it a longer --wait.")
    else:
        say(f"{report.path}: {report.state.value}: {report.reason}")


def show_report(report: VerifyReport, words: Sequence[str] = ()) -> None:
    """`words` name the save to `repair`, where its path is not enough."""
    say(headline(report))
    rows = []
    for check, result in report.checks.items():
        found = [finding_text(finding, report.path) for finding in report.findings if finding.code.check is check]
        if len(found) > _FINDINGS_SHOWN:
            found[_FINDINGS_SHOWN:] = [f"and {len(found) - _FINDINGS_SHOWN} more; --json lists all"]
        first, *rest = [result.note, *found] if check is Check.RESUME and result.note else found or [result.note]
        rows += [(check.value, _status_text(result.status), first), *(("", "", text) for text in rest)]
    say_table(rows)
    if len(report.components) > 1:
        say("Components:")
        say_table([*component_row(each), _status_text(each.status)] for each in report.components)
    if report.not_understood:
        say(f"Not understood: {some_of(report.not_understood, 6)}")
    if report.skipped:
        say(f"Skipped, as they hold no state: {some_of(report.skipped, 6)}")
    say_each("Assumed", report.assumptions)
    if report.seal_written:
        say(f"Sealed: {report.seal_written}")
    if report.parity_written:
        say(f"Wrote {counted(len(report.parity_written), 'parity file')}")
    failed = {finding.code.check for finding in report.findings if finding.failed}
    verdict = "Not resumable." if failed == {Check.RESUME} else "Damaged." if failed else "No damage found."
    if report.repairable:
        say(f"Damaged, and repairable: ckpttool repair {shlex.join(words or [report.path])} --yes")
    else:
        say(verdict + _next_command(report.path, Check.RESUME in failed) if failed else verdict)


def _status_text(status: Status) -> str:
    return "FAILED" if status is Status.FAILED else str(status.value)


def _next_command(path: str, resumable: bool) -> str:
    from ckpttool.discovery.runs.listing import run_around

    if not (run := run_around(path)):
        return ""
    return f" To find the newest good checkpoint: ckpttool latest {shlex.quote(run)}" + " --resumable" * resumable

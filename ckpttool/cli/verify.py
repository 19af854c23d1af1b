from __future__ import annotations

from typing import Any

import click

from ckpttool.cli.options import device_option, json_option, param_order_option, part_option, workers_option
from ckpttool.cli.output import finding_text, headline, print_json, progress_bar, say, say_table
from ckpttool.engine.digests import ALGORITHMS, XXH3
from ckpttool.operations.verify import VerifyReport, verify
from ckpttool.shards.findings import Check, Status

_FINDINGS_SHOWN = 12


@click.command("verify")
@click.argument("path")
@click.option("--quick", is_flag=True, help="Check the files and the index, and read no tensor data.")
@click.option("--resumable", is_flag=True, help="Also require the step, the scheduler and the optimizer's state.")
@click.option("--seal", is_flag=True, help="After a clean pass, write a manifest of hashes for later checks.")
@click.option("--hash", type=click.Choice(list(ALGORITHMS), False), default=XXH3, help="The hash for --seal.")
@part_option
@param_order_option
@device_option
@workers_option
@json_option
def verify_command(path: str, as_json: bool, **options: Any) -> None:
    """Check that a checkpoint is whole and can be resumed from.

    \b
    Example:
      ckpttool verify run/iter_0041000 --resumable --seal
    """
    with progress_bar() as progress:
        report = verify(path, progress=progress, **options)
    if as_json:
        print_json(report.to_json())
    else:
        show_report(report)
    raise click.exceptions.Exit(0 if report.ok else 1)


def show_report(report: VerifyReport) -> None:
    say(headline(report))
    rows = []
    for check, result in report.checks.items():
        found = [finding_text(finding, report.path) for finding in report.findings if finding.code.check is check]
        if len(found) > _FINDINGS_SHOWN:
            found[_FINDINGS_SHOWN:] = [f"and {len(found) - _FINDINGS_SHOWN} more; --json lists all"]
        first, *rest = [result.note, *found] if check is Check.RESUME and result.note else found or [result.note]
        status = result.status.value.upper() if result.status is Status.FAILED else result.status.value
        rows += [(check.value, status, first), *(("", "", text) for text in rest)]
    say_table(rows)
    for assumption in report.assumptions:
        say(f"Assumed: {assumption}")
    if report.seal_written:
        say(f"Sealed: {report.seal_written}")
    failed = {finding.code.check for finding in report.findings if finding.failed}
    say("Not resumable." if failed == {Check.RESUME} else "Damaged." if failed else "No damage found.")

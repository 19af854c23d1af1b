"""Defines `ckpttool inspect`."""

from __future__ import annotations

import json
from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import (
    component_row,
    finding_text,
    finish,
    headline,
    parts_text,
    pickled_text,
    progress_bar,
    say,
    say_table,
    size_text,
)
from ckpttool.core.findings import some_of
from ckpttool.operations import results
from ckpttool.operations.inspect.report import InspectReport, TensorInfo, inspect
from ckpttool.operations.inspect.shown import Shown


@click.command("inspect")
@click.argument("path")
@click.option(
    "--tensors", is_flag=False, flag_value="*", metavar="[GLOB]", help="List all tensors, or those that match."
)
@click.option("--stats", is_flag=True, help="Norm, minimum, maximum and share of zeros of each tensor.")
@click.option("--fingerprint", is_flag=True, help="Digests of the values that no reshard changes.")
@click.option("--show", metavar="KEY", help="A tensor's corner and statistics, or a value of the training state.")
@click.option("--html", metavar="FILE", help="Also write a page: ranks, norms, and a run's timeline.")
@o.reading_options
def inspect_command(path: str, tensors: str | None, html: str | None, as_json: bool, **options: Any) -> None:
    """Say what a checkpoint holds.

    \b
    Example:
      ckpttool inspect run --tensors 'model/*.mlp.*'
    """
    with progress_bar() as progress:
        if html is None:
            report = inspect(path, tensors=tensors or False, progress=progress, **options)
        elif options.pop("show") is not None:
            raise click.UsageError("--show prints one value, and does not go with --html")
        else:
            from ckpttool.cli.html.inspect import inspect_into_page
            from ckpttool.operations.inspect.survey import Survey

            stats, fingerprint = options.pop("stats"), options.pop("fingerprint")
            report = inspect_into_page(
                html, Survey(path, tensors, stats, fingerprint, options | {"progress": progress})
            )
    finish(report, as_json, show, int(any(finding.failed for finding in report.findings)))


def _show_one(own: Shown) -> None:
    if own.shape is None:
        say(own.value if isinstance(own.value, str) else json.dumps(results.as_json(own.value)))
        return
    say("  ".join(_tensor_row(TensorInfo(own.key, "", "", own.dtype or "", own.shape, 0, None, own.stats, None))))
    rows = own.value if len(own.shape) > 1 else [own.value] if own.shape else [[own.value]]
    say_table([f"{value: .6g}" for value in row] for row in rows)


def show(report: InspectReport) -> None:
    if report.shown:
        _show_one(report.shown)
        return
    say(headline(report))
    rows = [("path", report.path), ("version", report.version or "not recorded")]
    rows += [("parameters", f"{report.parameters:,}"), ("tensors", f"{report.tensor_count:,}")]
    for role, by_dtype in report.bytes_by_role.items():
        rows.append((role, ", ".join(f"{size_text(size)} {dtype}" for dtype, size in by_dtype.items())))
    rows.append(("resume", parts_text(report.resume)))
    rows += [("not understood", some_of(report.not_understood, 6))] * bool(report.not_understood)
    rows += [("unknown", pickled_text(name, report.path)) for name in report.pickled if not name.standard]
    rows += [("assumed", assumption) for assumption in report.assumptions]
    rows += [(finding.code.status.value, finding_text(finding, report.path)) for finding in report.findings]
    say_table(rows)
    if len(report.components) > 1:
        say("Components:")
        say_table(map(component_row, report.components))
    if report.tensors is not None:
        say(
            "" if report.tensors else "No tensor matches. The pattern is a glob of the whole name, such as '*lm_head*'."
        )
        say_table(map(_tensor_row, report.tensors))
    if report.fingerprint:
        say(f"Fingerprint, version {report.fingerprint.version}")
        say_table([*report.fingerprint.roles.items(), ("whole", report.fingerprint.whole)])


def _tensor_row(tensor: TensorInfo) -> list[str]:
    row = [tensor.key, tensor.dtype, str(list(tensor.shape))]
    if stats := tensor.stats:
        row += [f"{name} {value:.4g}" for name in ("norm", "min", "max") if (value := getattr(stats, name)) is not None]
        row.append(f"zeros {stats.zero_share:.1%}")
    return [*row, *filter(None, (tensor.fingerprint, tensor.alias_of and f"tied to {tensor.alias_of}"))]

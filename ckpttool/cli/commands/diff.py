"""Defines `ckpttool diff`."""

from __future__ import annotations

from collections import Counter
from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import counted, finish, progress_bar, say, say_each, say_table
from ckpttool.operations.diff.compare import DiffReport, TensorChange, diff

_ROWS_SHOWN = 60
_WORDS = {"missing": "only in A", "added": "only in B", "reshaped": "reshaped", "dtype": "of another dtype"}


@click.command("diff")
@click.argument("a")
@click.argument("b")
@click.option("--atol", type=float, metavar="X", help="Absolute tolerance. Without any, bits are compared.")
@click.option("--rtol", type=float, metavar="X", help="Tolerance relative to B.")
@click.option("--only", multiple=True, metavar="ROLE", help="Such as model or master; `state` is all but tensors.")
@click.option("--tensors", multiple=True, metavar="GLOB", help="Compare only the tensors that match.")
@click.option("--part", "parts", multiple=True, metavar="PATH", help="Another node's folder of A.")
@click.option("--part-b", "parts_b", multiple=True, metavar="PATH", help="Another node's folder of B.")
@o.together(o.component_option, o.config_option, o.family_option, o.running_options)
def diff_command(a: str, b: str, as_json: bool, **options: Any) -> None:
    """Say what differs between two checkpoints.

    They may be of any topology or format.

    \b
    Example:
      ckpttool diff run/iter_0000003 megatron --only model
    """
    with progress_bar() as progress:
        report = diff(a, b, progress=progress, **options)
    finish(report, as_json, show, 0 if report.equal else 1)


def show(report: DiffReport) -> None:
    kinds = Counter(change.change for change in report.tensors)
    summary = [f"{counted(report.compared, 'tensor')} compared"]
    summary += [f"{count} {_WORDS.get(kind, 'with other values')}" for kind, count in kinds.items()]
    summary += [f"largest difference {report.max_abs:.3g}"] * (report.max_abs > 0)
    summary += [f"{counted(len(report.state), 'change')} in the training state"] * bool(report.state)
    say(f"{'Equal' if report.equal else 'Different'}: {', '.join(summary)}")
    say_each("Likely cause", report.likely_causes)
    tensors = [(change.key, _described(change)) for change in sorted(report.tensors, key=lambda c: -(c.max_abs or 0))]
    state = [(change.path, f"{change.a!r:.80} -> {change.b!r:.80}") for change in report.state]
    for rows in (tensors, state):
        say_table(rows[:_ROWS_SHOWN])
        if len(rows) > _ROWS_SHOWN:
            say(f"  and {len(rows) - _ROWS_SHOWN} more; --json lists all")
    say_each("Damaged", report.findings)
    if report.not_compared:
        say(f"Not compared: {', '.join(report.not_compared)}")


def _described(change: TensorChange) -> str:
    if change.change == "reshaped":
        return " -> ".join(str(list(shape or ())) for shape in change.shapes)
    if change.elements is None:
        return _WORDS[change.change]
    text = f"{counted(change.elements, 'element')}, largest {change.max_abs:.3g}, relative {change.max_rel:.3g}"
    if change.relative_l2 is not None and change.cosine is not None:
        text += f"; relative L2 {change.relative_l2:.3g}, cosine {change.cosine:.6f}"
    if change.dtypes[0] != change.dtypes[1]:
        text = f"{change.dtypes[0]} -> {change.dtypes[1]}, {text}"
    return text

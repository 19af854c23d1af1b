"""Defines `ckpttool reshard` and `ckpttool convert`, which differ only in their target."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

import click

from ckpttool.cli import options as o
from ckpttool.cli.output import (
    counted,
    finding_text,
    finish,
    headline,
    progress_bar,
    say,
    say_each,
    say_table,
    size_text,
    step_text,
)
from ckpttool.cli.sections import WritingCommand
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Role
from ckpttool.core.units import byte_count
from ckpttool.formats.registry import WRITTEN
from ckpttool.operations.write.losses import LOSSES
from ckpttool.operations.write.pipeline import convert, reshard
from ckpttool.operations.write.report import Salvage, WriteReport

_DEGREES = {"tp": "Tensor", "pp": "Pipeline", "dp": "Data", "ep": "Expert", "vpp": "Virtual pipeline"}
_FILES_SHOWN = 20

write_options = o.together(
    *(
        click.option(f"--{axis}", type=int, metavar="N", help=f"{what} parallel size.")
        for axis, what in _DEGREES.items()
    ),
    click.option("--pp-layout", type=o.layer_counts, metavar="LAYERS,...", help="Layers on each pipeline stage."),
    click.option("--zero-stage", type=int, metavar="N", help="ZeRO stage."),
    click.option(
        "--set",
        "settings",
        type=o.setting,
        multiple=True,
        metavar="KEY=VALUE",
        help="A writer's own option; see below.",
    ),
    click.option("--like", metavar="PATH", help="A checkpoint of the target job, for its order, groups and arguments."),
    o.component_option,
    o.part_option,
    o.config_option,
    o.family_option,
    o.param_order_option,
    click.option("--allow-loss", multiple=True, metavar="PART", help=f"Accept losing: {', '.join(LOSSES)}."),
    click.option("--dry-run", is_flag=True, help="Say what would be written, and write nothing."),
    click.option("--force", is_flag=True, help="Replace DST, once the new output is whole."),
    click.option("--max-memory", type=byte_count, metavar="SIZE", help="Memory besides the index. [default: 256MiB]"),
    o.parity_options,
    o.running_options,
)


_paths = o.together(click.argument("src"), click.argument("dst"))
to_option = click.option("--to", required=True, metavar="FORMAT", help=f"One of: {', '.join(WRITTEN)}.")


@click.command("reshard", cls=WritingCommand)
@_paths
@write_options
def reshard_command(**options: Any) -> None:
    """Write a checkpoint for another number of GPUs.

    The optimizer's state goes along, and a degree that is left out stays as it is.

    \b
    Example:
      ckpttool reshard run run-tp4 --tp 4 --pp 2 --dp 16
    """
    run_write(reshard, **options)


@click.command("convert", cls=WritingCommand)
@to_option
@_paths
@click.option("--dtype", metavar="TYPE", help="Type of the weights. A wider one is taken from the masters.")
@click.option("--weights-only", is_flag=True, help="Leave out all but the weights.")
@click.option("--merge-lora", is_flag=True, help="Fold the adapter into --base, or the model that it names.")
@click.option(
    "--base", metavar="PATH", help="The model that the job started from: for --merge-lora, or frozen weights."
)
@click.option("--quantise-like", metavar="PATH", help="Store the weights as this FP8 or MXFP4 model does.")
@click.option("--include", multiple=True, metavar="GLOB", help="Take only the parameters whose names match.")
@click.option("--exclude", multiple=True, metavar="GLOB", help="Leave out the parameters whose names match.")
@click.option("--rename", multiple=True, metavar="PATTERN=NEW", help="Replace a regular expression in the names.")
@click.option("--plain", is_flag=True, help="A bare state dict of the weights, for load_state_dict.")
@click.option("--tower", metavar="NAME", help="One tower, such as text or vision, as a model of its own.")
@click.option("--resize-vocab", type=int, metavar="N", help="The new number of tokens. New ones start as the mean.")
@click.option("--lr", type=float, metavar="X", help="The new peak learning rate. Every saved rate is scaled alike.")
@click.option("--step", type=int, metavar="N", help="The new step. The scheduler and the optimizer's count follow.")
@click.option("--consumed-samples", type=int, metavar="N", help="The new data position.")
@click.option("--skip-samples", type=int, metavar="N", help="Move the data position on by so many samples.")
@click.option("--salvage", is_flag=True, help="Write what is whole in a damaged source, and list what is lost.")
@write_options
def convert_command(**options: Any) -> None:
    """Write a checkpoint in another format.

    \b
    Example:
      ckpttool convert run fsdp-run --to dcp --dp 64
      ckpttool convert run weights.safetensors --to safetensors --weights-only --dtype fp32
      ckpttool convert run calmer --to megatron --lr 0.003 --skip-samples 240
    """
    run_write(convert, **options)


def run_write(operation: Callable[..., WriteReport], src: object, dst: str, as_json: bool, **options: Any) -> None:
    with progress_bar() as progress:
        report = operation(src, dst, progress=progress, **options | {"settings": dict(options["settings"])})
    finish(report, as_json, show)


def show(report: WriteReport) -> None:
    say(f"From {headline(report.source)}")
    say_table((own.path, step_text(own.step), f"weight {own.weight:.4g}") for own in report.averaged)
    target = [report.format, str(report.topology), counted(len(report.files), "file"), size_text(report.bytes)]
    say(f"{'Would write' if report.dry_run else 'Wrote'} {report.destination}: {', '.join(filter(None, target))}")
    for path in report.replaces:
        say(f"{'Would delete' if report.dry_run else 'Deleted'} {path}, as --force replaces the destination")
    if len(loads := report.bytes_by_rank) > 1:
        say(f"Shared by {len(loads)} ranks: {size_text(min(loads))} to {size_text(max(loads))} each")
    if report.parity_written:
        say(f"Added {counted(len(report.parity_written), 'parity file')}")
    if report.kept_files:
        say(f"Kept {counted(len(report.kept_files), 'file')} of an interrupted run")
    say_table((part.label, outcome.fate.value, outcome.note) for part, outcome in report.resume.items())
    say_each("Edited", (f"{edit} ({edit.note})" if edit.note else edit for edit in report.edits))
    if report.salvage:
        _show_salvage(report.salvage, report.source.path)
    say_each("Warning", (finding_text(finding, report.source.path) for finding in report.warnings))
    say_each("Assumed", report.assumptions)
    if report.launch:
        say("Launch the job with:")
        say_table((key, str(value)) for key, value in report.launch.items())
    if report.dry_run:
        free = "not known" if report.free_bytes is None else size_text(report.free_bytes)
        say(f"Free space {free}; memory {size_text(report.memory_bytes)} besides the index")
        say_table((file.path, size_text(file.bytes)) for file in report.files[:_FILES_SHOWN])
        if len(report.files) > _FILES_SHOWN:
            say(f"  and {len(report.files) - _FILES_SHOWN} more")


def _show_salvage(salvage: Salvage, home: str) -> None:
    """Names every lost weight, since the user has to find each elsewhere."""
    inside = os.path.join(home, "")
    say_each("Mended while reading", (path.removeprefix(inside) for path in salvage.repaired))
    say_each("From their masters", [some_of(salvage.from_masters)] * bool(salvage.from_masters))
    for cause, names in collected((own.cause.replace(inside, ""), own.name) for own in salvage.lost).items():
        say(f"Lost: {some_of(names, max(4, sum(name.startswith(Role.MODEL) for name in names)))} ({cause})")
    if not salvage.lost:
        say("Nothing is lost.")

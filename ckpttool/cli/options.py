"""Defines the options that several commands share, and parses values as people type them."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])

json_option = click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
workers_option = click.option("--workers", type=click.IntRange(1), metavar="N", help="Threads that read and write.")
device_option = click.option("--device", default="auto", metavar="DEVICE", help="auto, cpu, cuda[:N] or torch:cpu.")
part_option = click.option(
    "--part", "parts", multiple=True, metavar="PATH", help="Another node's folder of the same checkpoint."
)
component_option = click.option(
    "--component", metavar="NAME", help="One component of a save that has several, as inspect lists them."
)
config_option = click.option(
    "--config", metavar="FILE", help="A Hugging Face config.json, if the source records no model."
)
family_option = click.option(
    "--family", multiple=True, metavar="FILE", help="A YAML file with model families of your own."
)
param_order_option = click.option(
    "--param-order", metavar="FILE", help="Parameter names in the optimizer's order, for state stored without names."
)
quick_option = click.option("--quick", is_flag=True, help="Check the files and the index, and read no tensor data.")
resumable_option = click.option(
    "--resumable", is_flag=True, help="Also require the step, the scheduler and the optimizer's state."
)


def together(*options: Callable[[Command], Command]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


parity_options = together(
    click.option("--parity", type=int, metavar="N", help="Also write erasure codes, so that any N files may be lost."),
    click.option("--ranks-per-node", type=int, metavar="N", help="For --parity to survive a node's loss. [default: 8]"),
)
running_options = together(device_option, workers_option, json_option)
reading_options = together(component_option, part_option, param_order_option, running_options)


def layer_counts(text: str) -> tuple[int, ...]:
    """Parses `8,8,7`, or with a repeat, `7,8*14,7`."""
    parts = [re.fullmatch(r"\s*(\d+)(?:\s*[*x]\s*(\d{1,4}))?\s*", part) for part in text.split(",")]
    if not all(parts):
        raise ValueError(f"{text!r} is not a list of layer counts such as 8,8,7")
    return tuple(int(part[1]) for part in parts if part for _ in range(int(part[2] or 1)))


def setting(text: str) -> tuple[str, str]:
    key, equals, value = text.partition("=")
    if not equals or not key.strip():
        raise ValueError(f"{text!r} is not KEY=VALUE")
    return key.strip().replace("-", "_"), value

"""Completes the values of options in a shell. It is imported only when a shell asks."""

from __future__ import annotations

from collections.abc import Sequence

import click
from click.shell_completion import BashComplete, CompletionItem, add_completion_class

from ckpttool.core.tensors import Role
from ckpttool.formats.registry import WRITTEN
from ckpttool.operations.write.losses import LOSSES
from ckpttool.training.optimizers.builtin import ADAM

_PATHS = ("PATH", "FILE", "COMMAND")
_WORDS: dict[str, Sequence[str]] = {
    "FORMAT": tuple(WRITTEN),
    "TYPE": ("bfloat16", "float16", "float32"),
    "PART": LOSSES,
    "ROLE": (Role.MODEL, Role.MASTER, *ADAM.roles, Role.EXTRA, "state"),
    "DEVICE": ("auto", "cpu", "cuda", "torch:cpu"),
}
"""By an option's metavar."""
_BASH_SPLITS_AT = ("=", ":")


def complete_values(group: click.Group) -> None:
    context = click.Context(group)
    for command in filter(None, (group.get_command(context, name) for name in group.list_commands(context))):
        for parameter in command.params:
            if isinstance(parameter, click.Argument) or parameter.metavar in _PATHS:
                parameter.type = click.Path()
            elif parameter.metavar in _WORDS:
                parameter.type = click.Choice(_WORDS[parameter.metavar])
    add_completion_class(_Bash)


class _Bash(BashComplete):
    """bash cuts `--set KEY=VALUE` and `s3://bucket` into several words, which would pass for further arguments."""

    def get_completion_args(self) -> tuple[list[str], str]:
        before, incomplete = super().get_completion_args()
        words, continues = list[str](), False
        for word in (*before, incomplete):
            if words and (continues or word in _BASH_SPLITS_AT):
                words[-1] += word
            else:
                words.append(word)
            continues = word in _BASH_SPLITS_AT
        return words[:-1], words[-1]

    def get_completions(self, args: list[str], incomplete: str) -> list[CompletionItem]:
        """bash replaces only what follows the last colon."""
        typed = incomplete.rpartition("=")[2].rfind(":") + 1
        return [CompletionItem(item.value[typed:], item.type) for item in super().get_completions(args, incomplete)]

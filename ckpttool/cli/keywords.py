"""Rewords a message for a caller in Python. Each option's keyword and kind come from the command line itself."""

from __future__ import annotations

import re
from functools import cache

import click

from ckpttool.cli import COMMANDS, load_command
from ckpttool.formats.registry import TARGETS
from ckpttool.operations.write.losses import LOSSES

_OPTION = re.compile(r"(?<![\w/.-])(--[a-z][a-z-]*)(?![\w/=-])(?: (?!--)([\w.+=-]*\w))?")
_WITHOUT_KEYWORD = ("--json", "--html", "--all")
_AS_IT_IS = re.compile(r"[A-Z]+|-?\d[\d.]*(e-?\d+)?")
"""A placeholder, or a number."""
_WORDS = {"--to": TARGETS, "--allow-loss": LOSSES, "--device": ("cpu", "cuda", "auto")}
_DTYPE = re.compile(r"(b?float|bf|fp)\d+")


def in_keywords(message: str) -> str:
    """Turns `add --allow-loss vocab` into `add allow_loss="vocab"`. Another program's flags stay as they are."""
    return _OPTION.sub(_reworded, message) if "--" in message else message


@cache
def options() -> dict[str, click.Option]:
    own = (option for name in COMMANDS for option in load_command(name).params if isinstance(option, click.Option))
    return {option.opts[0]: option for option in own if option.opts[0] not in _WITHOUT_KEYWORD}


def _reworded(match: re.Match[str]) -> str:
    flag, word = match[1], match[2] or ""
    if (option := options().get(flag)) is None:
        return match[0]
    rest = word and f" {word}"
    if option.is_flag:
        return f"{option.name}=True{rest}"
    if flag == "--set" and word:
        key, equals, value = word.partition("=")
        return f'{option.name}={{"{key}": {_literal(value)}}}' if equals else f'{option.name}["{key}"]'
    if _AS_IT_IS.fullmatch(word) or word in _WORDS.get(flag, ()) or (flag == "--dtype" and _DTYPE.fullmatch(word)):
        return f"{option.name}={_literal(word)}"
    return f"`{option.name}`{rest}"


def _literal(word: str) -> str:
    return word.title() if word in ("true", "false") else word if _AS_IT_IS.fullmatch(word) else f'"{word}"'

"""Makes docs/options.md from the command line. `python -m tests.options_page` writes it."""

import click

from ckpttool.cli import COMMANDS, load_command
from tests.corpus import ROOT

PAGE = ROOT / "docs/options.md"
SHARES_OPTIONS_OF = dict.fromkeys(("convert", "average", "prepare"), "reshard")
HEAD = """# Options

<!-- python -m tests.options_page -->

This page is made from the command line. `ckpttool COMMAND --help` adds an example, and the keys of `--set`.
"""


def rows(name):
    command = load_command(name)
    context = click.Context(command)
    records = (option.get_help_record(context) for option in command.params if isinstance(option, click.Option))
    return [f"| `{flag}` | {' '.join(text.split())} |".replace("|sha", "\\|sha") for flag, text in records]


def section(name):
    command, base = load_command(name), SHARES_OPTIONS_OF.get(name)
    arguments = command.collect_usage_pieces(click.Context(command))[1:]
    own = [row for row in rows(name) if not base or row not in rows(base)]
    also = f" It also takes the options of [`{base}`](#{base})." if base else ""
    usage = f"`{' '.join([name, *arguments])}`: {command.help.splitlines()[0]}{also}"
    return "\n".join([f"\n## {name}\n", usage, "", "| Option | Meaning |", "|---|---|", *own, ""])


def page():
    return HEAD + "".join(map(section, COMMANDS))


if __name__ == "__main__":
    PAGE.write_text(page())

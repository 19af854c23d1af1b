"""The manual as data, and the folder in which its commands run."""

import os
import re
import runpy
import shlex
import subprocess
from dataclasses import dataclass

import click

from ckpttool.cli import COMMANDS, cli
from tests.corpus import ROOT

PAGES = {str(path.relative_to(ROOT)): path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/**/*.md")]}
PAGES = dict(sorted(PAGES.items()))
GUIDES = [page for page in PAGES if page.startswith("docs/guides/")]
_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
_CALL = re.compile(r"(?<![\w./-])ckpttool ((?:'[^']*'|\"[^\"]*\"|[^\n#&|;)])+)")


@dataclass(frozen=True)
class Step:
    line: str
    printed: str | None = None
    """What a transcript shows, on stdout and stderr together."""

    def shows(self, output):
        lines = ("(?:.*\n)+" if line == "..." else re.escape(line) + "\n" for line in self.printed.splitlines())
        return re.fullmatch("".join(lines), output) is not None


def make_examples(folder):
    runpy.run_path(str(ROOT / "scripts/examples"))["main"](folder)


def blocks(text, *languages):
    return [body for language, body in _BLOCK.findall(text) if language in languages or not languages]


def spans(text):
    """The inline code of a page."""
    return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", _BLOCK.sub("", text).replace("\\|", "|"))]


def section(page, heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", PAGES[page], re.DOTALL | re.MULTILINE)[1]


def table_rows(text, first_heading):
    """The rows of every table whose first column has a heading that matches, as lists of cells."""
    tables = re.findall(rf"^\| (?:{first_heading}) \|.*\n\|[-|]+\n((?:\|.*\n)+)", text, re.MULTILINE)
    return [re.split(r"(?<!\\)\|", row)[1:-1] for table in tables for row in table.splitlines()]


def steps(text):
    """The commands of a page's `sh` and `console` blocks. A `bash` block is a launch script."""
    for language, body in _BLOCK.findall(text):
        if language == "sh":
            yield from map(Step, body.splitlines())
        elif language == "console":
            for transcript in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                yield Step(*transcript.split("\n", 1))


def follow(text, run):
    for step in steps(text):
        program, *arguments = shlex.split(step.line, comments=True)
        if (
            program != "ckpttool"
            # `tests/engine/distributed/test_manual.py` runs torchrun, and `test_packaging.py` pip and the demo
        ):
            script = arguments[0] if program == "python" else program
            assert program in ("torchrun", "pip") or (ROOT / script).is_file(), step.line
        elif step.printed is None:
            assert (done := run(*arguments)).exit_code == 0, f"{step.line}\n{done.output}"
        else:
            assert step.shows(output := run(*arguments).output), f"$ {step.line}\n{output}"


def launch(script, folder, programs):
    """Runs a launch script on the run `crashed`. `programs` has ckpttool; the job only waits for the first metrics."""
    (folder / "bin").mkdir()
    (folder / "bin/torchrun").write_text('#!/bin/sh\necho "$@"\nuntil [ -e run.prom ]; do sleep 0.1; done\n')
    (folder / "bin/torchrun").chmod(0o755)
    variables = {"RUN": "crashed", "PATH": f"{folder / 'bin'}:{programs}:{os.defpath}"}
    done = subprocess.run(
        ["bash", "-ec", script], cwd=folder, env=variables, capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def calls(script):
    """The arguments of each call of ckpttool in some shell text. A shell variable stands as 1."""
    return [shlex.split(re.sub(r"\$\w+", "1", found)) for found in _CALL.findall(script)]


def command(name):
    return cli.get_command(click.Context(cli), name)


def parse(arguments):
    """Raises as the command line does if it would not accept these."""
    assert arguments[0] in COMMANDS, arguments
    command(arguments[0]).make_context(arguments[0], arguments[1:])


def flags_of(name):
    return {flag for option in command(name).params if isinstance(option, click.Option) for flag in option.opts}

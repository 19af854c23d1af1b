"""Prints results to the terminal."""

from __future__ import annotations

import json
import os
import re
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NoReturn, TypeVar

import click

from ckpttool.core.findings import Finding, some_of
from ckpttool.core.state import Part
from ckpttool.engine.workers import Progress
from ckpttool.formats.registry import TARGETS
from ckpttool.operations.results import Identity, Result

if TYPE_CHECKING:
    from ckpttool.operations.inspect.pickled_names import PickledName
    from ckpttool.operations.runs.latest import LatestReport
    from ckpttool.operations.runs.prepare import PrepareReport
    from ckpttool.operations.verify.component_reports import ComponentInfo

R = TypeVar("R", bound=Result)
_COLLECTED = ContextVar[list[str] | None]("collected", default=None)
_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f\u061c\u200e\u200f\u2028-\u202e\u2066-\u2069]")


def visible(text: str) -> str:
    """Spells out the control characters in a text."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def say(line: str = "", err: bool = False) -> None:
    """Prints a line. Names come from the checkpoint, and must not be able to drive the terminal."""
    encoding = getattr(sys.stderr if err else sys.stdout, "encoding", None) or "utf-8"
    text = visible(line.rstrip(" "))
    if (lines := _COLLECTED.get()) is not None:
        lines.append(text)
    else:
        click.echo(text.encode(encoding, "backslashreplace").decode(encoding), err=err)


@contextmanager
def collecting() -> Iterator[list[str]]:
    """Keeps the lines that the block says, and prints none."""
    token = _COLLECTED.set(lines := list[str]())
    try:
        yield lines
    finally:
        _COLLECTED.reset(token)


def show_path(report: LatestReport | PrepareReport) -> None:
    """Prints a command's answer. A script gets the name as it is, and a terminal gets it made safe."""
    if (path := report.path) is not None:
        say(path) if sys.stdout.isatty() or _COLLECTED.get() is not None else click.echo(os.fsencode(path))


def print_json(value: Any, one_line: bool = False) -> None:
    click.echo(json.dumps(value, indent=None if one_line else 2, allow_nan=False))


def finish(report: R, as_json: bool, show: Callable[[R], None], exit_code: int = 0) -> NoReturn:
    """Prints a command's result, and ends the command."""
    print_json(report.to_json()) if as_json else show(report)
    raise click.exceptions.Exit(exit_code)


def say_each(label: str, lines: Iterable[object]) -> None:
    for line in lines:
        say(f"{label}: {line}")


def say_table(rows: Iterable[Sequence[str]], indent: str = "  ") -> None:
    rows = list(rows)
    widths = [max(len(row[i]) for row in rows if i < len(row)) for i in range(max(map(len, rows), default=0))]
    for row in rows:
        say(indent + "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False)))


def size_text(count: float) -> str:
    for unit in ("bytes", "kB", "MB", "GB", "TB"):
        if count < 999.5 or unit == "TB":
            break
        count /= 1000
    return f"{count:.3g} {unit}" if count < 999.5 else f"{count:.0f} {unit}"


def step_text(step: int | None) -> str:
    return "no step" if step is None else f"step {step}"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def headline(about: Identity) -> str:
    if about.format is None:
        return about.path
    words = [" ".join(filter(None, (TARGETS[about.format].title, about.dialect)))]
    words += [f"step {about.step}"] * (about.step is not None) + [str(about.topology)]
    words += [counted(about.files, "file"), size_text(about.bytes)] if about.files else []
    return ", ".join(filter(None, words))


def parts_text(present: Mapping[Part, bool]) -> str:
    there, absent = (", ".join(part.label for part in Part if present[part] is wanted) for wanted in (True, False))
    return f"{there}; absent: {absent}" if absent else there


def component_row(component: ComponentInfo) -> list[str]:
    size = f"{counted(component.files, 'file')}, {size_text(component.bytes)}" if component.files else ""
    return [component.name, component.format, component.holds, size]


def finding_text(finding: Finding, home: str) -> str:
    """Words a finding, with the paths inside the checkpoint made relative to it."""
    prefix = os.path.join(home, "")
    file = finding.file and finding.file.removeprefix(prefix)
    return f"{replace(finding, file=file, message=finding.message.replace(' ' + prefix, ' '))} [{finding.code.value}]"


def pickled_text(name: PickledName, home: str) -> str:
    files = some_of((file.removeprefix(os.path.join(home, "")) for file in name.files), 2)
    return f"{name.name} is pickled in {files}: not run here, but a framework that loads the checkpoint would"


class _Bar:
    def __init__(self) -> None:
        self._bar: Any = None
        self._lock = threading.Lock()

    def begin(self, label: str, total_bytes: int) -> None:
        from tqdm import tqdm

        self.close()
        self._bar = tqdm(desc=label, total=total_bytes, unit="B", unit_scale=True, leave=False, file=sys.stderr)

    def advance(self, count: int) -> None:
        with self._lock:
            self._bar.update(count)

    def close(self) -> None:
        if self._bar is not None:
            self._bar.close()


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    """Shows a bar on a terminal only: a job's log should not fill with redrawn bars."""
    bar = _Bar()
    try:
        yield bar if sys.stderr.isatty() else None
    finally:
        bar.close()

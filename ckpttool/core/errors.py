"""Defines every error that ckpttool raises on purpose, with the exit code that it stands for."""

from __future__ import annotations

import os
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from ckpttool.core.findings import Code, Finding

_FINDINGS_SHOWN = 10
_PACKAGE = os.path.dirname(os.path.dirname(__file__))


class CkpttoolError(Exception):
    """The command could not run. That says nothing about the checkpoint's health."""

    exit_code = 2
    reworded: str | None = None
    """The message for a caller in Python, once the error has left a public function."""

    def __str__(self) -> str:
        return self.reworded or super().__str__()


class NotACheckpointError(CkpttoolError):
    """The path does not exist, or holds nothing that is recognised."""


class UnsupportedError(CkpttoolError):
    """The checkpoint uses something that is recognised and not handled, or is over a limit."""


class OtherOptimizerError(UnsupportedError):
    """The optimizer's state cannot follow a write, and all else can."""


class UsageError(CkpttoolError):
    """The request is impossible, ambiguous or unsafe. The message says which option settles it."""


class StorageError(CkpttoolError):
    """The storage failed: no permission, no room, an I/O error, a source that changed while it was read."""


class DamagedError(CkpttoolError):
    """The checkpoint is damaged or incomplete."""

    exit_code = 1

    def __init__(self, *findings: Finding) -> None:
        super().__init__(*findings)
        self.findings = findings

    def __str__(self) -> str:
        lines = [str(finding) for finding in self.findings[:_FINDINGS_SHOWN]]
        if len(self.findings) > _FINDINGS_SHOWN:
            lines.append(f"and {len(self.findings) - _FINDINGS_SHOWN} more")
        return self.reworded or "\n".join(lines)


def damaged(code: Code, message: str, file: str | None = None, *tensors: str) -> DamagedError:
    return DamagedError(Finding(code, message, file, tensors))


@contextmanager
def unless_malformed(complaint: str) -> Iterator[None]:
    """Turns errors into messages, around code that walks a file's own values, which may be absent or of any type.

    Such an error may as well be a slip in that code, and nothing here can tell the two apart. So neither is blamed.
    """
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        frames = traceback.extract_tb(error.__traceback__)
        ours = next(frame for frame in reversed(frames) if frame.filename.startswith(_PACKAGE))
        where = f"ckpttool/{Path(ours.filename).relative_to(_PACKAGE).as_posix()}:{ours.lineno}"
        message = (
            f"either {complaint}, or this is a bug in ckpttool ({type(error).__name__}: {error!s:.300}, at {where}). "
            "It is no sign of damage. If the framework loads the checkpoint, please report it to ckpttool's "
            "maintainers, with the output under CKPTTOOL_TRACEBACK=1"
        )
        if os.environ.get("CKPTTOOL_TRACEBACK"):
            message += "\n" + "".join(traceback.format_exception(error)).rstrip()
        raise UnsupportedError(message) from error

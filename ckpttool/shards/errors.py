"""Every error that ckpttool raises on purpose, with the exit code that it stands for."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from ckpttool.shards.findings import Code, Finding

_FINDINGS_SHOWN = 10


class CkpttoolError(Exception):
    """The command could not run. Says nothing about the checkpoint's health."""

    exit_code = 2


class NotACheckpointError(CkpttoolError):
    """The path does not exist, or holds nothing that is recognised."""


class UnsupportedError(CkpttoolError):
    """The checkpoint uses something that is recognised and not handled, or is over a limit."""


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
        return "\n".join(lines)


def damaged(code: Code, message: str, file: str | None = None, *tensors: str) -> DamagedError:
    return DamagedError(Finding(code, message, file, tensors))


@contextmanager
def unless_malformed(complaint: str) -> Iterator[None]:
    """Around code that walks a file's own values, any of which may be absent or of another type than it should be."""
    try:
        yield
    except (LookupError, TypeError, ValueError, AttributeError, ArithmeticError, RecursionError) as error:
        raise UnsupportedError(f"{complaint} ({type(error).__name__}: {error!s:.300})") from error

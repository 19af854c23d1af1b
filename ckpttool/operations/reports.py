"""Writes the pages and metrics that a command makes for people and for monitoring."""

from __future__ import annotations

import os

from ckpttool.core.errors import UsageError
from ckpttool.storage.commit.staging import replace_file


def ensure_replaceable(path: str, option: str, suffixes: tuple[str, ...], opening: str) -> None:
    """A slip of the hand must not cost a checkpoint: only a file of the same kind is replaced."""
    if not path:
        raise UsageError(f"{option} needs a file name")
    if not os.path.exists(path):
        return
    if not os.path.isfile(path):
        raise UsageError(f"{option} {path} is not a regular file")
    if not path.lower().endswith(suffixes):
        with open(path, "rb") as file:
            if file.read(len(opening)) not in (b"", opening.encode()):
                raise UsageError(f"{option} {path} exists and is no earlier report; name a {suffixes[0]} file")


def write_report(path: str, text: str) -> None:
    replace_file(path, text.encode("utf-8", "backslashreplace"))

"""Defines what an unfinished write leaves for the next run: which job it was, and a receipt for each whole file."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import TypeVar

JOB = "job.json"
JOURNAL = ".journal.ckpttool-partial"
"""The journal's folder, inside output that is written in place."""


@dataclass(frozen=True)
class Job:
    identity: str
    """A digest of the source's files and the options. Receipts of another job count for nothing."""
    paths: Sequence[str]
    """All that it writes, in the order in which that appears."""

    @property
    def is_one_file(self) -> bool:
        return list(self.paths) == [""]


@dataclass(frozen=True)
class Receipt:
    path: str
    version: str
    """Of the file as it was left, so that one which was touched since is written again."""
    digests: list[str]
    crc32: int | None = None

    @property
    def name(self) -> str:
        return hashlib.sha256(self.path.encode(errors="surrogatepass")).hexdigest()[:32] + ".receipt"


Entry = TypeVar("Entry", Job, Receipt)


def encoded(entry: Job | Receipt) -> bytes:
    return json.dumps(asdict(entry)).encode()


def decoded(data: bytes, kind: type[Entry]) -> Entry | None:
    """Returns None for an entry that a kill has torn."""
    import msgspec  # only a rerun finds a journal

    try:
        return msgspec.convert(json.loads(data), kind)  # msgspec's own parser refuses a path that is not UTF-8
    except (ValueError, msgspec.ValidationError):
        return None

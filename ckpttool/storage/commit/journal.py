"""What an unfinished write leaves for the next run: which job it was, and a receipt for each file that is whole."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from ckpttool.core.arrays.records import read_bytes
from ckpttool.storage.files import File

JOB = "job.json"
JOURNAL = ".journal.ckpttool-partial"
"""Its folder, inside output that is written in place."""


@dataclass(frozen=True)
class Job:
    identity: str
    """A digest of the source's files and the options. Receipts of another job count for nothing."""
    paths: Sequence[str]
    """All that it writes, in the order in which that appears."""

    @property
    def is_one_file(self) -> bool:
        return list(self.paths) == [""]

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def read(file: File | None) -> Job | None:
        return Job.parse(read_bytes(file)) if file else None

    @staticmethod
    def parse(data: bytes) -> Job | None:
        try:
            return Job(**json.loads(data))
        except (ValueError, TypeError):
            return None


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

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def parse(data: bytes) -> Receipt | None:
        """A kill may have torn the last ones."""
        try:
            return Receipt(**json.loads(data))
        except (ValueError, TypeError):
            return None


def read_receipts(files: Iterable[File]) -> Mapping[str, Receipt]:
    """By output path."""
    receipts = (Receipt.parse(read_bytes(file)) for file in files if file.name.endswith(".receipt"))
    return {receipt.path: receipt for receipt in receipts if receipt}

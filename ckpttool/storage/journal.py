"""What an unfinished write leaves for the next run: which job it was, and a receipt for each file that is whole."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass

from ckpttool.shards.records import read_bytes
from ckpttool.storage.files import File

JOB = "job.json"


@dataclass(frozen=True)
class Job:
    identity: str
    """A digest of the source's files and the options. Receipts of another job count for nothing."""
    paths: Sequence[str]
    """All that it writes, in the order in which that appears."""

    def to_bytes(self) -> bytes:
        return json.dumps(asdict(self)).encode()

    @staticmethod
    def read(file: File | None) -> Job | None:
        try:
            return Job(**json.loads(read_bytes(file))) if file else None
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


def read_receipts(files: Iterable[File]) -> Mapping[str, Receipt]:
    """By output path. A kill may have torn the last ones."""
    receipts = {}
    for file in (file for file in files if file.name.endswith(".receipt")):
        try:
            receipt = Receipt(**json.loads(read_bytes(file)))
        except (ValueError, TypeError):
            continue
        receipts[receipt.path] = receipt
    return receipts

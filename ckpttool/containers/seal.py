"""The seal: a JSON manifest of each file's size and block digests. `docs/seal.md` describes it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ckpttool.containers.text import read_json
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code

SEAL = "ckpttool-seal.json"
VERSION = 1
FileKind = Literal["data", "config", "other"]


@dataclass(frozen=True)
class SealedFile:
    kind: FileKind
    size: int
    block_size: int
    blocks: Sequence[str]
    crc32: int | None = None

    @property
    def is_consistent(self) -> bool:
        """For one that was read, whose fields may be of any type."""
        return (
            type(self.size) is type(self.block_size) is int
            and type(self.crc32) in (int, type(None))
            and self.size >= 0 < self.block_size
            and isinstance(self.blocks, list)
            and len(self.blocks) == -(-self.size // self.block_size)
            and all(isinstance(block, str) for block in self.blocks)
        )


@dataclass(frozen=True)
class Manifest:
    algorithm: str
    files: Mapping[str, SealedFile]
    """By path relative to the manifest."""

    def to_bytes(self) -> bytes:
        files = {path: _fields(file) for path, file in sorted(self.files.items())}
        body = {"format": "ckpttool-seal", "version": VERSION, "algorithm": self.algorithm}
        head = json.dumps(body | {"digest": _digest(body | {"files": files})})[:-1]
        lines = (f"{json.dumps(path)}: {json.dumps(file)}" for path, file in files.items())
        return (head + ', "files": {\n' + ",\n".join(lines) + "\n}}\n").encode()


def seal_name(file_name: str | None) -> str:
    """A one-file checkpoint's seal lies beside it, under its name."""
    return f"{file_name}.{SEAL}" if file_name else SEAL


def _fields(file: SealedFile) -> dict[str, Any]:
    return {name: value for name, value in asdict(file).items() if value is not None}


def _digest(body: Mapping[str, Any]) -> str:
    """Of the content and not the text, so that a change of line endings is no damage."""
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_manifest(source: Source) -> Manifest:
    try:
        body = read_json(source)
        if body["version"] > VERSION:
            raise UnsupportedError(f"{source.path} is a seal of version {body['version']}; upgrade ckpttool")
        if body.pop("digest") != _digest(body):
            raise ValueError("its content does not match its own digest")
        files = {path: SealedFile(**file) for path, file in body["files"].items()}
        for path, file in files.items():
            if not file.is_consistent:
                raise ValueError(f"the blocks of {path} do not match its size")
        if not isinstance(body["algorithm"], str):
            raise ValueError("it names no hash")
        return Manifest(body["algorithm"], files)
    except (DamagedError, KeyError, TypeError, ValueError, AttributeError) as error:
        cause = error.findings[0].message if isinstance(error, DamagedError) else error
        raise damaged(
            Code.SEAL_CORRUPT, f"is damaged ({cause}); delete it to verify without it", source.path
        ) from error

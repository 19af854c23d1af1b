"""Reads and writes the seal, a JSON manifest of each file's size and block digests. `docs/seal.md` describes it."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal

from ckpttool.containers.text import EncodingError, read_json
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.state import Edit

SEAL = "ckpttool-seal.json"
PARITY = "ckpttool-parity"
VERSION = 1
FileKind = Literal["data", "config", "other"]


@dataclass(frozen=True)
class SealedFile:
    kind: FileKind
    size: int
    block_size: int
    blocks: Sequence[str]
    crc32: int | None = None


@dataclass(frozen=True)
class Manifest:
    algorithm: str
    files: Mapping[str, SealedFile]
    """By path relative to the manifest."""
    edits: Sequence[Edit] = ()
    """Oldest first. A reader that does not know this field passes over it."""

    def to_bytes(self) -> bytes:
        files = {path: _fields(file) for path, file in sorted(self.files.items())}
        body: dict[str, Any] = {"format": "ckpttool-seal", "version": VERSION, "algorithm": self.algorithm}
        body |= {"edits": list(map(asdict, self.edits))} if self.edits else {}
        head = json.dumps(body | {"digest": _digest(body | {"files": files})})[:-1]
        lines = (f"{json.dumps(path)}: {json.dumps(file)}" for path, file in files.items())
        return (head + ', "files": {\n' + ",\n".join(lines) + "\n}}\n").encode()


@dataclass(frozen=True)
class _Header:
    version: int


def seal_name(file_name: str | None) -> str:
    """Returns the seal's file name. That of a one-file checkpoint lies beside it, under its name."""
    return f"{file_name}.{SEAL}" if file_name else SEAL


def _fields(file: SealedFile) -> dict[str, Any]:
    return {name: value for name, value in asdict(file).items() if value is not None}


def _digest(body: Mapping[str, Any]) -> str:
    """Hashes the content and not the text, so that a change of line endings is no damage."""
    return hashlib.sha256(json.dumps(body, sort_keys=True, separators=(",", ":")).encode()).hexdigest()


def read_manifest(source: Source) -> Manifest:
    from ckpttool.containers.typed import typed  # msgspec is slow to import, and most saves have no seal

    def corrupt(cause: object) -> DamagedError:
        return damaged(Code.SEAL_CORRUPT, f"is damaged ({cause}); delete it to verify without it", source.path)

    try:
        body = read_json(source)
    except DamagedError as error:
        raise corrupt(error.findings[0].message) from error
    except EncodingError as error:
        raise corrupt("it is not ASCII, as it was written") from error
    if (version := typed(body, _Header, corrupt).version) > VERSION:
        raise UnsupportedError(f"{source.path} is a seal of version {version}; upgrade ckpttool")
    if body.pop("digest", None) != _digest(body):
        raise corrupt("its content does not match its own digest")
    manifest = typed(body, Manifest, corrupt)
    for path, file in manifest.files.items():
        if not (file.size >= 0 < file.block_size and len(file.blocks) == -(-file.size // file.block_size)):
            raise corrupt(f"the blocks of {path} do not match its size")
    return manifest

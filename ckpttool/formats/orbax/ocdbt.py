"""Lists where each value of an OCDBT database lies.

tensorstore decodes the manifest and the nodes of the B-tree, and checks their CRC-32C. It is handed their bytes and
opens no file, so paths stay inside the checkpoint, and the values are read as any other record is.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any
from urllib.parse import unquote

from ckpttool.containers.signatures import wrong_content
from ckpttool.containers.torch.read import checked_bytes
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.core.errors import DamagedError, UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.core.limits import NESTING
from ckpttool.formats.orbax import MANIFEST
from ckpttool.storage.files import Folder


def read_database(folder: Folder) -> dict[str, Record]:
    manifest = folder.require(MANIFEST)
    versions = _decoded(Record(manifest, 0, manifest.size), MANIFEST, None)["versions"]
    root = versions[-1]["root"].get("location") if versions else None
    return dict(_entries(folder, root, b"", set())) if root else {}


def _entries(
    folder: Folder, location: str, prefix: bytes, seen: set[str], depth: int = 0
) -> Iterator[tuple[str, Record]]:
    name, record = _located(folder, location)
    if location in seen:
        raise damaged(Code.FILE_CORRUPT, "has a node that the tree reaches twice", record.source.path)
    seen.add(location)
    at_the_start = f"{location.rsplit(':', 2)[0]}:0:{record.length}"
    for entry in _decoded(record, name, at_the_start)["entries"]:
        if "location" in entry:
            inner, deeper = prefix + entry["subtree_common_prefix"], NESTING.check(depth + 1, record.source.path)
            yield from _entries(folder, entry["location"], inner, seen, deeper)
        elif (data := entry.get("inline_value")) is not None:
            yield _text(prefix + entry["key"]), Record(InMemory(data, record.source.path), 0, len(data))
        else:
            yield _text(prefix + entry["key"]), _located(folder, entry["indirect_value"])[1]


def _text(key: bytes) -> str:
    return key.decode(errors="backslashreplace")


def _located(folder: Folder, location: str) -> tuple[str, Record]:
    _, base, relative, offset, length = location.split(":")
    file = folder.require(name := unquote(base) + unquote(relative))
    if (needed := int(offset) + int(length)) > file.size:
        raise damaged(Code.FILE_SHORT, f"has {file.size} bytes, and needs {needed}", file.path)
    return name, Record(file, int(offset), int(length))


def _decoded(record: Record, name: str, location: str | None) -> Mapping[str, Any]:
    try:
        import tensorstore
    except ImportError:
        remedy = "pip install 'ckpttool[orbax]'"
        raise UnsupportedError(f"{record.source.path} is Orbax's database, which needs tensorstore: {remedy}") from None
    if finding := wrong_content(record):
        raise DamagedError(finding)
    store = tensorstore.KvStore.open("memory://").result()
    try:
        store[name] = checked_bytes(record)
        decoded: Mapping[str, Any] = tensorstore.ocdbt.dump(store, location).result()
    except ValueError as error:
        cause = str(error).partition(" [")[0].rpartition(": ")[2]
        raise damaged(Code.FILE_CORRUPT, f"is no valid part of a database: {cause:.200}", record.source.path) from error
    return decoded

"""Reads Megatron's `integrity.json`, which has one digest for each whole file."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping

from ckpttool.containers.seal import Manifest, SealedFile
from ckpttool.containers.text import read_json
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code


def read_integrity(source: Source, sizes: Mapping[str, int]) -> Manifest:
    """It has no sizes; the present ones stand in."""
    body = read_json(source)
    digests = body.get("files")
    if not isinstance(digests, dict):
        raise damaged(Code.SEAL_CORRUPT, "lists no files", source.path)
    algorithm = body.get("algorithm", "sha256")
    if not all(isinstance(text, str) for text in (algorithm, *digests.values())):
        raise damaged(Code.SEAL_CORRUPT, "has a digest or a hash's name that is not text", source.path)
    files = {}
    for name, digest in digests.items():
        # An empty file has no block. One that should not be empty shows as having changed its size.
        size = sizes.get(name, 0) or int(digest != hashlib.sha256().hexdigest())
        files[name] = SealedFile("data", size, max(size, 1), [digest] if size else [])
    return Manifest(algorithm, files)

"""Tells an outdated seal from damage, since a job may save again under a tag that was sealed.

File times alone do not tell, since a copy gives every file a new one. So the large files must all have changed too.
"""

from __future__ import annotations

from collections.abc import Mapping

from ckpttool.containers.seal import Manifest, SealedFile
from ckpttool.containers.zip.structs import END, END_MAGIC, LOCAL_MAGIC
from ckpttool.core.arrays.records import read_bytes
from ckpttool.engine.checksums.digests import Hashing
from ckpttool.storage.files import File

_FILES_SAMPLED = 8
_LARGE_SHARE = 4
"""A file of less than this fraction of the largest may well be saved again unchanged."""


def is_newer(seal: File, manifest: Manifest, present: Mapping[str, File]) -> bool:
    """Tells whether all data files were written after the seal."""
    times = [file.modified_ns for path, file in present.items() if manifest.files[path].kind == "data"]
    return bool(times) and min(times) > seal.modified_ns


def is_outdated(seal: File, manifest: Manifest, present: Mapping[str, File]) -> bool:
    """Tells whether the save was written again. `present` has its components' files, by their paths in the manifest."""
    if not is_newer(seal, manifest, present):
        return False
    data = {path: file for path, file in present.items() if manifest.files[path].kind == "data"}
    by_size = sorted(data, key=lambda path: -manifest.files[path].size)[:_FILES_SAMPLED]
    large = [p for p in by_size if manifest.files[p].size * _LARGE_SHARE >= manifest.files[by_size[0]].size]
    known = {digest for sealed in manifest.files.values() for digest in sealed.blocks[-1:]}
    return all(_is_rewritten(data[path], manifest.files[path], manifest.algorithm, known, len(large)) for path in large)


def _is_rewritten(file: File, sealed: SealedFile, algorithm: str, last_blocks: set[str], witnesses: int) -> bool:
    """Tells a new file from a damaged one. A new zip has new CRCs at its end, and others must differ at both ends."""
    if file.size != sealed.size or not file.size:
        return witnesses > 1 or file.size > sealed.size or _ends_as_a_zip(file)
    hashing, last = Hashing(algorithm, sealed.block_size), len(sealed.blocks) - 1
    if hashing.digest(file, last) in last_blocks:  # unchanged, or swapped with another rank's
        return False
    if read_bytes(file, 0, min(file.size, len(LOCAL_MAGIC))) == LOCAL_MAGIC:
        return True
    return hashing.digest(file, 0) != sealed.blocks[0] if last else witnesses > 1


def _ends_as_a_zip(file: File) -> bool:
    """A file that was cut short does not. A new save that is a little smaller does."""
    return file.size >= END.size and read_bytes(file, file.size - END.size).startswith(END_MAGIC)

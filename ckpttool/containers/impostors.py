"""Say what a file is when it is not what its name promises."""

from __future__ import annotations

from ckpttool.shards.errors import DamagedError
from ckpttool.shards.findings import Code, Finding
from ckpttool.shards.records import Record, read_bytes


def impostor(whole: Record) -> Finding | None:
    """The usual things that end up in place of a checkpoint's file."""
    head, path = read_bytes(whole.source, whole.offset, min(whole.length, 64)), whole.source.path
    if not head:
        return Finding(Code.FILE_SHORT, "is empty", path)
    if head.startswith(b"version https://git-lfs"):
        return Finding(Code.FILE_CORRUPT, "is a Git LFS pointer, not the data; run `git lfs pull`", path)
    if head.lstrip().lower().startswith((b"<!doctype", b"<html", b"<?xml")):
        return Finding(Code.FILE_CORRUPT, "is a web page, probably from a failed download", path)
    if not any(head):
        return Finding(Code.FILE_CORRUPT, "holds zeros where its data should be", path)
    return None


def not_a(what: str, whole: Record) -> DamagedError:
    return DamagedError(impostor(whole) or Finding(Code.FILE_CORRUPT, f"is not a valid {what}", whole.source.path))

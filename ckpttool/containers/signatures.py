"""Says what a file is when it is not what its name promises."""

from __future__ import annotations

import re

from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding

LFS_POINTER_SIZES = range(120, 150)
_HEAD = 64
_PAGE_HEAD = 1024  # a template leaves blank lines before the first tag
_FROM_A_SERVER = "is a server's error message, from a failed download"
_PLACEHOLDERS = {
    rb"version https://git-lfs": "is a Git LFS pointer, not the data; run `git lfs pull`",
    rb"<(!doctype|html|head|body|!--|\?xml)": "is a web page, probably from a failed download",
    rb"(entry|repository) not found$|404:? not found$": _FROM_A_SERVER,
    rb'access to model \S+ is restricted|invalid username or password|\{"error": ?"[^"]*"\}$': _FROM_A_SERVER,
}


def placeholder(whole: Record) -> Finding | None:
    """Recognises what a download leaves when it does not get the file."""
    head = _head(whole, _PAGE_HEAD).removeprefix(b"\xef\xbb\xbf").strip().lower()
    cause = next((cause for start, cause in _PLACEHOLDERS.items() if re.match(start, head)), None)
    return Finding(Code.FILE_CORRUPT, cause, whole.source.path) if cause else None


def wrong_content(whole: Record) -> Finding | None:
    """Recognises the usual things that end up in place of a checkpoint's file: nothing, zeros or a placeholder."""
    if not whole.length:
        return Finding(Code.FILE_SHORT, "is empty", whole.source.path)
    if not any(_head(whole)):
        return Finding(Code.FILE_CORRUPT, "holds zeros where its data should be", whole.source.path)
    return placeholder(whole)


def is_binary(whole: Record) -> bool:
    """Tells whether a file has control characters that text in no encoding has. UTF-16 is full of zeros."""
    return bool(re.search(rb"[\x01-\x08\x0e-\x1a]", _head(whole, whole.length)))


def not_a(what: str, whole: Record) -> DamagedError:
    return DamagedError(wrong_content(whole) or Finding(Code.FILE_CORRUPT, f"is not a valid {what}", whole.source.path))


def _head(whole: Record, length: int = _HEAD) -> bytes:
    return read_bytes(whole.source, whole.offset, min(whole.length, length))

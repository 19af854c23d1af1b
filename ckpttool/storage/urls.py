"""Handles paths that may be URLs. `os.path` would fold the two slashes after a scheme."""

from __future__ import annotations

import os
import posixpath
import re

_SCHEME = re.compile(r"[A-Za-z][\w+.-]*(::[\w+.-]+)*://")
_LOCAL = re.compile(r"(file|local)://")


def is_url(path: str) -> bool:
    """Tells whether a path needs fsspec. `file://` does not."""
    return "://" in path and bool(_SCHEME.match(path)) and not _LOCAL.match(path)


def plain_path(path: str | os.PathLike[str]) -> str:
    """Returns a path as it was typed, except that `file://` is taken off and a URL is tidied."""
    text = os.fspath(path)
    if match := _LOCAL.match(text):
        return text[match.end() :]
    return joined(text) if is_url(text) else text


def joined(path: str, *relative: str) -> str:
    """Joins and normalises. Above a bucket there is only the bucket."""
    if not is_url(path):
        return os.path.normpath(os.path.join(path, *relative))
    scheme, _, rest = path.partition("://")
    top, _, below = rest.partition("/")
    below = posixpath.normpath(posixpath.join("/", below.lstrip("/"), *relative))
    return f"{scheme}://{top}{below.rstrip('/')}"


def real_path(path: str) -> str:
    """Returns one spelling for each place."""
    return re.sub("^s3a:", "s3:", joined(path)) if is_url(path) else os.path.realpath(path)

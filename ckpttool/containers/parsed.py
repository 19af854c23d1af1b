"""Records which files a reader has parsed. Discovery parses none of them again, and checks all the others itself."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_PARSED: ContextVar[set[str]] = ContextVar("parsed")


def note_parsed(path: str) -> None:
    _PARSED.get(set()).add(path)


@contextmanager
def noting_parsed() -> Iterator[set[str]]:
    """Gives the set to which the path of each file that is parsed inside the block is added."""
    token = _PARSED.set(set())
    try:
        yield _PARSED.get()
    finally:
        _PARSED.reset(token)

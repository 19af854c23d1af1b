"""Parses quantities as people type them."""

from __future__ import annotations

import re

_SIZE = r"((?:\d{1,30}\.?\d{0,30}|\.\d{1,30})(?:e\+?\d{1,2})?)\s*(?:([kmgtp])(i?b|i)?|b|bytes?)?(?:\s*/\s*s(?:ec)?)?"


def byte_count(text: str) -> int:
    """Parses a size. `16G` and `16GiB` are powers of 1024, as Slurm means them, and `16GB` is a power of 1000."""
    match = re.fullmatch(_SIZE, text.strip().lower())
    if not match:
        raise ValueError(f"{text!r} is not a size such as 512M or 16GiB")
    return int(float(match[1]) * (1000 if match[3] == "b" else 1024) ** " kmgtp".index(match[2] or " "))

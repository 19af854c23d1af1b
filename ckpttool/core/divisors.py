"""Finds the sizes that divide a number, and names those nearest to one that does not."""

from __future__ import annotations

from collections.abc import Iterable
from math import isqrt

from ckpttool.core.limits import ELEMENTS


def divisors(number: int) -> list[int]:
    """In order. The number comes from a checkpoint, and may be too large to count up to."""
    root = isqrt(max(ELEMENTS.check(number, "a size that the checkpoint records"), 0))
    small = [n for n in range(1, root + 1) if number % n == 0]
    return sorted({*small, *(number // n for n in small)})


def nearest(wanted: int, possible: Iterable[int]) -> str:
    """Such as "1, 2 or 4"."""
    *rest, last = sorted(sorted(possible, key=lambda n: abs(n - wanted))[:4])
    return f"{', '.join(map(str, rest))} or {last}" if rest else str(last)

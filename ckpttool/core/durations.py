"""Parses lengths of time as people type them."""

from __future__ import annotations

import math
import re
from datetime import timedelta

from ckpttool.core.errors import UsageError

Duration = str | float | timedelta
"""Text such as `90s`, `1h30m`, `54d` or `2-12:00:00`; a number is seconds."""

_NAMES = {
    0.001: "ms",
    1: "s sec secs second seconds",
    60: "m min mins minute minutes",
    3600: "h hr hrs hour hours",
    86400: "d day days",
    604800: "w week weeks",
}
_UNITS = {name: length for length, names in _NAMES.items() for name in names.split()}
_NUMBER = r"(?:\d+(?:\.\d*)?|\.\d+)"
_TERM = re.compile(rf"\s*({_NUMBER})\s*([a-z]+)")
_CLOCK = re.compile(r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)")  # as Slurm writes it; `1:30` could be hours or minutes


def seconds(value: Duration, option: str, bare: bool = False) -> float:
    """Parses a duration. Only with `bare` is text without a unit taken for seconds, since hours may be meant."""
    if isinstance(value, timedelta):
        length = value.total_seconds()
    elif not isinstance(value, str):
        length = float(value)
    elif re.fullmatch(_NUMBER, text := value.strip().lower()) and (bare or not float(text)):
        length = float(text)
    elif clock := _CLOCK.fullmatch(text):
        length = sum(float(number or 0) * _UNITS[unit] for number, unit in zip(clock.groups(), "dhms", strict=True))
    elif (terms := _TERM.findall(text)) and not _TERM.sub("", text) and all(unit in _UNITS for _, unit in terms):
        length = sum(float(number) * _UNITS[unit] for number, unit in terms)
    else:
        raise UsageError(f"{option} {value!r} is not a length of time with its unit, such as 90s, 1h30m or 54d")
    if not 0 <= length < math.inf:
        raise UsageError(f"{option} must be finite and not negative")
    return length

"""Defines what a comparison of two saves can find. Codes are stable, and `docs/diagnose.md` explains each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from enum import Enum


class Sign(str, Enum):
    BOUND_BROKEN = "bound-broken"
    SHARDS_STALE = "shards-stale"
    SHARDS_SWAPPED = "shards-swapped"
    SHARDS_ZERO = "shards-zero"
    SAVE_REPEATED = "save-repeated"
    OPTIMIZER_LOST = "optimizer-lost"
    PARAMETER_STOPPED = "parameter-stopped"
    MOMENT_SPIKE = "moment-spike"
    DIVERGED = "diverged"


@dataclass(frozen=True)
class Symptom:
    code: str
    """A `Sign`, or the code of a failure that `verify` found."""
    message: str
    proved: bool
    """No run of the saved optimizer gives this. Otherwise it is only unusual."""
    tensors: tuple[str, ...] = ()
    files: tuple[str, ...] = ()
    lasting: bool = True
    """It was in the job's memory, so later saves inherit it. Otherwise only this save's files are damaged."""


def symptom(sign: Sign, message: str, proved: bool, tensors: Iterable[str] = (), files: Iterable[str] = ()) -> Symptom:
    return Symptom(sign.value, message, proved, tuple(dict.fromkeys(tensors)), tuple(sorted(set(files) - {""})))

"""How a check ends."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from ckpttool.core.findings import Check, Finding, Status


@dataclass(frozen=True)
class Verdict:
    check: Check
    findings: Sequence[Finding] = ()
    otherwise: Status = Status.OK
    """The status if nothing, here or in a reader, was found for this check."""
    note: str = ""


def not_applicable(check: Check, why: str) -> Verdict:
    return Verdict(check, (), Status.NOT_APPLICABLE, why)


def not_checked(check: Check, why: str) -> Verdict:
    return Verdict(check, (), Status.NOT_CHECKED, why)

"""Defines what a check can report. Codes are stable, as scripts match on them. `docs/findings.md` explains each."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass, replace
from enum import Enum


class Status(str, Enum):
    OK = "ok"
    WARNING = "warning"
    FAILED = "failed"
    NOT_CHECKED = "not checked"
    NOT_APPLICABLE = "not applicable"


class Check(str, Enum):
    """These are the lines of a verify report, in order."""

    FILES = "files"
    FORMAT = "format"
    COVERAGE = "coverage"
    CONFIG = "config"
    CHECKSUMS = "checksums"
    SEAL = "seal"
    VALUES = "values"
    BOUNDS = "bounds"
    MASTERS = "masters"
    REPLICAS = "replicas"
    STEPS = "steps"
    RESUME = "resume"


class Code(str, Enum):
    check: Check
    status: Status

    def __new__(cls, code: str, check: Check, status: Status = Status.FAILED) -> Code:
        member = str.__new__(cls, code)
        member._value_, member.check, member.status = code, check, status
        return member

    FILE_MISSING = "file-missing", Check.FILES
    FILE_SHORT = "file-short", Check.FILES
    FILE_CORRUPT = "file-corrupt", Check.FILES
    FILE_STALE = "file-stale", Check.FILES
    FILE_STRAY = "file-stray", Check.FILES, Status.WARNING
    FILE_UNCHECKED = "file-unchecked", Check.FILES, Status.WARNING
    COMPONENT_MISSING = "component-missing", Check.FILES
    ADAPTER_EMPTY = "adapter-empty", Check.FILES
    RANK_MISSING = "rank-missing", Check.FILES
    PARTS_DISAGREE = "parts-disagree", Check.FILES
    SAVE_INCOMPLETE = "save-incomplete", Check.FILES
    POINTER_BROKEN = "pointer-broken", Check.FILES
    POINTER_MISSING = "pointer-missing", Check.FILES, Status.WARNING
    LAYOUT_MISMATCH = "layout-mismatch", Check.FORMAT
    FORMAT_REMARK = "format-remark", Check.FORMAT, Status.WARNING
    COVERAGE_GAP = "coverage-gap", Check.COVERAGE
    COVERAGE_OVERLAP = "coverage-overlap", Check.COVERAGE
    TENSOR_MISSING = "tensor-missing", Check.COVERAGE
    TENSORS_DROPPED = "tensors-dropped", Check.COVERAGE, Status.WARNING
    CONFIG_TENSOR_MISSING = "config-tensor-missing", Check.CONFIG
    CONFIG_SHAPE_MISMATCH = "config-shape-mismatch", Check.CONFIG
    CONFIG_NAME_WRAPPED = "config-name-wrapped", Check.CONFIG
    CONFIG_REMARK = "config-remark", Check.CONFIG, Status.WARNING
    CHECKSUM_MISMATCH = "checksum-mismatch", Check.CHECKSUMS
    SEAL_FILE_CHANGED = "seal-file-changed", Check.SEAL
    SEAL_FILE_MISSING = "seal-file-missing", Check.SEAL
    SEAL_CORRUPT = "seal-corrupt", Check.SEAL
    SEAL_FILE_ADDED = "seal-file-added", Check.SEAL, Status.WARNING
    SEAL_CONFIG_EDITED = "seal-config-edited", Check.SEAL, Status.WARNING
    SEAL_OUTDATED = "seal-outdated", Check.SEAL, Status.WARNING
    PARITY_DAMAGED = "parity-damaged", Check.SEAL, Status.WARNING
    VALUE_NONFINITE = "value-nonfinite", Check.VALUES
    VALUE_NEGATIVE_MOMENT = "value-negative-moment", Check.VALUES
    VALUE_NONFINITE_UNCLASSED = "value-nonfinite-unclassed", Check.VALUES, Status.WARNING
    VALUE_ALL_ZERO = "value-all-zero", Check.VALUES, Status.WARNING
    VALUE_EXTREME = "value-extreme", Check.VALUES, Status.WARNING
    MOMENTS_ALL_ZERO = "moments-all-zero", Check.VALUES, Status.WARNING
    ADAPTER_UNTRAINED = "adapter-untrained", Check.VALUES, Status.WARNING
    EXPERTS_IDENTICAL = "experts-identical", Check.VALUES, Status.WARNING
    BOUND_BROKEN = "bound-broken", Check.BOUNDS
    MASTER_MISMATCH = "master-mismatch", Check.MASTERS
    REPLICA_MISMATCH = "replica-mismatch", Check.REPLICAS
    RANKS_DISAGREE = "ranks-disagree", Check.STEPS
    STEPS_DISAGREE = "steps-disagree", Check.STEPS
    STEP_UNEXPECTED = "step-unexpected", Check.STEPS, Status.WARNING
    FILE_OLDER = "file-older", Check.STEPS, Status.WARNING
    SAVE_REPEATED = "save-repeated", Check.STEPS, Status.WARNING
    DATA_NEWER_THAN_INDEX = "data-newer-than-index", Check.STEPS, Status.WARNING
    RESUME_PART_MISSING = "resume-part-missing", Check.RESUME
    OPTIMIZER_STATE_PARTIAL = "optimizer-state-partial", Check.RESUME, Status.WARNING


@dataclass(frozen=True)
class Finding:
    code: Code
    message: str
    """The cause alone. The file and the tensors have fields of their own."""
    file: str | None = None
    tensors: tuple[str, ...] = ()
    byte_range: tuple[int, int] | None = None

    @property
    def failed(self) -> bool:
        return self.code.status is Status.FAILED

    def __str__(self) -> str:
        place = self.file or ""
        if self.byte_range:
            place += f", bytes {self.byte_range[0]}-{self.byte_range[1]}"
        text = f"{place}: {self.message}" if place else self.message
        return f"{text} ({some_of(self.tensors)})" if self.tensors else text


def status_of(findings: Iterable[Finding], otherwise: Status) -> Status:
    found = {finding.code.status for finding in findings}
    return next((status for status in (Status.FAILED, Status.WARNING) if status in found), otherwise)


def some_of(names: Iterable[object], most: int = 4) -> str:
    """Returns a list that stays one line long."""
    listed = [str(name) for name in names]
    shown = ", ".join(listed[:most])
    return shown if len(listed) <= most else f"{shown} and {len(listed) - most} more"


def merged(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    """Returns one finding for each fault, which names every tensor that ran into it."""
    tensors: dict[Finding, dict[str, None]] = {}
    for finding in findings:
        tensors.setdefault(replace(finding, tensors=()), {}).update(dict.fromkeys(finding.tensors))
    return tuple(replace(fault, tensors=tuple(names)) for fault, names in tensors.items())

"""Defines what `reshard` and `convert` return."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.core.findings import Finding
from ckpttool.core.state import Edit, Part, Topology
from ckpttool.formats.plan import Outcome
from ckpttool.operations.results import Identity, Result


@dataclass(frozen=True)
class WrittenFile:
    path: str
    bytes: int


@dataclass(frozen=True)
class AveragedSave:
    path: str
    step: int | None
    weight: float


@dataclass(frozen=True)
class Lost:
    name: str
    """A tensor's key, the name of a component that cannot be read, or "optimizer"."""
    cause: str


@dataclass(frozen=True)
class Salvage:
    damage: tuple[Finding, ...]
    lost: tuple[Lost, ...]
    from_masters: tuple[str, ...]
    """The keys of the weights that were rounded from their masters."""
    repaired: tuple[str, ...]
    """The files that were read as `repair` would mend them. They stay as they are."""


@dataclass(frozen=True)
class WriteReport(Result):
    source: Identity
    destination: str
    format: str
    topology: Topology
    dry_run: bool
    files: tuple[WrittenFile, ...]
    bytes: int
    free_bytes: int | None
    """None in an object store."""
    memory_bytes: int
    resume: Mapping[Part, Outcome]
    assumptions: tuple[str, ...]
    launch: Mapping[str, Any]
    warnings: tuple[Finding, ...]
    bytes_by_rank: tuple[int, ...] = ()
    kept_files: tuple[str, ...] = ()
    """Those that an interrupted run of the same command had finished."""
    replaces: tuple[str, ...] = ()
    """With `force`: the saves in the destination, which go."""
    parity_written: tuple[str, ...] = ()
    averaged: tuple[AveragedSave, ...] = ()
    salvage: Salvage | None = None
    edits: tuple[Edit, ...] = ()

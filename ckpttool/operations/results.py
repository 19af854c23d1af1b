"""Defines what all results share."""

from __future__ import annotations

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from typing import Any, ClassVar

from ckpttool.core.findings import Finding
from ckpttool.core.state import Topology
from ckpttool.discovery.locate import NESTED
from ckpttool.discovery.saves.save import Save

PathLike = str | os.PathLike[str]


class Result:
    printer: ClassVar[Callable[[Any], str]] = repr
    """The public API puts the commands' own wording here, which lies in a layer above."""

    def __str__(self) -> str:
        return Result.printer(self)

    def to_json(self) -> dict[str, Any]:
        """Returns what `--json` prints."""
        return {name: as_json(getattr(self, name)) for name in (*self._derived, *(f.name for f in fields(self)))}  # type: ignore[arg-type]

    _derived: tuple[str, ...] = ()

    def __bool__(self) -> bool:
        """Is false for a verdict of failure, so that `if not verify(path)` means what it says."""
        return all(getattr(self, name) for name in self._derived if name in ("ok", "equal"))


@dataclass(frozen=True)
class Identity(Result):
    """Says which checkpoint a result is about. What could not be read is None."""

    path: str
    format: str | None
    dialect: str | None
    version: str | None
    step: int | None
    topology: Topology
    files: int
    bytes: int


def identity(save: Save) -> dict[str, Any]:
    """Returns the fields of `Identity`: the main model's, and the files of all components."""
    head = save.components[0]
    checkpoint = save.main.checkpoint if head.checkpoint else None
    sizes = {file.path: file.size for component in save.components for file in component.files} if checkpoint else {}
    sizes |= {file.path: file.size for path, file in save.files.items() if checkpoint and save.holds_state(path)}
    return {
        "path": save.located.path,
        "format": head.located.format.name if head.located.format is not NESTED else None,
        "dialect": checkpoint and checkpoint.dialect,
        "version": checkpoint and checkpoint.version,
        "step": checkpoint and checkpoint.state.step,
        "topology": checkpoint.topology if checkpoint else Topology(),
        "files": len(sizes),
        "bytes": sum(sizes.values()),
    }


def as_json(value: Any) -> Any:
    """Returns strict JSON, in which a number that is not finite is the text "nan", "inf" or "-inf"."""
    if isinstance(value, Result):
        return value.to_json()
    if isinstance(value, Enum):
        return value.value
    if is_dataclass(value):
        plain = {field.name: as_json(getattr(value, field.name)) for field in fields(value)}
        if isinstance(value, Finding):
            plain |= {"check": value.code.check.value, "status": value.code.status.value}
        return plain
    if isinstance(value, Mapping):
        return {str(as_json(key)): as_json(inner) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [as_json(inner) for inner in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)
    return value if value is None or isinstance(value, str | int | float) else repr(value)

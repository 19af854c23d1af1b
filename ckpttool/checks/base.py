"""Defines what a check is. `verify` and the guard on writes run every check through this one interface."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import ClassVar

from ckpttool.core.arrays.formulas import Counterpart
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Check, Finding, Status, merged
from ckpttool.core.tensors import Tensor
from ckpttool.engine.distributed.team import ALONE, Team
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import Band, Placement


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


@dataclass(eq=False)
class Checker:
    """A checker judges one checkpoint. It overrides `verdict` if the index is enough, and `on_band` if it is not."""

    line: ClassVar[Check]
    """Its line of the report. Where checks share a line, the last in the list gives the note."""
    reads_data: ClassVar[bool] = False
    """It is shown the values, and so is left out by `--quick`."""
    stops_writes: ClassVar[bool] = False
    """Its failure stops a write. If the index shows that failure, no other command uses the tensors either."""
    replicas_only: ClassVar[bool] = False
    """It needs no band of a tensor's first copy, so a write does not read that again."""

    checkpoint: Checkpoint
    gatherer: Gatherer = field(default_factory=Gatherer)
    """Reads whatever a band is to be compared with."""
    team: Team = ALONE
    resumable: bool = False
    findings: set[Finding] = field(default_factory=set)
    """Any thread may add to them."""
    pairs: Mapping[str, Counterpart] = field(default_factory=dict)
    """For the key of a tensor, the one that `on_band` compares it with. A scan then reads them together."""

    def __post_init__(self) -> None:
        """Prepares from the index what the other methods need."""

    def counterpart(self, placement: Placement) -> Counterpart | None:
        """Says what `on_band` compares a placement's values with. A device then tells it, in `band.screened`."""
        return None

    def on_band(self, band: Band) -> None:
        """Looks at some elements of one stored copy of a tensor. Several threads call it at once."""

    def verdict(self) -> Verdict:
        """Ends the check. Every rank calls it, so it may exchange with the team. The caller pools the findings."""
        return Verdict(self.line, merged(sorted(self.findings, key=str)))

    def watched(self, tensor: Tensor) -> Tensor:
        """Returns the tensor that a write reads. A check may look on as it is read, and raise `SuspectTensor`."""
        return tensor

    def unseen(self, taken: Sequence[Tensor]) -> Iterable[Tensor]:
        """Returns the tensors that must be read again for `on_band`, before a write that took these can commit."""
        return taken


@dataclass(eq=False)
class SuspectTensor(Exception):
    """A check raises this to end a write early. The guard shows it the tensor again, so that it can name the files."""

    check: Checker
    tensor: Tensor

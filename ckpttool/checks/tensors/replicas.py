"""Checks that the copies of a parameter or of its optimizer state agree: those of TP ranks, and tied weights."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress

from ckpttool.checks.base import Checker, Verdict, not_applicable
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.lazy import files_of
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding, some_of
from ckpttool.core.tensors import Tensor
from ckpttool.engine.placements import Band


class ReplicaCheck(Checker):
    line, reads_data, stops_writes = Check.REPLICAS, True, True
    replicas_only = True

    def __post_init__(self) -> None:
        # Buffers and extras may rightly differ from rank to rank.
        tensors = self.checkpoint.tensors.items()
        self._keys = {key for key, t in tensors if t.replicas and (t.is_parameter or t.is_optimizer_state)}
        self._polled: set[tuple[str, Box]] = set()

    def on_band(self, band: Band) -> None:
        tensor = band.placement.tensor
        if not band.placement.is_replica or tensor.key not in self._keys:
            return
        with suppress(DamagedError):  # another copy cannot be located, which is reported already
            with self.gatherer.values(tensor.array, band.box) as first:
                unequal = self.gatherer.kernels.differing_bits(first, band.values)
            if len(unequal) and (tensor.key, element := band.box.element(int(unequal[0]))) not in self._polled:
                self._polled.add((tensor.key, element))
                self.findings.update(list(self._dissenters(tensor, element)))

    def verdict(self) -> Verdict:
        return super().verdict() if self._keys else not_applicable(self.line, "nothing is stored twice")

    def unseen(self, taken: Sequence[Tensor]) -> Iterable[Tensor]:
        return (tensor for tensor in taken if tensor.key in self._keys)

    def _dissenters(self, tensor: Tensor, element: Box) -> Iterator[Finding]:
        """Asks every copy for one element on which two disagree, and reports those that are outvoted."""
        votes: dict[bytes, list[str]] = {}
        for copy in (Tile(tensor.array.box.start, tensor.array), *tensor.replicas):
            if copy.box.intersect(element):
                box = element.relative_to(copy.start)
                with self.gatherer.values(copy.array, box) as value:
                    votes.setdefault(value.tobytes(), []).append(some_of(files_of(copy.array, box)))
        usual, *others = sorted(votes.values(), key=len, reverse=True)
        for files in others:
            against = f"{len(usual)} copies that agree" if len(usual) > len(files) else f"the copy in {usual[0]}"
            yield from (
                Finding(Code.REPLICA_MISMATCH, f"its copy differs from {against}", f, (tensor.key,)) for f in files
            )

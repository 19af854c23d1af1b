"""Copies of a parameter or of its optimizer state agree: those of TP ranks, and those of tied weights."""

from __future__ import annotations

import threading
from collections.abc import Iterator

from ckpttool.checks.verdict import Verdict, not_applicable
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.lazy import files_of
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding, merged, some_of
from ckpttool.core.tensors import Tensor
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.scan import Band


class ReplicaCheck:
    def __init__(self, checkpoint: Checkpoint, gatherer: Gatherer) -> None:
        self._gatherer, self._lock = gatherer, threading.Lock()
        # Buffers and extras may rightly differ from rank to rank.
        self.tensors = {
            key: tensor
            for key, tensor in checkpoint.tensors.items()
            if tensor.replicas and (tensor.is_parameter or tensor.is_optimizer_state)
        }
        self._findings: set[Finding] = set()
        self._polled: set[tuple[str, Box]] = set()

    def observe(self, band: Band) -> None:
        tensor = band.placement.tensor
        if not band.placement.is_replica or tensor.key not in self.tensors:
            return
        try:
            with self._gatherer.values(tensor.array, band.box) as first:
                unequal = self._gatherer.kernels.differing_bits(first, band.values)
            if len(unequal):
                self._poll(tensor, band.box.element(int(unequal[0])))
        except DamagedError:
            return  # another copy cannot be located, which is reported already

    def verdict(self) -> Verdict:
        if not self.tensors:
            return not_applicable(Check.REPLICAS, "nothing is stored twice")
        return Verdict(Check.REPLICAS, merged(sorted(self._findings, key=str)))

    def _poll(self, tensor: Tensor, element: Box) -> None:
        """Ask every copy for one element on which two disagree."""
        with self._lock:
            if (tensor.key, element) not in self._polled:
                self._polled.add((tensor.key, element))
                self._findings.update(self._dissenters(tensor, element))

    def _dissenters(self, tensor: Tensor, element: Box) -> Iterator[Finding]:
        votes: dict[bytes, list[str]] = {}
        for copy in (Tile(tensor.array.box.start, tensor.array), *tensor.replicas):
            if copy.box.intersect(element):
                box = element.relative_to(copy.start)
                with self._gatherer.values(copy.array, box) as value:
                    votes.setdefault(value.tobytes(), []).append(some_of(files_of(copy.array, box)))
        usual, *others = sorted(votes.values(), key=len, reverse=True)
        for files in others:
            against = f"{len(usual)} copies that agree" if len(usual) > len(files) else f"the copy in {usual[0]}"
            yield from (
                Finding(Code.REPLICA_MISMATCH, f"its copy differs from {against}", f, (tensor.key,)) for f in files
            )

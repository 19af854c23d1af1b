"""Checks that each master weight rounds to its weight. That exposes stale, swapped and flipped data with no hash."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from ckpttool.checks.base import Checker, SuspectTensor, Verdict, not_applicable
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.core.arrays.lazy import Watched, files_of
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.placements import Band, Placement


class MasterCheck(Checker):
    line, reads_data, stops_writes = Check.MASTERS, True, True

    def __post_init__(self) -> None:
        self._weights = {
            master.key: Counterpart(weight.key, weight.array, Relation.ROUNDS_TO)
            for master, weight in masters_and_weights(self.checkpoint)
        }
        self._seen, self._lock = Counter[str](), threading.Lock()

    def counterpart(self, placement: Placement) -> Counterpart | None:
        return None if placement.is_replica else self._weights.get(placement.tensor.key)

    def on_band(self, band: Band) -> None:
        master = band.placement.tensor
        if not (weight := self.counterpart(band.placement)) or band.screened.agrees:
            return
        try:
            with self.gatherer.values(weight.array, band.box) as weights:
                wrong = self._mismatches(master, band.values, weights)
        except DamagedError:
            return  # the weight cannot be located, which is reported already
        if len(wrong):
            holders = files_of(weight.array, band.box.element(int(wrong[0])))
            message = "the master weights do not round to the weights" + (f" in {holders[0]}" if holders else "")
            self.findings.add(Finding(Code.MASTER_MISMATCH, message, band.placement.file, (master.key,)))

    def verdict(self) -> Verdict:
        return super().verdict() if self._weights else not_applicable(self.line, "no weight is stored beside a master")

    def watched(self, tensor: Tensor) -> Tensor:
        """Compares a master with its weight as it is read, which spares a write a second pass."""
        if not (weight := self._weights.get(tensor.key)):
            return tensor
        return replace(tensor, array=Watched(tensor.dtype, partial(self._compare, tensor), tensor.array, weight.array))

    def unseen(self, taken: Sequence[Tensor]) -> Iterable[Tensor]:
        """Returns the masters that were not read whole. They vouch for the weights even where a write drops them."""
        seen = sum(self.team.exchange("masters", self._seen), Counter[str]())
        masters = (self.checkpoint.tensors[key] for key in self._weights)
        return (master for master in masters if seen[master.key] < master.array.size)

    def _compare(self, master: Tensor, masters: Values, weights: Values) -> None:
        if len(self._mismatches(master, masters, weights)):
            raise SuspectTensor(self, master)
        with self._lock:
            self._seen[master.key] += len(masters)

    def _mismatches(self, master: Tensor, masters: Values, weights: Values) -> Values:
        with self.gatherer.scratch(master.dtype, len(masters)) as scratch:
            return self.gatherer.kernels.not_rounding_to(masters, weights, scratch)


def masters_and_weights(checkpoint: Checkpoint) -> Iterator[tuple[Tensor, Tensor]]:
    for name, master in checkpoint.role(Role.MASTER).items():
        if (weight := checkpoint.get(Role.MODEL, name)) and _is_comparable(master, weight):
            yield master, weight


def _is_comparable(master: Tensor, weight: Tensor) -> bool:
    """Tells whether plain rounding gives the weight. A float8 weight is scaled first."""
    floats = master.dtype.is_float and weight.dtype.is_float and 1 < weight.dtype.itemsize <= master.dtype.itemsize
    return floats and master.shape == weight.shape and not (weight.derived or weight.recast)

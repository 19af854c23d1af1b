"""Each master weight rounds to its weight, bit for bit. That exposes stale, swapped and flipped data with no hash."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from functools import partial

from ckpttool.checks.verdict import Verdict, not_applicable
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import Watched, files_of
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding, merged
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.distributed.team import ALONE, Team
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.scan import Band


class MasterMismatch(Exception):
    """Raised inside a write, where only the tensor is known. `MasterCheck.observe` then finds the files."""

    def __init__(self, master: Tensor) -> None:
        self.master = master


class MasterCheck:
    def __init__(self, checkpoint: Checkpoint, gatherer: Gatherer) -> None:
        self._gatherer, self._lock = gatherer, threading.Lock()
        self.masters = checkpoint.role(Role.MASTER)
        self._weights = {
            name: weight
            for name, master in self.masters.items()
            if (weight := checkpoint.get(Role.MODEL, name)) and _is_comparable(master, weight)
        }
        self._findings: set[Finding] = set()
        self._guarded: Counter[str] = Counter()

    def observe(self, band: Band) -> None:
        master = band.placement.tensor
        weight = self._weights.get(master.name) if master.role == Role.MASTER else None
        if weight is None or band.placement.is_replica:
            return
        try:
            with self._gatherer.values(weight.array, band.box) as weights:
                wrong = self._mismatches(master, band.values, weights)
        except DamagedError:
            return  # the weight cannot be located, which is reported already
        if len(wrong):
            holders = files_of(weight.array, band.box.element(int(wrong[0])))
            message = "the master weights do not round to the weights" + (f" in {holders[0]}" if holders else "")
            with self._lock:
                self._findings.add(Finding(Code.MASTER_MISMATCH, message, band.placement.file, (master.key,)))

    def verdict(self) -> Verdict:
        if not self._weights:
            return not_applicable(Check.MASTERS, "no weight is stored beside a master")
        return Verdict(Check.MASTERS, merged(sorted(self._findings, key=str)))

    def guarded(self, tensor: Tensor) -> Tensor:
        """A master that is compared with its weight as it is read, which spares a write a second pass."""
        weight = self._weights.get(tensor.name) if tensor.role == Role.MASTER else None
        if weight is None:
            return tensor
        return replace(tensor, array=Watched(tensor.dtype, partial(self._guard, tensor), tensor.array, weight.array))

    def unguarded(self, team: Team = ALONE) -> Iterator[Tensor]:
        """Masters that a write has not read whole."""
        guarded = sum(team.exchange("masters", self._guarded), Counter[str]())
        return (self.masters[name] for name in self._weights if guarded[name] < self.masters[name].array.size)

    def _guard(self, master: Tensor, masters: Values, weights: Values) -> None:
        if len(self._mismatches(master, masters, weights)):
            raise MasterMismatch(master)
        with self._lock:
            self._guarded[master.name] += len(masters)

    def _mismatches(self, master: Tensor, masters: Values, weights: Values) -> Values:
        with self._gatherer.scratch(master.dtype, len(masters)) as scratch:
            return self._gatherer.kernels.not_rounding_to(masters, weights, scratch)


def _is_comparable(master: Tensor, weight: Tensor) -> bool:
    """A float8 weight is scaled before it is rounded."""
    floats = master.dtype.is_float and weight.dtype.is_float and 1 < weight.dtype.itemsize <= master.dtype.itemsize
    return floats and master.shape == weight.shape and not (weight.derived or weight.recast)

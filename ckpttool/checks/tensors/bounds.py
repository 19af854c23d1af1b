"""Checks that no first moment is larger than its second allows. That shows state which went wrong in memory."""

from __future__ import annotations

import math
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from ckpttool.checks.base import Checker, Verdict, not_applicable, not_checked
from ckpttool.checks.tensors.breaches import Breach, beyond_doubt, is_everywhere, joined, precision
from ckpttool.containers.torch.quantised import is_quantised
from ckpttool.core.arrays.dtypes import FLOAT32, Values
from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.core.arrays.lazy import Watched, files_of
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Code, Finding
from ckpttool.core.state import Part
from ckpttool.core.tensors import Tensor
from ckpttool.engine.placements import Band, Placement
from ckpttool.formats.registry import format_of
from ckpttool.training.optimizers.bounds import (
    EVERYWHERE,
    UNBOUNDED,
    Decays,
    before_rounding,
    spacing,
    trained_parameters,
)

MARGIN = 1.25
"""A schedule such as one-cycle moves the first beta, and only the last one is saved."""
_LOOKED_AT = 4096


class _Moments(NamedTuple):
    mean: Tensor
    square: Tensor
    decays: Decays

    @property
    def counterpart(self) -> Counterpart:
        return Counterpart(self.mean.key, self.mean.array, Relation.BOUNDS, self.decays.ratio(FLOAT32))


class BoundsCheck(Checker):
    line, reads_data, stops_writes = Check.BOUNDS, True, True

    def __post_init__(self) -> None:
        trained = trained_parameters(self.checkpoint).values()
        found = [_Moments(p.mean, p.square, p.decays) for p in trained if p.mean and p.square and p.decays]
        is_scaled = bool(found) and format_of(self.checkpoint).scales_moments(self.checkpoint)
        self._moments = {m.square.key: m for m in found if not is_scaled and m.decays.ratio(m.square.dtype) < math.inf}
        self.pairs = {key: moments.counterpart for key, moments in self._moments.items()}
        self._breaches: list[Breach] = []
        self._files: set[str] = set()
        self._seen, self._lock = Counter[str](), threading.Lock()
        self._is_quantised = False

    def counterpart(self, placement: Placement) -> Counterpart | None:
        return None if placement.is_replica else self.pairs.get(placement.tensor.key)

    def on_band(self, band: Band) -> None:
        if band.placement.is_replica or not (moments := self._moments.get(band.placement.tensor.key)):
            return
        if band.screened.agrees:
            self._files.add(band.placement.file or "")
            return
        read = self.gatherer.values(moments.mean.array, band.box) if band.partner is None else nullcontext(band.partner)
        with suppress(DamagedError), read as means:  # one that cannot be located is reported already
            self._files.add(file := band.placement.file or "")
            if worst := self._beyond(moments, means, band.values):
                count, excess, at = worst
                element = band.box.element(at)
                beside = "".join(f" (in {own})" for own in files_of(moments.mean.array, element) if own != file)
                mean, square = float(means[at]), float(band.values[at])
                detail = f"{moments.mean.role} {mean:.3g}{beside} and {moments.square.role} {square:.3g}"
                self._breaches.append(Breach(moments.square.key, file, count, excess, element.start, detail))

    def verdict(self) -> Verdict:
        if Part.OPTIMIZER not in self.checkpoint.parts:
            return not_applicable(self.line, "no optimizer state")
        if not self._moments or any(self.team.exchange("quantised", self._is_quantised)):
            return not_checked(self.line, UNBOUNDED)
        breaches = joined(map(Breach._make, self.team.pooled("breaches", map(tuple, self._breaches))))
        files = len(set(self.team.pooled("files with moments", self._files)))
        if is_everywhere(breaches, len(self._moments), files):
            return not_checked(self.line, EVERYWHERE)
        if certain := beyond_doubt(breaches, files, MARGIN):
            return Verdict(self.line, list(map(self._finding, certain)) if self.team.leads else ())
        return not_checked(self.line, EVERYWHERE) if any(b.excess > MARGIN for b in breaches) else Verdict(self.line)

    def watched(self, tensor: Tensor) -> Tensor:
        """Compares a second moment with the first as it is read. Only a breach makes a write read them again."""
        if not (moments := self._moments.get(tensor.key)):
            return tensor
        count = partial(self._count, moments)
        return replace(tensor, array=Watched(tensor.dtype, count, tensor.array, moments.mean.array))

    def unseen(self, taken: Sequence[Tensor]) -> Iterable[Tensor]:
        """Returns all second moments, unless each was seen whole and within the bound. One alone tells too little."""
        seen = sum(self.team.exchange("moments", self._seen), Counter[str]())
        squares = [tensor for tensor in taken if tensor.key in self._moments]
        return squares if any(seen[square.key] < square.array.size for square in squares) or seen[""] else ()

    def _count(self, moments: _Moments, squares: Values, means: Values) -> None:
        key = "" if self._beyond(moments, means, squares) else moments.square.key
        with self._lock:
            self._seen[key] += len(squares)

    def _beyond(self, moments: _Moments, means: Values, squares: Values) -> tuple[int, float, int] | None:
        """Returns about how many elements break the bound, and the excess and the position of the worst."""
        with self.gatherer.scratch(FLOAT32, len(means)) as scratch:
            suspects = self.gatherer.kernels.large_ratios(means, squares, moments.decays.ratio(FLOAT32), scratch)
        if not len(suspects):
            return None
        if is_quantised(moments.square.array):
            self._is_quantised = True
            return None
        at = suspects[:: -(-len(suspects) // _LOOKED_AT)]
        dtype = max(precision(means), precision(squares), key=spacing)
        with np.errstate(all="ignore"):
            allowed = moments.decays.ratio(dtype) * np.sqrt(before_rounding(squares, at) + moments.decays.lost(dtype))
            # What is not finite, and a negative second moment, are left to the check of values.
            excess = np.nan_to_num(np.abs(means[at].astype("f8")) / allowed, nan=0, posinf=0)
        count = int((excess > 1).sum()) * len(suspects) // len(at)
        return (count, float(excess.max()), int(at[excess.argmax()])) if count else None

    def _finding(self, breach: Breach) -> Finding:
        mean, square, decays = self._moments[breach.name]
        message = (
            f"element {list(breach.position)} has {breach.detail}, {breach.excess:.3g} times the ratio that "
            f"Adam can reach at {decays}"
        )
        more = f"; {breach.elements} elements break that bound" * (breach.elements > 1)
        return Finding(Code.BOUND_BROKEN, message + more, breach.file or None, (mean.key, square.key))

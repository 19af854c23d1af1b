"""Finds NaN, infinity, negative second moments, and values that are merely suspect."""

from __future__ import annotations

import math
import re

import numpy as np

from ckpttool.checks.base import Checker, Verdict, not_applicable
from ckpttool.checks.tensors.dead_state import zero_state
from ckpttool.checks.tensors.roles import Standing, standings
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.findings import Check, Code, Finding, merged
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.kernels import Extremes
from ckpttool.engine.placements import Band
from ckpttool.training.optimizers.registry import moment_of, slot_named

# Far above anything in a healthy run, and far below what a flipped exponent bit gives.
_EXTREME = {Role.MODEL: 1e4, Role.MASTER: 1e4}
_MASK_NAME = re.compile(r"(mask|(causal|alibi|attn|attention|mask)_bias)$")
_MASKED_OUT = -1e4
"""Masks hold -inf, the type's lowest number, or a constant from here down."""

_BESIDE_THE_MODEL = (Standing.UNKNOWN, Standing.BYSTANDER)
_NONFINITE = Code.VALUE_NONFINITE, "holds NaN or infinity"
_Fault = tuple[Code, str]


class ValueCheck(Checker):
    line, reads_data = Check.VALUES, True

    def __post_init__(self) -> None:
        self._standings = standings(self.checkpoint)
        self._scanned: set[str] = set()
        self._nonzero: set[str] = set()

    def on_band(self, band: Band) -> None:
        tensor = band.placement.tensor
        standing = self._standings.get(tensor.key)
        # The copies of a parameter are compared with it. Those of a buffer may differ, so each is judged.
        if standing is None or (band.placement.is_replica and (tensor.is_parameter or tensor.is_optimizer_state)):
            return
        if not (found := band.screened.extremes) or _fault(tensor, standing, found, band.values):
            found = self.gatherer.kernels.extremes(band.values)
            if fault := _fault(tensor, standing, found, band.values):
                self.findings.add(Finding(*fault, band.placement.file, (tensor.key,)))
        self._scanned.add(tensor.key)
        if found.largest != 0:
            self._nonzero.add(tensor.key)

    def verdict(self) -> Verdict:
        if not self._standings:
            return not_applicable(self.line, "no floating-point tensors")
        nonzero = set(self.team.pooled("nonzero", self._nonzero))
        all_zero = {key: key not in nonzero for key in self.team.pooled("scanned", self._scanned)}
        return Verdict(self.line, merged([*super().verdict().findings, *zero_state(self.checkpoint, all_zero)]))


def _fault(tensor: Tensor, standing: Standing, found: Extremes, values: Values) -> _Fault | None:
    """Judges a band by its extremes. Only values that are already suspect are looked at a second time."""
    if math.isnan(found.largest):
        if standing in _BESIDE_THE_MODEL and _lists_special_values(values):
            return None
        if standing in (Standing.UNTRAINED, Standing.BYSTANDER):
            return Code.VALUE_NONFINITE_UNCLASSED, "holds NaN, in a tensor that does not seem to be trained"
        return _NONFINITE
    if not found.finite:
        return _infinity_fault(tensor, standing, values)
    if found.negative and moment_of(tensor.role) == 2:
        return Code.VALUE_NEGATIVE_MOMENT, "holds a negative second moment"
    limit = slot.limit if (slot := slot_named(tensor.role)) else _EXTREME.get(tensor.role, math.inf)
    is_extreme = found.largest > limit and _has_usual_scale(tensor)
    if is_extreme and not _is_mask(tensor, standing, values):
        return Code.VALUE_EXTREME, f"holds a value beyond {limit:.0e}"
    return None


def _infinity_fault(tensor: Tensor, standing: Standing, values: Values) -> _Fault | None:
    if standing in _BESIDE_THE_MODEL or _is_mask(tensor, standing, values):
        return None
    if standing in (Standing.TRAINED, Standing.WEIGHT):
        return _NONFINITE
    if np.isinf(values).all():
        return None  # a bound, or the minimum or maximum of an observer that has seen nothing yet
    return Code.VALUE_NONFINITE_UNCLASSED, "holds infinity among other values, which is right only in a buffer"


def _is_mask(tensor: Tensor, standing: Standing, values: Values) -> bool:
    """Recognises an attention mask. A plain one is zero where it lets through, and ALiBi's masks out a good share."""
    if standing is Standing.TRAINED or values.dtype.kind == "c":
        return False
    wide = values.astype(np.float64)
    passed = wide[wide > _MASKED_OUT]
    if len(passed) == len(wide) or passed.max(initial=0) > -_MASKED_OUT:
        return False
    if _MASK_NAME.search(tensor.name):
        return True
    # The bias of a linear layer may be zero too, and has one axis.
    is_plain = len(passed) > 0 and not passed.any() and (len(tensor.shape) > 1 or standing is not Standing.WEIGHT)
    return is_plain or (standing is not Standing.WEIGHT and len(passed) <= 0.75 * len(wide))


def _lists_special_values(values: Values) -> bool:
    """Recognises a table of constants: NaN and each infinity once, which neither divergence nor damage would give."""
    if values.dtype.kind == "c":
        return False
    wide = values.astype(np.float64)
    return sorted(map(str, wide[~(np.abs(wide) < 1e-38)][:4])) == ["-inf", "inf", "nan"]


def _has_usual_scale(tensor: Tensor) -> bool:
    """Tells whether large values are suspect. float8 weights are scaled to fill their range."""
    return tensor.dtype.itemsize > 1 and (tensor.is_parameter or tensor.is_optimizer_state)

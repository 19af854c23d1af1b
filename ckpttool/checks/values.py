"""NaN, infinity, negative second moments, and values that are merely suspect."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator

from ckpttool.checks.other_models import other_weights
from ckpttool.checks.verdict import Verdict, not_applicable
from ckpttool.engine.kernels import Kernels
from ckpttool.engine.scan import Band
from ckpttool.engine.team import Team
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.findings import Check, Code, Finding, merged
from ckpttool.shards.tensors import Kind, Role, Tensor

# Far above anything in a healthy run, and far below what a flipped exponent bit gives.
_EXTREME = {Role.MODEL: 1e4, Role.MASTER: 1e4, Role.EXP_AVG: 1e6, Role.EXP_AVG_SQ: 1e12}
_SECOND_MOMENTS = (Role.EXP_AVG_SQ, "max_exp_avg_sq")
_MASK = re.compile(r"(mask|(causal|alibi|attn|attention|mask)_bias)$")
_STARTS_AT_ZERO = re.compile(r"lora_(B|embedding_A)\b")


class ValueCheck:
    def __init__(self, checkpoint: Checkpoint, kernels: Kernels) -> None:
        self._checkpoint, self._kernels = checkpoint, kernels
        self._judged = {key for key, tensor in checkpoint.tensors.items() if _is_judged(tensor)}
        self._judged |= other_weights(checkpoint)
        self._all_zero: dict[str, bool] = {}
        self._findings: set[Finding] = set()
        self._lock = threading.Lock()

    def observe(self, band: Band) -> None:
        tensor = band.placement.tensor
        if tensor.key not in self._judged or band.placement.is_replica:
            return
        found = self._kernels.extremes(band.values)
        faults = []
        if not found.finite:
            may_be_mask = tensor.kind is Kind.UNKNOWN and _MASK.search(tensor.name)
            certain = (tensor.is_parameter and not may_be_mask) or tensor.is_optimizer_state
            doubt = "in a second model" if tensor.role == Role.EXTRA else "which is right only in a buffer"
            unclassed = (Code.VALUE_NONFINITE_UNCLASSED, f"holds NaN or infinity, {doubt}")
            faults.append((Code.VALUE_NONFINITE, "holds NaN or infinity") if certain else unclassed)
        elif found.negative and tensor.role in _SECOND_MOMENTS:
            faults.append((Code.VALUE_NEGATIVE_MOMENT, "holds a negative second moment"))
        elif found.largest > _EXTREME.get(tensor.role, float("inf")) and _has_usual_scale(tensor):
            faults.append((Code.VALUE_EXTREME, f"holds a value beyond {_EXTREME[tensor.role]:.0e}"))
        findings = [Finding(code, message, band.placement.file, (tensor.key,)) for code, message in faults]
        with self._lock:
            self._findings.update(findings)
            self._all_zero[tensor.key] = self._all_zero.get(tensor.key, True) and found.largest == 0

    def pool(self, team: Team) -> None:
        """A weight is all zeros only if it is on every rank."""
        for key, all_zero in team.pooled("zeros", self._all_zero.items()):
            self._all_zero[key] = self._all_zero.get(key, True) and all_zero

    def verdict(self) -> Verdict:
        if not self._judged:
            return not_applicable(Check.VALUES, "no floating-point parameters")
        return Verdict(Check.VALUES, merged([*sorted(self._findings, key=str), *self._zero_weights()]))

    def _zero_weights(self) -> Iterator[Finding]:
        for key, tensor in self._checkpoint.tensors.items():
            dense = tensor.is_parameter and sum(size > 1 for size in tensor.shape) > 1
            expected = self._checkpoint.state.step == 0 or _STARTS_AT_ZERO.search(tensor.name)
            if self._all_zero.get(key) and dense and not expected:
                yield Finding(Code.VALUE_ALL_ZERO, "a weight matrix is all zeros", None, (key,))


def _is_judged(tensor: Tensor) -> bool:
    is_real = tensor.dtype.is_float or tensor.dtype.name.startswith("complex")
    return is_real and tensor.role != Role.EXTRA and not (tensor.role == Role.MODEL and tensor.kind is Kind.BUFFER)


def _has_usual_scale(tensor: Tensor) -> bool:
    """float8 weights are scaled to fill their range."""
    return tensor.dtype.itemsize > 1 and (tensor.is_parameter or tensor.is_optimizer_state)

"""Works out what an optimizer's own arithmetic allows its state to be, whatever the gradients were.

Adam keeps m = (1-b1) sum(b1^i g_i) and v = (1-b2) sum(b2^i g_i^2). By Cauchy and Schwarz, |m| <= C sqrt(v) with
C = (1-b1) / sqrt((1-b2) (1 - b1^2/b2)). An update adds nothing negative to v, and moves a weight by lr m / sqrt(v).
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache, lru_cache

import ml_dtypes
import numpy as np

from ckpttool.core.arrays.dtypes import DType, Values
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.grouping import nested
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.training.optimizers.registry import bounds_of
from ckpttool.training.optimizers.table import Bounds

UNBOUNDED = "no plain Adam moments with their betas"
EVERYWHERE = "the bound fails all over, so this is another optimizer than Adam, or its betas were changed"
_BLOCK, _BELOW_THE_LEAST_CODE = 256, 4e-5
"""FP8 codes round 2e-6 of their block's largest value to zero, and may do so to each of many updates."""
_CORRECTED_STEPS = np.arange(1, 10_000)


@cache
def spacing(dtype: DType) -> float:
    """Returns the gap between neighbouring numbers, relative to them. Stochastic rounding may err by all of it."""
    return float(ml_dtypes.finfo(dtype.numpy).eps)  # type: ignore[no-untyped-call]


def underflow(dtype: DType) -> float:
    """Returns the magnitude below which a kernel may flush a number to zero."""
    return float(ml_dtypes.finfo(dtype.numpy).smallest_normal)  # type: ignore[no-untyped-call]


def before_rounding(squares: Values, at: Values) -> Values:
    """Returns the most that these second moments can have been. A zero among large ones may once have been a code."""
    values = squares[at].astype("f8")
    near = at[values == 0, None] + np.arange(1 - _BLOCK, _BLOCK)
    values[values == 0] = _BELOW_THE_LEAST_CODE * squares.take(near, mode="clip").astype("f4").max(axis=1, initial=0)
    return values


@dataclass(frozen=True)
class Decays:
    """The decay rates of the two moments. In each method, `dtype` is rounded to twice in each update."""

    first: float
    second: float

    def __str__(self) -> str:
        return f"betas ({self.first:g}, {self.second:g})"

    def ratio(self, dtype: DType) -> float:
        """Returns the C of |m| <= C sqrt(v). It is infinite where m outlasts sqrt(v)."""
        up, down = 1 + 2 * spacing(dtype), 1 - 2 * spacing(dtype)
        room = 1 - (self.first * up) ** 2 / (self.second * down)
        return (1 - self.first) * up / math.sqrt((1 - self.second) * down * room) if room > 0 else math.inf

    def lost(self, dtype: DType) -> float:
        """Returns how much of v can have been lost to underflow."""
        return 2 * underflow(dtype) / (1 - self.second)

    def kept(self, dtype: DType, updates: int) -> float:
        """Returns the share of v that is left after so many updates without a gradient."""
        return (self.second * (1 - 2 * spacing(dtype))) ** updates

    @lru_cache(maxsize=64)  # noqa: B019 (a run has few)
    def stride(self, dtype: DType) -> float:
        """Returns the largest update in units of the learning rate, with bias correction or without."""
        t = _CORRECTED_STEPS
        so_far = np.sqrt(1 - min(1.0, self.first**2 / self.second) ** t)
        return self.ratio(dtype) * max(1.0, float((so_far * np.sqrt(1 - self.second**t) / (1 - self.first**t)).max()))


@dataclass(frozen=True)
class Trained:
    """One parameter, with the state that its optimizer keeps for it."""

    name: str
    weight: Tensor | None
    """The one that is updated: the master, if there is one."""
    slots: Mapping[str, Tensor]
    bounds: Bounds
    state: ParameterState

    @property
    def mean(self) -> Tensor | None:
        return self.slots.get(self.bounds.mean)

    @property
    def square(self) -> Tensor | None:
        return self.slots.get(self.bounds.square)

    @property
    def decays(self) -> Decays | None:
        betas = self.state.settings.get("betas")
        numbers = (
            [beta for beta in betas[:2] if isinstance(beta, int | float)] if isinstance(betas, tuple | list) else []
        )
        return Decays(*numbers) if len(numbers) == 2 and 0 <= numbers[0] < 1 and 0 < numbers[1] < 1 else None

    def setting(self, name: str) -> float | None:
        value = self.state.settings.get(name)
        return float(value) if isinstance(value, int | float) else None


def trained_parameters(checkpoint: Checkpoint) -> dict[str, Trained]:
    """Returns each parameter that has optimizer state. It has no bounds unless all that state is plain and known."""
    state = (t for t in checkpoint.tensors.values() if t.is_optimizer_state and t.role != Role.MASTER and t.is_stored)
    found = {}
    for name, slots in nested((tensor.name, tensor.role, tensor) for tensor in state).items():
        weights = (checkpoint.get(role, name) for role in (Role.MASTER, Role.MODEL))
        weight = next((weight for weight in weights if weight and weight.dtype.is_float), None)
        is_plain = all(slot.dtype.is_float and slot.dtype.itemsize > 1 for slot in slots.values())
        bounds = bounds_of(slots) if is_plain and len({slot.shape for slot in slots.values()}) == 1 else Bounds()
        found[name] = Trained(
            name, weight, slots, bounds, checkpoint.state.parameters.get(name) or ParameterState(None, {})
        )
    return found

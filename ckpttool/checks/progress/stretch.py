"""Describes the stretch of training between two saves, and how far it can have taken each parameter."""

from __future__ import annotations

import math
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ckpttool.checks.tensors.breaches import precision
from ckpttool.containers.torch.quantised import is_quantised
from ckpttool.core.arrays.dtypes import FLOAT32, DType, Values
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import CkpttoolError, unless_malformed
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.registry import format_of
from ckpttool.training.optimizers.bounds import Decays, Trained, spacing, trained_parameters, underflow
from ckpttool.training.optimizers.registry import moment_of
from ckpttool.training.optimizers.table import Bounds

_SHOWS_A_CUT = 8
"""Fewer elements beyond their bound may be flipped bits."""
_ALIGNED = 0.7


@dataclass(frozen=True)
class Side:
    """One model of one save."""

    checkpoint: Checkpoint
    step: int | None
    peak_rate: float | None
    """The highest learning rate of its schedule."""
    obeys_bounds: bool = True

    @cached_property
    def parameters(self) -> Mapping[str, Trained]:
        """Returns what training changes: the parameters with optimizer state, or every one where that is not known."""
        found = trained_parameters(self.checkpoint)
        if not self.obeys_bounds or (found and format_of(self.checkpoint).scales_moments(self.checkpoint)):
            found = {name: replace(own, bounds=Bounds()) for name, own in found.items()}
        # A quantised moment may keep its codes while it changes.
        found = {
            n: replace(p, slots={}) if any(is_quantised(s.array) for s in p.slots.values()) else p
            for n, p in found.items()
        }
        if self.checkpoint.opaque or not any(own.weight for own in found.values()):
            found = {**self.weights, **found}
        return found

    @cached_property
    def weights(self) -> Mapping[str, Trained]:
        """Returns every parameter, without its optimizer's state."""
        model, states = self.checkpoint.role(Role.MODEL), self.checkpoint.state.parameters
        return {
            name: Trained(name, weight, {}, Bounds(), states.get(name) or ParameterState(None, {}))
            for name, weight in model.items()
            if weight.is_parameter and weight.dtype.is_float and not weight.alias_of
        }

    @property
    def has_state(self) -> bool:
        return any(own.slots for own in self.parameters.values())


def peak_rate_of(checkpoint: Checkpoint) -> float | None:
    """Returns the highest learning rate that a save mentions in its schedule or its groups."""
    scheduler = checkpoint.state.scheduler if isinstance(checkpoint.state.scheduler, Mapping) else {}
    entries = {**checkpoint.state.other, **scheduler}
    named = [
        value for key, value in entries.items() if str(key).endswith(("max_lr", "max_lrs", "base_lrs", "initial_lr"))
    ]
    rates = [rate for value in named for rate in (value if isinstance(value, list) else [value])]
    with suppress(CkpttoolError), unless_malformed("the schedule is unusual"):
        if schedule := format_of(checkpoint).counters_of(checkpoint).schedule:
            rates.append(schedule.peak_lr)
    return max((rate for rate in rates if isinstance(rate, float)), default=None)


def momentum_of(parameter: Trained) -> Tensor | None:
    """Returns the first moment, also of an optimizer without bounds."""
    return next((slot for role, slot in parameter.slots.items() if moment_of(role) == 1 and slot.dtype.is_float), None)


@dataclass(frozen=True)
class Stretch:
    """One parameter at both ends. Each method takes some values now and before, and gives their excess over a bound."""

    now: Trained
    before: Trained
    steps: int | None
    """By the trainer's count, which includes those that the optimizer skipped."""
    peak_rate: float

    @property
    def updates(self) -> int | None:
        """Returns how many the optimizer has counted for this parameter."""
        now, before = self.now.state.step, self.before.state.step
        return None if now is None or before is None else now - before

    @property
    def most_updates(self) -> int | None:
        """Returns the larger of the two counts, since some trainers update several times in a step."""
        known = [count for count in (self.updates, self.steps) if count is not None]
        return max(*known, 1) if known else None

    @property
    def rates(self) -> tuple[float, float]:
        return self.before.setting("lr") or 0.0, self.now.setting("lr") or 0.0

    @property
    def decays(self) -> list[Decays]:
        """Returns both ends' decay rates, or nothing unless both keep Adam's moments."""
        found = [end.decays for end in (self.before, self.now) if end.square and end.decays]
        return found if len(found) == 2 else []

    def decayed(self, now: Values, before: Values) -> Values | None:
        """Bounds a second moment: v >= b2^k v_before."""
        if not self.decays or (updates := self.most_updates) is None:
            return None
        dtype = _coarser(now, before)
        kept, lost = min(own.kept(dtype, updates) for own in self.decays), max(own.lost(dtype) for own in self.decays)
        return _over(before.astype("f8") * kept, now.astype("f8") + lost)

    def fallen(self, now: Values, before: Values) -> Values:
        """Bounds a slot that never shrinks."""
        dtype = _coarser(now, before)
        return _over(before.astype("f8") * (1 - spacing(dtype)), now.astype("f8") + underflow(dtype))

    def moved(self, now: Values, before: Values) -> Values | None:
        """Bounds a weight."""
        allowed = self._reach(now, before)
        return None if allowed is None else _over(np.abs(now.astype("f8") - before.astype("f8")), allowed)

    def is_renormalised(self, now: Values, before: Values, width: int) -> bool:
        """Tells whether rows of an embedding break the bound only as `max_norm` does, which cuts them to one length.

        Every row that breaks the bound must be such a one, so that no fault hides among them.
        """
        if (reach := self._reach(now, before)) is None:
            return False
        new, old, reach = (values.astype("f8").reshape(-1, width) for values in (now, before, reach))
        if (beyond := np.abs(new - old) > reach).sum() < _SHOWS_A_CUT:
            return False
        cut = beyond.any(axis=1)
        new, old, reach = new[cut], old[cut], reach[cut]
        lengths, former, slack = (np.linalg.norm(rows, axis=1) for rows in (new, old, reach))
        is_one_length = (lengths - slack).max() <= (lengths + slack).min()
        # Rows that were lost, and have been trained since, are short too, but point elsewhere.
        is_aligned = np.median((new * old).sum(axis=1) / (lengths * former)) > _ALIGNED
        is_scaled = (np.abs(new - old * (lengths / former)[:, None]) <= reach).all()
        return bool(is_one_length and is_aligned and is_scaled and ((lengths > 0) & (lengths < former)).all())

    def _reach(self, now: Values, before: Values) -> Values | None:
        """Returns how far each weight can have moved: k lr (C + decay |w|), and what rounding adds."""
        strides = [own.stride(self.now.square.dtype) for own in self.decays if self.now.square]
        if self.now.bounds.stride and self.now.bounds == self.before.bounds:
            strides.append(self.now.bounds.stride)
        rate, updates = max(*self.rates, self.peak_rate), self.most_updates
        if not (strides and rate and updates):
            return None
        dtype, decay = _coarser(now, before), max(end.setting("weight_decay") or 0 for end in (self.now, self.before))
        # Errors of stochastic rounding add up as a random walk does. Rounding to nearest at most doubles an update.
        relative = min(1.0, updates * rate * decay) + spacing(dtype) * (1 + 4 * math.sqrt(updates))
        allowed: Values = updates * rate * max(strides) + relative * np.abs(before.astype("f8")) + underflow(dtype)
        return allowed

    def sure_to_move(self, weights: Values, means: Values, squares: Values) -> int:
        """Counts the weights that the last update was too large for rounding to undo."""
        if not self.decays or self.updates == 0 or not (step := self.now.state.step):
            return 0
        roots = np.sqrt(squares.astype("f8") / (1 - self.decays[-1].second ** step)) + (self.now.setting("eps") or 1e-6)
        update = min(self.rates) * np.abs(means.astype("f8")) / roots
        return int((update > 4 * spacing(precision(weights)) * np.abs(weights.astype("f8"))).sum())


def _over(found: Values, allowed: Values) -> Values:
    """What is not a number is left to the check of values."""
    return np.nan_to_num(found / allowed)


def _coarser(now: Values, before: Values) -> DType:
    return max(precision(now), precision(before), FLOAT32, key=spacing)

"""Joins and splits the precision-aware optimizer's masters: a bf16 weight, rounded half up, and 16 signed bits."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ckpttool.core.arrays.dtypes import BFLOAT16, FLOAT32, INT16, Values
from ckpttool.core.arrays.lazy import Array, Computed
from ckpttool.core.errors import DamagedError
from ckpttool.engine.fetch import sample
from ckpttool.formats.megatron.layout.settings import Settings


def are_remainders(masters: Iterable[Array], settings: Settings, may_read: bool) -> bool:
    """The layouts that gather on one rank copy remainders into float32, where they show as whole numbers."""
    largest = max(masters, key=lambda array: array.size, default=None)
    if largest is None or largest.dtype is INT16:
        return largest is not None
    if not (may_read and settings.get("use_precision_aware_optimizer") and settings.get("bf16")):
        return False
    try:
        values = sample(largest)
    except DamagedError:
        return False
    return bool(np.mean(values == np.rint(values)) > 0.95)


def completed(weight: Array, remainder: Array) -> Array:
    return Computed(FLOAT32, _join, weight, remainder)


def remainder_of(master: Array) -> Array:
    return Computed(INT16, _low_bits, master)


def weight_of(master: Array) -> Array:
    """The weight that `remainder_of` completes. At a tie it is not the master rounded to nearest even."""
    return Computed(BFLOAT16, _high_bits, master)


def _high_bits(out: Values, masters: Values) -> None:
    out.view(np.uint16)[...] = (masters.view(np.uint32) + np.uint32(0x8000)) >> 16


def _join(out: Values, weights: Values, remainders: Values) -> None:
    out.view(np.int32)[...] = (weights.view(np.int16).astype(np.int32) << 16) + remainders.astype(np.int32)


def _low_bits(out: Values, masters: Values) -> None:
    out[...] = masters.view(np.int32).astype(np.int16)

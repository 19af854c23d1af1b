"""Describes flat optimizer buffers as they are stored, and ties a stretch of one to a parameter by its values."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from ckpttool.core.arrays.casting import cast_into
from ckpttool.core.arrays.dtypes import UINT8, Values
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import DamagedError
from ckpttool.core.grouping import grouped
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import sample
from ckpttool.formats.common.reading import as_damage
from ckpttool.formats.megatron.buffers.buckets import ALIGNMENT, aligned
from ckpttool.formats.megatron.layout.slots import Rank, Slot
from ckpttool.training.optimizers.registry import tables
from ckpttool.training.optimizers.table import Geometry

_SAMPLE = 96
_FP8_PRECISION = 0.15
_MASTERS = ("param", "fp32_param")
ORDER_REMEDY = "list the trained parameters in module order with --param-order FILE"


@cache
def role_of(stored: object) -> str | None:
    """Returns the role of an optimizer's tensor that is understood. Each has one element for each of its weight's."""
    if stored in _MASTERS:
        return Role.MASTER
    slots = (slot for table in tables() if "megatron" in table.frameworks for slot in table.slots)
    return next((slot.name for slot in slots if slot.name == stored and slot.geometry is Geometry.ELEMENT), None)


class Ambiguous(Exception):
    """The files do not show which parameters the optimizer's nameless state belongs to."""


@dataclass(frozen=True)
class FlatBuffer:
    """The optimizer state of one model chunk's parameters of one dtype, on one model-parallel rank."""

    rank: Rank
    dtype: str | None
    """Of the parameters, where that is recorded. FP8 ones count as `uint8`."""
    buckets: Sequence[Mapping[str, Array]]
    """Each by role."""
    file: str
    coalesced: bool = False
    """The buckets were joined into one, and their borders are lost."""
    borders: Sequence[frozenset[int]] = ()
    """For each bucket, the offsets at which stored chunks begin. Each parameter and each gap begins one."""
    stored: Sequence[Array] = ()
    """The tensors of a pickled state that it is made of."""

    @property
    def lengths(self) -> list[int]:
        return [next(iter(bucket.values())).size for bucket in self.buckets]


def without_gaps(bucket: Array, borders: Iterable[int]) -> Array:
    """A bucket whose parameters are not known, less each stretch that may be a gap, as those hold anything.

    A gap is a chunk of its own that ends where the next parameter is aligned.
    """
    kept, start = [], 0
    for border in sorted(borders):
        if border > start and border % ALIGNMENT:
            kept.append(narrow(bucket, 0, start, border))
            start = aligned(border)
    if start < bucket.size:
        kept.append(narrow(bucket, 0, start, bucket.size))
    return concatenate(kept) if kept else bucket


def dtypes_in(key: Any) -> list[str]:
    """The parameters' dtype and, up to checkpoint version 3.0, the gradients'."""
    return re.findall(r"torch[.:](\w+)", str(key))


def coalesced_buffers(state: Any, rank: Rank, file: str) -> Iterator[FlatBuffer]:
    """From the dict in `distrib_optim.pt`, or in a `param_state` object."""
    with as_damage("is not a distributed optimizer's state", file):
        for index in sorted(key for key in state if isinstance(key, int)):
            for key, tensors in state[index].items():
                stored_as = tensors.items() if isinstance(tensors, dict) else ()
                parts = {r: own for name, own in stored_as if isinstance(own, Array | list) and (r := role_of(name))}
                if not parts:
                    continue
                # Until 2024 a buffer was a list of buckets, under the gradients' dtype alone.
                stored = [array for own in parts.values() for array in (own if isinstance(own, list) else [own])]
                bucket = {role: concatenate(own) if isinstance(own, list) else own for role, own in parts.items()}
                if len({array.shape for array in bucket.values()}) != 1 or len(bucket[Role.MASTER].shape) != 1:
                    raise ValueError("its buffers differ in length")
                dtype = dtypes_in(key)[0] if isinstance(key, str | tuple) else None
                yield FlatBuffer(rank, dtype, [bucket], file, coalesced=True, stored=stored)


def by_buffer(chunk: Iterable[Slot], quantized: bool = False) -> dict[str, list[Slot]]:
    """A model chunk has one buffer for each dtype. A `quantized` job keeps the matrices of its layers in FP8."""
    return grouped(chunk, lambda s: (UINT8 if quantized and s.parameter.is_linear else s.parameter.dtype).name)


class Sampler:
    """Compares a few masters with a few weights. Whatever cannot be read agrees with nothing, and is left to verify."""

    def __init__(self, weights: Mapping[str, Array]) -> None:
        self._weights = weights
        self._samples: dict[object, Values] = {}

    def matches(self, slot: Slot, masters: Array, offset: int = 0, inexact: bool = False) -> bool:
        """Whether the masters from `offset` on round to the slot's weights, but for a flipped bit or so."""
        if offset + slot.size > masters.size:
            return False
        weights = self._sample(slot, slot.cut(self._weights[slot.parameter.name]))
        found = self._sample((masters, offset, slot.size), narrow(masters, 0, offset, offset + slot.size))
        if weights is None or found is None:
            return False
        rounded = np.empty_like(weights)
        cast_into(rounded, found)
        with np.errstate(all="ignore"):
            tolerance = _FP8_PRECISION if inexact else 0
            same = np.isclose(rounded.astype(np.float64), weights.astype(np.float64), tolerance, 0, equal_nan=True)
        return int((~same).sum()) <= (len(same) + 12) // 16

    def _sample(self, key: object, array: Array) -> Values | None:
        if key not in self._samples:
            with suppress(DamagedError):
                self._samples[key] = sample(array, _SAMPLE)
        return self._samples.get(key)

"""Below stage 3 a rank keeps Muon's momentum of every matrix that reaches into its partition, whole and end to end."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

from ckpttool.core.arrays.lazy import Array, zeros
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.tiling import concatenate, pad
from ckpttool.core.arrays.views import narrow
from ckpttool.formats.deepspeed.layout.partitions import FlatGroup
from ckpttool.training.optimizers.builtin import MUON

(MOMENTUM,) = MUON.roles


def is_muon(settings: Mapping[str, Any]) -> bool:
    return bool(settings.get("use_muon"))


def _held(flat: FlatGroup, sizes: Sequence[int], rank: int) -> list[tuple[int, int]]:
    low, high = rank * flat.partition, (rank + 1) * flat.partition
    return [(at, size) for at, size in zip(flat.starts, sizes, strict=False) if at < high and low < at + size]


def as_stored(whole: Array, flat: FlatGroup, sizes: Sequence[int], rank: int) -> Array:
    """`whole` is the momentum of the group, laid out as its weights are."""
    parts = [narrow(whole, 0, at, at + size) for at, size in _held(flat, sizes, rank)]
    return concatenate(parts) if parts else zeros(whole.dtype, (0,))


def as_partitions(stored: Sequence[object], flat: FlatGroup, sizes: Sequence[int]) -> list[Array] | None:
    """Returns None unless each rank's has the length for that. With an offloaded optimizer they are partitions."""
    partitions = []
    for rank, own in enumerate(stored):
        held = _held(flat, sizes, rank)
        if not (held and isinstance(own, Array) and own.size == sum(size for _, size in held)):
            return None
        ends = [*(at for at, _ in held[1:]), max(sum(held[-1]), (rank + 1) * flat.partition)]
        offsets = accumulate((size for _, size in held), initial=0)
        spans = zip(offsets, held, ends, strict=False)
        parts = [pad(narrow(flatten(own), 0, low, low + size), 0, end - at) for low, (at, size), end in spans]
        first = rank * flat.partition - held[0][0]
        lead = [zeros(own.dtype, (-first,))] if first < 0 else []
        partitions.append(narrow(concatenate([*lead, *parts]), 0, max(first, 0), max(first, 0) + flat.partition))
    return partitions

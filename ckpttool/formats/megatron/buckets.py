"""Where parameters lie in the distributed optimizer's flat buffers: last parameter first, each one aligned."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpttool.formats.megatron.grid import Grid
from ckpttool.formats.megatron.settings import Settings
from ckpttool.formats.megatron.slots import Modules, Rank, Slot

ALIGNMENT = 64


class Placed(NamedTuple):
    slot: Slot
    offset: int


@dataclass(frozen=True)
class Bucket:
    length: int
    """Without the padding at its end, which depends on DP and is not stored."""
    placed: Sequence[Placed]


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return -(-offset // alignment) * alignment


def pack(slots: Sequence[Slot], bucket_size: int | None, alignment: int = ALIGNMENT) -> list[Bucket]:
    """The buckets that a job makes. A shared embedding has one to itself."""
    buckets: list[Bucket] = []
    placed: list[Placed] = []
    end = 0
    for slot in reversed(slots):
        start = aligned(end, alignment)
        if slot.shared and placed:
            buckets.append(Bucket(start, placed))
            placed, start = [], 0
        placed.append(Placed(slot, start))
        end = start + slot.size
        if slot.shared or (bucket_size is not None and end >= bucket_size):
            buckets.append(Bucket(end, placed))
            placed, end = [], 0
    return [*buckets, Bucket(end, placed)] if placed else buckets


def fill(slots: Sequence[Slot], lengths: Iterable[int], alignment: int) -> list[Bucket] | None:
    """Buckets of stored lengths, or None if the slots do not fill them exactly."""
    waiting, buckets = list(slots), []
    for length in lengths:
        placed, end = [], 0
        while waiting and (start := aligned(end, alignment)) < length:
            placed.append(Placed(waiting.pop(), start))
            end = start + placed[-1].slot.size
        if length not in (end, aligned(end, alignment)):
            return None
        buckets.append(Bucket(length, placed))
    return None if waiting else buckets


def coalesced(buckets: Iterable[Bucket]) -> Bucket:
    placed: list[Placed] = []
    length = 0
    for bucket in buckets:
        placed += (Placed(slot, length + offset) for slot, offset in bucket.placed)
        length += bucket.length
    return Bucket(length, placed)


def bucket_size(settings: Settings, grid: Grid, modules: Modules) -> int | None:
    """For the first model chunk. Megatron never divides the buffers of the others."""
    if not settings.get("overlap_grad_reduce"):
        return None
    if count := settings.get("ddp_num_buckets"):
        return int(sum(slot.size for chunk in modules.chunks(Rank(0, 0, 0)) for slot in chunk) // count)
    return int(settings.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * grid.replicas))

"""Lays parameters out in the distributed optimizer's flat buffers: the last one first, and each aligned."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import Modules, Rank, Slot, wholes

ALIGNMENT = 64


class Placed(NamedTuple):
    slot: Slot
    offset: int

    @property
    def end(self) -> int:
        return self.offset + self.slot.size


@dataclass(frozen=True)
class Bucket:
    length: int
    """Without the padding at its end, which depends on DP and is not stored."""
    placed: Sequence[Placed]

    @property
    def borders(self) -> set[int]:
        """Where its parameters begin and end. The pieces of one have no border between them."""
        offsets = {one.slot: one for one in self.placed}
        return {at for whole in wholes(offsets) for at in (offsets[whole[0]].offset, offsets[whole[-1]].end)}


def aligned(offset: int, alignment: int = ALIGNMENT) -> int:
    return -(-offset // alignment) * alignment


def laid_out(whole: Sequence[Slot], start: int) -> list[Placed]:
    """The slots of one parameter. A buffer lists parameters backwards, and the pieces of each forwards."""
    offsets = itertools.accumulate((slot.size for slot in whole), initial=start)
    return [Placed(slot, offset) for slot, offset in zip(whole, offsets, strict=False)]


def pack(slots: Sequence[Slot], bucket_size: int | None, alignment: int = ALIGNMENT) -> list[Bucket]:
    """The buckets that a job makes. A shared embedding has one to itself."""
    buckets: list[Bucket] = []
    placed: list[Placed] = []
    end = 0
    for whole in reversed(wholes(slots)):
        start, shared = aligned(end, alignment), whole[0].shared
        if shared and placed:
            buckets.append(Bucket(start, placed))
            placed, start = [], 0
        placed += laid_out(whole, start)
        end = placed[-1].end
        if shared or (bucket_size is not None and end >= bucket_size):
            buckets.append(Bucket(end, placed))
            placed, end = [], 0
    return [*buckets, Bucket(end, placed)] if placed else buckets


def fill(slots: Sequence[Slot], lengths: Iterable[int], alignment: int) -> list[Bucket] | None:
    """Buckets of stored lengths, or None if the slots do not fill them exactly."""
    waiting, buckets = wholes(slots), []
    for length in lengths:
        placed: list[Placed] = []
        end = 0
        while waiting and (start := aligned(end, alignment)) < length:
            placed += laid_out(waiting.pop(), start)
            end = placed[-1].end
        if length not in (end, aligned(end, alignment)):
            return None
        buckets.append(Bucket(length, placed))
    return None if waiting else buckets


def coalesced(buckets: Sequence[Bucket]) -> Bucket:
    *starts, length = itertools.accumulate((bucket.length for bucket in buckets), initial=0)
    pairs = zip(starts, buckets, strict=True)
    return Bucket(length, [Placed(slot, start + offset) for start, bucket in pairs for slot, offset in bucket.placed])


def bucket_size(settings: Settings, grid: Grid, modules: Modules) -> int | None:
    """For the first model chunk. Megatron never divides the buffers of the others."""
    if not settings.get("overlap_grad_reduce"):
        return None
    if count := settings.get("ddp_num_buckets"):
        return int(sum(slot.size for chunk in modules.chunks(Rank(0, 0, 0)) for slot in chunk) // count)
    return int(settings.get("ddp_bucket_size") or max(40_000_000, 1_000_000 * grid.replicas))

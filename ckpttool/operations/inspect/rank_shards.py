"""Finds which rank's files hold which part of each tensor."""

from __future__ import annotations

import os
import re
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.records import InMemory, Record
from ckpttool.discovery.locate import Parts, locate
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.placements import Placement, place
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.rank_names import rank_name
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike

MOST_PIECES = 150_000
"""In all maps together. Layers that are cut alike share one map."""


class RankShard(NamedTuple):
    rank: str
    box: Box
    is_replica: bool


@dataclass(frozen=True)
class RankShards:
    bytes_by_rank: Mapping[str, Mapping[str, int]]
    """In rank order, then by role. Replicas count."""
    maps: Mapping[str, tuple[RankShard, ...]]
    """By tensor key."""
    unmapped: int
    """Tensors for which there was no room."""


@closing_files()
def rank_shards(
    path: PathLike, parts: Parts, options: ReadOptions, mapped: Collection[str], component: str | None = None
) -> RankShards:
    """Locates every stored piece, one tensor at a time, and keeps those of the tensors in `mapped`."""
    save = read_save(locate(path, parts), options, component)
    sizes: dict[str, Counter[str]] = defaultdict(Counter)
    maps: dict[str, tuple[RankShard, ...]] = {}
    distinct: dict[tuple[RankShard, ...], tuple[RankShard, ...]] = {}
    room, unmapped = MOST_PIECES, 0

    @cache
    def rank(file: str) -> str:
        return rank_name(os.path.relpath(file, save.located.home.path))

    for tensor in save.as_one(save.further_models).tensors.values():
        held = tuple(RankShard(rank(file), p.piece.box, p.is_replica) for p in place([tensor])[0] if (file := _file(p)))
        for piece in held:
            sizes[piece.rank][tensor.role] += piece.box.size * tensor.dtype.itemsize
        if not held or tensor.key not in mapped:
            continue
        if held not in distinct and len(held) <= room:
            distinct[held], room = held, room - len(held)
        if held in distinct:
            maps[tensor.key] = distinct[held]
        else:
            unmapped += 1
    return RankShards({name: sizes[name] for name in sorted(sizes, key=_by_numbers)}, maps, unmapped)


def _file(placement: Placement) -> str | None:
    origin = placement.piece.origin
    if isinstance(origin, Record):
        return None if isinstance(origin.source, InMemory) else origin.source.path
    return placement.file


def _by_numbers(name: str) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(12), name)

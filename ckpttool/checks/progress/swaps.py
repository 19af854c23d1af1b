"""Proves that two ranks hold each other's state: each one's values can follow only from what the other had."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from itertools import combinations
from typing import NamedTuple

import numpy as np

from ckpttool.checks.progress.regions import Quantity, values_in
from ckpttool.checks.progress.stretch import Stretch
from ckpttool.checks.tensors.breaches import Breach
from ckpttool.core.arrays.boxes import Box, bands
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.records import Record
from ckpttool.engine.gather import Gatherer

_MOST_FILES, _SAMPLED, _NO_CHANCE = 16, 4096, 4


class _Sample(NamedTuple):
    stretch: Stretch
    now: Values
    before: Values


def swapped_files(quantity: Quantity, breaches: Collection[Breach], paired: Mapping[str, Stretch]) -> set[str]:
    def broken(now: _Sample, before: _Sample) -> int:
        count, bound = min(len(now.now), len(before.before)), quantity.bound(now.stretch)
        with np.errstate(all="ignore"):
            excess = bound(now.now[:count], before.before[:count]) if bound else None
        return _SAMPLED if excess is None or count < _NO_CHANCE else int((excess > 1).sum())

    if not 1 < len({breach.file for breach in breaches}) <= _MOST_FILES:
        return set()
    return {
        file
        for (one, a), (two, b) in combinations(_samples(quantity, breaches, paired).items(), 2)
        if broken(a, a) + broken(b, b) >= _NO_CHANCE and not broken(a, b) and not broken(b, a)
        for file in (one, two)
    }


def _samples(quantity: Quantity, breaches: Collection[Breach], paired: Mapping[str, Stretch]) -> dict[str, _Sample]:
    """Reads the start of each file's first broken record. That is one tensor's chunk, or a flat partition."""
    broken, first = {(breach.name, breach.file) for breach in breaches}, dict[str, Record]()
    starts: dict[Record, tuple[int, str, Box]] = {}
    for name, stretch in paired.items():
        tensor = quantity.of(stretch.now)
        for piece in tensor.array.pieces(tensor.array.box) if tensor and tensor.array.size else ():
            if tensor and isinstance(record := piece.origin, Record):
                starts[record] = min(start := (piece.offset, name, piece.box), starts.get(record, start))
                if (tensor.key, record.source.path) in broken:
                    first.setdefault(record.source.path, record)
    gatherer, samples = Gatherer(summing=False), {}
    for file, record in first.items():
        stretch, box = paired[starts[record][1]], next(bands(starts[record][2], _SAMPLED))
        now, before = (values_in(quantity.of(end), box, gatherer) for end in (stretch.now, stretch.before))
        if now is not None and before is not None:
            samples[file] = _Sample(stretch, now, before)
    return samples

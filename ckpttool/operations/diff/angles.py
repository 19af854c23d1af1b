"""Measures how far tensors have moved as a whole. Only those that differ are read again for it."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial

import numpy as np

from ckpttool.core.arrays.dtypes import FLOAT64, Values
from ckpttool.core.arrays.lazy import Array
from ckpttool.engine.gather import BAND, Gatherer
from ckpttool.engine.workers import Workers

_STEP = BAND // FLOAT64.itemsize


def angles_between(
    pairs: Mapping[str, tuple[Array, Array]], gatherers: tuple[Gatherer, Gatherer], pool: Workers
) -> dict[str, tuple[float | None, float | None]]:
    """Returns the norm of the difference over that of the first, and the cosine."""
    real = [key for key, pair in pairs.items() if all(array.dtype.numpy.kind != "c" for array in pair)]
    mine = pool.team.share(real, lambda key: pairs[key][0].nbytes)
    sums = {key: np.zeros((-(-pairs[key][0].size // _STEP), 4)) for key in mine}

    def read(gatherer: Gatherer, array: Array, start: int) -> Values:
        with gatherer.scratch(array.dtype, min(_STEP, array.size - start)) as values:
            gatherer.fill_range(array, start, values)
            return values.astype(np.float64)

    def add(key: str, band: int) -> None:
        a, b = (read(gatherer, array, band * _STEP) for gatherer, array in zip(gatherers, pairs[key], strict=True))
        with np.errstate(all="ignore"):
            sums[key][band] = a @ a, b @ b, a @ b, (moved := a - b) @ moved

    pool.run(partial(add, key, band) for key, own in sums.items() for band in range(len(own)))
    totals = dict(pool.team.pooled("angles", [(key, own.sum(0).tolist()) for key, own in sums.items()]))
    return {
        key: (math.sqrt(moved / aa) if aa else None, ab / math.sqrt(aa) / math.sqrt(bb) if aa and bb else None)
        for key, (aa, bb, ab, moved) in totals.items()
        if math.isfinite(aa + bb)
    }

"""Scales a matrix so that the weights of each output have a given norm, which is how DoRA ends a merge."""

from __future__ import annotations

from functools import partial

import numpy as np

from ckpttool.core.arrays.boxes import Box, bands
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.lazy import Array, Generated, Read
from ckpttool.core.arrays.reshaping import flatten

_AT_ONCE = 1 << 17


def with_norms(matrix: Array, norms: Array, of_columns: bool) -> Array:
    kernel = partial(_scale_columns, []) if of_columns else _scale_rows
    return Generated(matrix.dtype, matrix.shape, partial(kernel, matrix, flatten(norms)), matrix, norms)


def _scale_rows(matrix: Array, norms: Array, out: Values, box: Box, read: Read) -> None:
    for band in bands(matrix.box.along(0, box.start[0], box.stop[0]), max(_AT_ONCE, matrix.shape[1])):
        rows, wanted = read(matrix, band), read(norms, Box(band.start[:1], band.shape[:1]))
        with np.errstate(all="ignore"):
            factors = _factors(wanted, np.square(rows, dtype=np.float64).sum(axis=1), out)
            out[band.relative_to(box.start).slices[0]] = rows[:, box.slices[1]] * factors[:, None]


def _scale_columns(found: list[Values], matrix: Array, norms: Array, out: Values, box: Box, read: Read) -> None:
    """Every box needs a pass over all rows, so its result is kept in `found`. Workers that race get the same bits."""
    with np.errstate(all="ignore"):
        if not found:
            parts = bands(matrix.box, max(_AT_ONCE, matrix.shape[1]))
            squares = np.zeros(matrix.shape[1])
            for band in parts:
                squares += np.square(read(matrix, band), dtype=np.float64).sum(axis=0)
            found.append(_factors(read(norms, norms.box), squares, out))
        np.multiply(read(matrix, box), found[0][box.slices[1]], out=out)


def _factors(wanted: Values, squares: Values, like: Values) -> Values:
    factors: Values = (wanted.astype(np.float64) / np.sqrt(squares)).astype(like.dtype)
    return factors

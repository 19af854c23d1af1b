"""Stores a model's weights as a quantised model stores its own, for `--quantise-like`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

import ml_dtypes
import numpy as np

from ckpttool.core.arrays.boxes import Box, Shape, bands
from ckpttool.core.arrays.casting import cast, cast_into
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.formulas import Quantised
from ckpttool.core.arrays.fp4 import Fp4Codes, fp4_scales
from ckpttool.core.arrays.generated import grid_of, repeated
from ckpttool.core.arrays.lazy import Array, Computed, Generated, Read
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common import fp8, mxfp4

_OF_THE_SCHEME = (fp8.QUANTIZATION, "dtype", "torch_dtype")
_finfo: Any = ml_dtypes.finfo
_AT_ONCE, _SMALL_GRID = 1 << 18, 1 << 16
_ROUNDING, _WASTED_RANGE = 1 + 2**-7, 64


def quantised_like(weights: Mapping[str, Tensor], like: Checkpoint) -> tuple[dict[str, Array], list[str]]:
    """Returns the arrays to store, and what the user should know. Each weight takes the type that `like` has for it."""
    theirs, config = like.role(Role.MODEL), like.state.model_config
    scales, packed = fp8.scales_of(theirs), mxfp4.packed_in(theirs)
    if not packed and (fp8.method_of(config) not in fp8.METHODS or not any(scales.values())):
        raise UnsupportedError("--quantise-like must name a model in FP8 with scales, or in MXFP4")
    if not (scales.keys() | packed.keys()) & weights.keys():
        raise UsageError(f"--quantise-like is another model: it quantises {some_of([*scales, *packed], 2)}")
    # A loader would take such a matrix for a quantised one that has lost its scales.
    if unknown := [n for n, w in weights.items() if len(w.shape) > 1 and n not in theirs and n not in packed]:
        raise UsageError(f"--quantise-like does not have {some_of(unknown, 2)}, so it is not known how to store that")
    if bare := [name for name, scale in scales.items() if scale is None and name in weights]:
        raise UnsupportedError(f"--quantise-like has {some_of(bare, 2)} in FP8 without a scale")
    arrays: dict[str, Array] = {}
    for name, weight in weights.items():
        if name in packed:
            _require_shape(weight, mxfp4.decoded_shape(packed[name][0].array))
            arrays[name + mxfp4.BLOCKS] = Fp4Codes(weight.array, weight.key)
            arrays[name + mxfp4.SCALES] = fp4_scales(weight.array, weight.key)
        elif scale := scales.get(name):
            _require_shape(weight, theirs[name].shape)
            arrays[name], arrays[scale.name] = _in_fp8(weight, theirs[name], scale, config)
        else:
            is_cast = name in theirs and weight.dtype.is_float and theirs[name].dtype.is_float
            arrays[name] = cast(weight.array, theirs[name].dtype) if is_cast else weight.array
    calibrated = {name: t.array for name, t in theirs.items() if fp8.OF_ACTIVATIONS.search(name) and name not in arrays}
    lacking = [name for name, t in theirs.items() if name not in arrays and name not in calibrated and not t.alias_of]
    remarks = {
        "the scales of activations are those of --quantise-like: {}": list(calibrated),
        "the source lacks these tensors of --quantise-like: {}": lacking,
        "--quantise-like lacks these tensors, so they keep their type: {}": [n for n in arrays if n not in theirs],
    }
    return arrays | calibrated, [text.format(some_of(names, 2)) for text, names in remarks.items() if names]


def config_like(config: Mapping[str, Any], like: Checkpoint) -> dict[str, Any]:
    theirs = like.state.model_config or {}
    own = {key: value for key, value in config.items() if key not in _OF_THE_SCHEME}
    return own | {key: theirs[key] for key in _OF_THE_SCHEME if key in theirs}


def _require_shape(weight: Tensor, shape: Shape) -> None:
    if weight.shape != shape:
        raise UsageError(f"--quantise-like has {weight.name} as {list(shape)}, and the source as {list(weight.shape)}")


def _in_fp8(weight: Tensor, like: Tensor, scale: Tensor, config: fp8.Config) -> tuple[Array, Array]:
    block, old = fp8.factors_of(like, scale, config)
    weight = replace(weight, array=cast(weight.array, FLOAT32))
    largest = Generated(FLOAT32, old.shape, partial(_largest, weight, block), weight.array)
    top = float(_finfo(like.dtype.numpy).max)
    is_power = fp8.has_powers_of_two(scale, config)
    stored_as = np.dtype("float8_e8m0fnu") if scale.dtype is UINT8 else scale.dtype.numpy
    new = Computed(FLOAT32, partial(_choose_scales, top, is_power, stored_as), largest, old)
    codes = Quantised(like.dtype, top, weight.array, repeated(new, block, weight.shape))
    stored = Computed(scale.dtype, lambda out, values: cast_into(out.view(stored_as), values), new)
    return codes, reshape(stored, scale.shape)


def _choose_scales(
    top: float, is_power: bool, stored_as: np.dtype[Any], out: Values, largest: Values, old: Values
) -> None:
    """A block keeps its old scale while that suits it, so weights that have not changed keep their bits."""
    with np.errstate(all="ignore"):
        new = np.maximum(largest / np.float32(top), np.float32(_finfo(stored_as).tiny))
        new = np.exp2(np.ceil(np.log2(new.astype(np.float64)))) if is_power else new
        suits = (largest <= old * (top * _ROUNDING)) & ((largest >= old * (top / _WASTED_RANGE)) | (largest == 0))
        out[:] = np.where(suits, old, new.astype(np.float32).astype(stored_as).astype(np.float32))


@lru_cache(maxsize=32)
def _recent(weight: Array) -> tuple[threading.Lock, list[Values]]:
    return threading.Lock(), []


def _largest(weight: Tensor, block: Shape, out: Values, box: Box, read: Read) -> None:
    """Every band of a weight needs its blocks' scales, so where blocks are large they are found once and kept."""
    grid = Box((0,) * len(block), grid_of(weight.shape, block))
    if grid.size > _SMALL_GRID:
        out[...] = _largest_in(weight, block, box, read)
        return
    lock, found = _recent(weight.array)
    with lock:
        found += [] if found else [_largest_in(weight, block, grid, read)]
    out[...] = found[0][box.slices]


def _largest_in(weight: Tensor, block: Shape, cells: Box, read: Read) -> Values:
    largest = np.zeros(cells.shape, np.float32)
    region = Box(tuple(_times(cells.start, block)), tuple(_times(cells.shape, block))).intersect(weight.array.box)
    for band in bands(region, _AT_ONCE) if region else ():
        values, places = np.abs(read(weight.array, band)), list[slice]()
        for axis in reversed(range(len(block))):
            cell = np.arange(band.start[axis], band.stop[axis]) // block[axis] - cells.start[axis]
            values = np.maximum.reduceat(values, np.flatnonzero(np.diff(cell, prepend=-1)), axis)
            places.insert(0, slice(cell[0], cell[-1] + 1))
        np.maximum(largest[tuple(places)], values, out=largest[tuple(places)])
    if not np.isfinite(largest).all():
        raise UsageError(f"{weight.key} has NaN or infinity, so no scale fits it")
    return largest


def _times(numbers: Shape, block: Shape) -> Iterator[int]:
    return (number * size for number, size in zip(numbers, block, strict=True))

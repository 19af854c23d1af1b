"""Where a TP shard lies in its tensor, as the header of a weight file says it.

`local#global` pairs are separated by `;` and mean `full[global] = shard[local]`. Axes are separated by `|`, and each
is `start,stop,step`. A fused tensor has one pair for each part, so joining its shards end to end would be wrong.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from ckpttool.core.arrays.boxes import Box, Shape, replaced
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile, tiled
from ckpttool.core.arrays.views import crop
from ckpttool.core.limits import SLICES, check_shape

_PAIRS, _SHAPE = "local_global_slices_pairs", "unsharded_shape"
_WHOLE_AXIS = "None,None,None"
_NUMPY_INTEGER = re.compile(r"np\.int\d+\((\d+)\)")  # how numpy 2 prints the sizes of fused tensors


@dataclass(frozen=True)
class Slices:
    full_shape: Shape
    shape: Shape
    pairs: tuple[tuple[Box, Box], ...]
    """(in the shard, in the full tensor)"""
    text: str = field(compare=False)

    def shard_of(self, full: Array) -> Array:
        return tiled(full.dtype, self.shape, (Tile(local.start, crop(full, whole)) for local, whole in self.pairs))

    def header(self, version: str) -> dict[str, str]:
        return {"version": version, _PAIRS: self.text, _SHAPE: str(self.full_shape)}


@dataclass(frozen=True)
class Sharding:
    """How TP cuts one parameter, and the stage that writes its files."""

    stage: int
    slices: tuple[Slices, ...]
    """By TP rank."""

    def assembled(self, shards: Sequence[Array]) -> Array:
        """Joins a shard of each TP rank."""
        pairs = ((shard, pair) for shard, own in zip(shards, self.slices, strict=True) for pair in own.pairs)
        tiles = (Tile(whole.start, crop(shard, local)) for shard, (local, whole) in pairs)
        return tiled(shards[0].dtype, self.slices[0].full_shape, tiles)


def parse_slices(header: Mapping[str, str], shape: Shape) -> Slices:
    """Raises `ValueError` unless the pairs use every element of a shard of this shape exactly once."""
    for key in (_PAIRS, _SHAPE, "version"):
        if key not in header:
            raise ValueError(f"no {key}")
    sizes = _NUMPY_INTEGER.sub(r"\1", header[_SHAPE]).strip("()").split(",")
    check_shape(full_shape := tuple(int(size) for size in sizes if size.strip()), "its header")
    SLICES.check(header[_PAIRS].count(";") + 1, "its header")
    slices = _parsed(full_shape, shape, header[_PAIRS])
    parts = [local for local, _ in slices.pairs]
    overlap = any(part.intersect(other) for i, part in enumerate(parts) for other in parts[:i])
    if overlap or sum(part.size for part in parts) != Box.whole(shape).size:
        raise ValueError(f"its slices do not fill its shape {list(shape)}")
    return slices


def split_evenly(full_shape: Shape, axis: int, fused: Sequence[int], tp: int, rank: int) -> Slices:
    """One rank's share. `fused` has the lengths of the parts that are split one by one, if there are several."""

    def along(start: int, stop: int) -> str:
        return "|".join(f"{start},{stop},None" if i == axis else _WHOLE_AXIS for i in range(len(full_shape)))

    pairs, before = [], 0
    for length in fused or (full_shape[axis],):
        share = length // tp
        local = along(before // tp, before // tp + share) if fused else "|".join([_WHOLE_AXIS] * len(full_shape))
        pairs.append(f"{local}#{along(before + rank * share, before + (rank + 1) * share)}")
        before += length
    return _parsed(full_shape, replaced(full_shape, axis, before // tp), ";".join(pairs))


def _parsed(full_shape: Shape, shape: Shape, text: str) -> Slices:
    pairs = []
    for pair in text.split(";"):
        local_text, _, whole_text = pair.partition("#")
        local, whole = _box(local_text, shape), _box(whole_text, full_shape)
        if local.shape != whole.shape:
            raise ValueError(f"{local} of the shard cannot be {whole} of the tensor")
        pairs.append((local, whole))
    return Slices(full_shape, shape, tuple(pairs), text)


def _box(text: str, shape: Shape) -> Box:
    box, axes = Box.whole(shape), text.split("|")
    if len(axes) > len(shape):
        raise ValueError(f"{text} has more axes than {list(shape)}")
    for axis, numbers in enumerate(axes):
        start, stop, step = (None if word == "None" else int(word) for word in numbers.split(","))
        box = box.along(axis, start or 0, shape[axis] if stop is None else stop)
        if step not in (None, 1) or not box.fits(shape):
            raise ValueError(f"{text} is no box inside {list(shape)}")
    return box

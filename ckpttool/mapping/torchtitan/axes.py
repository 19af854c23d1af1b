"""Regroups the axes of an array after a pattern such as `e 2 f h -> e h (f 2)`, which is its own inverse backwards."""

from __future__ import annotations

import re
from collections.abc import Mapping
from math import prod

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.views import permute


def rearranged(array: Array, pattern: str, known: Mapping[str, int], backwards: bool = False) -> Array:
    """A number is an axis of that length. Of the names in brackets, all but one must have `known` lengths.

    Raises `ValueError` if the array does not fit.
    """
    before, after = map(_groups, pattern.split("->")[:: -1 if backwards else 1])
    lengths = {name: int(name) for group in (*before, *after) for name in group if name.isdecimal()} | dict(known)
    for group, length in zip(before, array.shape, strict=True):
        rest = length // prod(lengths.get(name, 1) for name in group)
        if prod(lengths.setdefault(name, rest) for name in group) != length:
            raise ValueError(f"an axis of {length} is not {' x '.join(str(lengths[name]) for name in group)}")
    old, new = ([name for group in side for name in group if name != "1"] for side in (before, after))
    moved = array if old == new else permute(reshape(array, map(lengths.__getitem__, old)), map(old.index, new))
    return reshape(moved, (prod(map(lengths.__getitem__, group)) for group in after))


def _groups(side: str) -> list[list[str]]:
    return [group.strip("()").split() for group in re.findall(r"\(.*?\)|\w+", side)]

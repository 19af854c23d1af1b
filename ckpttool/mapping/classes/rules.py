"""Defines the two kinds of difference between a model's files and its memory. Each has an inverse.

In a template, `#` stands for a number that both sides share, such as a layer's, and `*` for that of an expert.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from functools import cache, reduce
from typing import Any

from msgspec import Struct

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import permute, select, split, stack
from ckpttool.core.errors import UsageError
from ckpttool.core.limits import EXPERTS

Config = Mapping[str, Any]
_NUMBER = re.compile(r"\.(\d+)(?![^.])")
"""It is sought after a dot, which the regex engine finds fast."""


@cache
def pattern_of(template: str) -> re.Pattern[str]:
    return re.compile(re.escape(template).replace(r"\#", r"(\d+)").replace(r"\*", r"\d+"))


def filled(template: str, numbers: Sequence[str], expert: int = 0) -> str:
    return template.replace("#", "{}").replace("*", str(expert)).format(*numbers)


def template_of(name: str) -> str:
    return _NUMBER.sub(".#", f".{name}")[1:]


def numbers_in(name: str) -> tuple[str, ...]:
    return tuple(_NUMBER.findall(f".{name}"))


def setting(config: Config, key: str, default: Any = None) -> Any:
    """`key` has dots for the sections of the config."""
    return reduce(
        lambda at, word: at.get(word, default) if isinstance(at, Mapping) else default, key.split("."), config
    )


class Rename(Struct, frozen=True, array_like=True):
    """Gives a module, and all that lies in it, another name in the files. The longest that matches applies."""

    memory: str
    saved: str


def renamed_by(renames: Sequence[Rename], name: str, to_saved: bool) -> str:
    best, longest = name, (-1, 0)
    for rename in renames:
        old, new = (rename.memory, rename.saved) if to_saved else (rename.saved, rename.memory)
        # A number that is spelt out beats a `#`.
        if (match := pattern_of(old).match(f"{name}.")) and (length := (match.end(), -old.count("#"))) > longest:
            best, longest = (filled(new, match.groups()) + f"{name}."[match.end() :]).removesuffix("."), length
    return best


class Fusion(Struct, frozen=True, omit_defaults=True):
    """One tensor on one side is several on the other, or is one with its elements in another order.

    The fields are the steps from the whole to its parts, in order.
    """

    whole: str
    parts: tuple[str, ...]
    """If they have a `*`, the whole has the experts on a first axis."""
    is_saved_whole: bool = False
    transposed: bool = False
    """The last two axes change places."""
    axis: int = 0
    interleaved: bool = False
    """Along the axis, the whole has the elements of its first and second halves in turn."""
    shares: tuple[str, ...] = ()
    """The config's keys to which the parts' sizes are proportional. Without any, the parts are equal."""
    rope_heads: str | None = None
    """The config's key for the number of heads, if the first two parts have rotary pairs as neighbours in the whole."""

    @property
    def stacks_experts(self) -> bool:
        return "*" in self.parts[0]

    def side(self, saved: bool) -> tuple[str, ...]:
        """Returns its templates in the files, or in memory."""
        return (self.whole,) if saved == self.is_saved_whole else self.parts

    def take_apart(self, whole: Array, config: Config) -> list[Array]:
        """Returns the parts, expert by expert."""
        whole = self._turned(whole)
        experts = range(EXPERTS.check(whole.shape[0], "the model")) if self.stacks_experts else ()
        parts = []
        for array in [select(whole, 0, expert) for expert in experts] if self.stacks_experts else [whole]:
            array = _paired(array, self.axis, 1, to_halves=True) if self.interleaved else array
            shares = [_count(config, key) for key in self.shares] or [1] * len(self.parts)
            sizes = [array.shape[self.axis] * share // sum(shares) for share in shares]
            parts += self._rotated(split(array, sizes, self.axis), config, to_halves=True)
        return parts

    def put_together(self, parts: Sequence[Array], config: Config) -> Array:
        arrays = []
        for start in range(0, len(parts), len(self.parts)):
            array = concatenate(self._rotated(parts[start : start + len(self.parts)], config, False), self.axis)
            arrays.append(_paired(array, self.axis, 1, to_halves=False) if self.interleaved else array)
        return self._turned(stack(arrays) if self.stacks_experts else arrays[0])

    def _turned(self, array: Array) -> Array:
        last = len(array.shape) - 1
        return permute(array, (*range(last - 1), last, last - 1)) if self.transposed else array

    def _rotated(self, parts: Sequence[Array], config: Config, to_halves: bool) -> list[Array]:
        if self.rope_heads is None:
            return list(parts)
        heads = _count(config, self.rope_heads)
        return [*(_paired(part, 0, heads, to_halves) for part in parts[:2]), *parts[2:]]


def _paired(array: Array, axis: int, groups: int, to_halves: bool) -> Array:
    """Within each group along an axis, turns neighbouring pairs into two halves, or back."""
    before, half, after = array.shape[:axis], array.shape[axis] // groups // 2, array.shape[axis + 1 :]
    grouped = reshape(array, (*before, groups, *((half, 2) if to_halves else (2, half)), *after))
    order = (*range(axis + 1), axis + 2, axis + 1, *range(axis + 3, len(grouped.shape)))
    return reshape(permute(grouped, order), array.shape)


def _count(config: Config, key: str) -> int:
    value = setting(config, key)
    if type(value) is not int or value < 1:
        raise UsageError(f"the model's config must give {key} as a whole number, which says how a tensor is laid out")
    return value

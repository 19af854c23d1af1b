"""Defines how some tensors of torchtitan become some of Hugging Face's. Each step is a view, and so has an inverse."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from msgspec import Struct, field

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import select, split, stack
from ckpttool.core.limits import EXPERTS
from ckpttool.mapping.naming import rope_reordered
from ckpttool.mapping.torchtitan.axes import rearranged

Size = Callable[[str], int]
"""Gives the value of a config's key, or of a product of keys and numbers such as `4 * hidden_size`."""


class Rule(Struct, frozen=True, forbid_unknown_fields=True, eq=False):
    """On the way to Hugging Face, its steps are taken in the order of these fields."""

    titan: tuple[str, ...]
    hf: tuple[str, ...]
    axis: int = 0
    """Several of torchtitan's tensors are joined along this one."""
    axes: str | None = None
    where: Mapping[str, str] = field(default_factory=dict)
    """The lengths of those `axes` that a shape does not show."""
    swap: bool = False
    """The two halves of the rows change places."""
    rows: tuple[str, ...] = ()
    """The length of each part, on the side that has several. They are equal unless given."""
    groups: str = "1"
    """torchtitan's tensor holds each group's share of each part in turn."""
    rotary: tuple[str, ...] = ()
    """The heads of the first parts. torchtitan has their rotary pairs in neighbouring rows."""
    beside: str | None = None
    """Where two rules give the same name, the first applies in a layer that has this Hugging Face tensor."""

    @property
    def stacks_experts(self) -> bool:
        return "{expert}" in self.hf[0]

    def to_hf(self, arrays: Sequence[Array], size: Size) -> list[Array]:
        """Returns the parts of each expert in turn. Raises `ValueError` for a shape that does not fit."""
        whole = self._moved(self._joined(arrays, self.axis, 1, size), size, backwards=False)
        count = EXPERTS.check(whole.shape[0], "the model") if self.stacks_experts else 0
        each = [select(whole, 0, expert) for expert in range(count)] or [whole]
        parts = [part for one in each for part in self._parts(one, len(self.hf), 0, size(self.groups), size)]
        return self._turned(parts, size, to_interleaved=False)

    def to_titan(self, arrays: Sequence[Array], size: Size) -> list[Array]:
        parts, count = self._turned(arrays, size, to_interleaved=True), len(self.hf)
        each = [self._joined(parts[at : at + count], 0, size(self.groups), size) for at in range(0, len(parts), count)]
        if len({one.shape for one in each}) > 1:
            raise ValueError("the experts differ in shape")
        whole = self._moved(stack(each) if self.stacks_experts else each[0], size, backwards=True)
        return self._parts(whole, len(self.titan), self.axis, 1, size)

    def _moved(self, array: Array, size: Size, backwards: bool) -> Array:
        if self.swap:
            return concatenate(split(array, [array.shape[0] // 2] * 2)[::-1])
        known = {axis: size(length) for axis, length in self.where.items()}
        return rearranged(array, self.axes, known, backwards) if self.axes else array

    def _turned(self, parts: Sequence[Array], size: Size, to_interleaved: bool) -> list[Array]:
        pairs = zip(parts, map(size, self.rotary), strict=False)
        turned = [rope_reordered(part, max(part.shape[0] // heads, 1), to_interleaved) for part, heads in pairs]
        return [*turned, *parts[len(turned) :]]

    def _lengths(self, total: int, count: int, size: Size) -> list[int]:
        lengths = list(map(size, self.rows)) or [total // count] * count
        if sum(lengths) != total:
            raise ValueError(f"{total} rows are not parts of {lengths}")
        return lengths

    def _parts(self, array: Array, count: int, axis: int, groups: int, size: Size) -> list[Array]:
        if count == 1:
            return [array]
        lengths = self._lengths(array.shape[axis], count, size)
        if groups == 1:
            return split(array, lengths, axis)
        shares = split(_by_group(array, groups), [length // groups for length in lengths], axis=1)
        return [reshape(share, (n, *array.shape[1:])) for share, n in zip(shares, lengths, strict=True)]

    def _joined(self, arrays: Sequence[Array], axis: int, groups: int, size: Size) -> Array:
        if len(arrays) == 1:
            return arrays[0]
        lengths, others = [a.shape[axis] for a in arrays], {a.shape[:axis] + a.shape[axis + 1 :] for a in arrays}
        if len(others) > 1 or lengths != self._lengths(sum(lengths), len(arrays), size):
            raise ValueError("the parts do not fit together")
        if groups == 1:
            return concatenate(arrays, axis)
        return reshape(concatenate([_by_group(array, groups) for array in arrays], 1), (sum(lengths), *others.pop()))


def _by_group(array: Array, groups: int) -> Array:
    return reshape(array, (groups, array.shape[0] // groups, *array.shape[1:]))

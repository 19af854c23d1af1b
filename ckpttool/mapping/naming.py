"""Maps one framework's tensor names to the neutral ones. Each rule is a view, and so has an inverse."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Annotated, Literal

from msgspec import Meta, Struct

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import permute, select, split, stack
from ckpttool.core.limits import EXPERTS
from ckpttool.mapping.architecture import Architecture

_FIELDS = {"layer": r"\d+", "expert": r"\d+", "p": "weight|bias"}
Fields = Mapping[str, str]


@cache
def pattern_of(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", lambda field: f"(?P<{field[1]}>{_FIELDS[field[1]]})", re.escape(template)))


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    stored: str
    parts: Annotated[tuple[str, ...], Meta(min_length=1)]
    """Neutral names. If they have `{expert}` and the stored name does not, experts are stacked on a first axis."""
    join: Literal["rows", "grouped", "stacked"] = "rows"
    """`rows`: one part after another. `grouped`: q, k and v for each KV head in turn. `stacked`: on a new axis."""
    transpose: bool = False
    """Matrices are stored as `[in, out]`."""
    tp: int | None = None
    fsdp: int = 0
    when: str | None = None
    """A flag that the caller must give for this rule to apply."""

    def __post_init__(self) -> None:
        for field in re.findall(r"\{(\w+)\}", "".join((self.stored, *self.parts))):
            if field not in _FIELDS:
                raise ValueError(f"{{{field}}} is unknown; a name may have {{layer}}, {{expert}} and {{p}}")
        stored, *parts = (
            pattern_of(template).groupindex.keys() - {"expert"} for template in (self.stored, *self.parts)
        )
        if any(fields != stored for fields in parts):
            raise ValueError(f"{self.stored} and its parts have different fields")

    @property
    def stacks_experts(self) -> bool:
        return "{expert}" in self.parts[0] and "{expert}" not in self.stored

    @property
    def is_attention(self) -> bool:
        return ".self_attn." in self.parts[0]

    def tp_axis(self, ndim: int) -> int | None:
        """Returns the axis that tensor parallelism cuts. The bias of a row-parallel layer is not cut."""
        return self.tp if self.tp is not None and self.tp < ndim else None

    def take_apart(self, array: Array, fields: Fields, architecture: Architecture) -> Iterator[tuple[str, Array]]:
        if self.stacks_experts:
            for expert in range(EXPERTS.check(array.shape[0], "the model")):
                yield from self._named(select(array, 0, expert), {**fields, "expert": str(expert)}, architecture)
        else:
            yield from self._named(array, fields, architecture)

    def put_together(self, arrays: list[Array], architecture: Architecture) -> Array:
        """Joins arrays, which are in the order of `part_names`, into the stored tensor."""
        count = len(self.parts)
        joined = [
            self._turned(self._join(arrays[at : at + count], architecture)) for at in range(0, len(arrays), count)
        ]
        return stack(joined) if self.stacks_experts else joined[0]

    def part_names(self, fields: Fields, experts: int) -> list[str]:
        each = [{**fields, "expert": str(e)} for e in range(experts)] if self.stacks_experts else [fields]
        return [part.format(**values) for values in each for part in self.parts]

    def _named(self, array: Array, fields: Fields, architecture: Architecture) -> Iterator[tuple[str, Array]]:
        names = (part.format(**fields) for part in self.parts)
        return zip(names, self._split(self._turned(array), architecture), strict=True)

    def _turned(self, array: Array) -> Array:
        return permute(array, (1, 0)) if self.transpose and len(array.shape) == 2 else array

    def _split(self, array: Array, architecture: Architecture) -> list[Array]:
        count = len(self.parts)
        if count == 1:
            return [array]
        if self.join == "stacked":
            return [select(array, 0, index) for index in range(EXPERTS.check(array.shape[0], "the model"))]
        rows, *rest = array.shape
        heads = [architecture.heads if ".q_proj." in part else architecture.kv_heads for part in self.parts]
        sizes = [n * architecture.head_dim for n in heads] if self.is_attention else [rows // count] * count
        if self.join == "rows":
            return split(array, sizes)
        groups = architecture.kv_heads
        parts = split(reshape(array, (groups, rows // groups, *rest)), [size // groups for size in sizes], axis=1)
        return [reshape(part, (size, *rest)) for part, size in zip(parts, sizes, strict=True)]

    def _join(self, arrays: list[Array], architecture: Architecture) -> Array:
        if self.join != "grouped":
            return stack(arrays) if self.join == "stacked" else concatenate(arrays)
        groups, rest = architecture.kv_heads, arrays[0].shape[1:]
        grouped = concatenate([reshape(array, (groups, array.shape[0] // groups, *rest)) for array in arrays], axis=1)
        return reshape(grouped, (groups * grouped.shape[1], *rest))


class Naming(Struct, frozen=True, forbid_unknown_fields=True):
    name: str
    rules: tuple[Rule, ...]
    """In module order."""
    interleaved_rope: bool = False
    """In each q and k head, rotary pairs are neighbouring rows, not a half apart."""
    rebuilt: tuple[str, ...] = ()
    """Buffers that the model computes by itself, such as rotary frequencies and causal masks."""
    root: str = ""
    """A leading part of the names that some files leave out."""

    def rules_for(self, flags: Collection[str]) -> list[Rule]:
        return [rule for rule in self.rules if rule.when is None or rule.when in flags]

    def match(self, name: str, flags: Collection[str] = ()) -> tuple[Rule, Fields] | None:
        for rule in self.rules_for(flags):
            if found := self._fullmatch(rule.stored, name):
                return rule, found.groupdict()
        return None

    def is_rebuilt(self, name: str) -> bool:
        return any(self._fullmatch(template, name) for template in self.rebuilt)

    def position(self, name: str, flags: Collection[str] = ()) -> tuple[int, ...]:
        """Sorts stored names into module order. Unknown ones come last."""
        found = self.match(name, flags)
        if found is None:
            return (len(self.rules),)
        rule, fields = found
        place: list[int] = []
        for field in ("layer", "expert"):
            if field in fields:
                place += [next(i for i, r in enumerate(self.rules) if f"{{{field}}}" in r.stored), int(fields[field])]
        return (*place, self.rules.index(rule), name.endswith(".bias"))

    def _fullmatch(self, template: str, name: str) -> re.Match[str] | None:
        pattern = pattern_of(template)
        return pattern.fullmatch(name) or (pattern.fullmatch(self.root + name) if self.root else None)


def rope_reordered(array: Array, head_dim: int, to_interleaved: bool) -> Array:
    """Reorders each head's rows: row `j * d/2 + i` of the neutral order is row `2 * i + j` of the interleaved one."""
    rows, *rest = array.shape
    pairs = (2, head_dim // 2) if to_interleaved else (head_dim // 2, 2)
    heads = reshape(array, (rows // head_dim, *pairs, *rest))
    return reshape(permute(heads, (0, 2, 1, *range(3, len(heads.shape)))), array.shape)

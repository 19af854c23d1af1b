"""Maps one framework's tensor names to the neutral ones. Each rule is a view, and so has an inverse."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import cache, cached_property
from typing import Annotated, Literal

from msgspec import Meta, Struct, field, structs

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import permute, select, split, stack
from ckpttool.core.grouping import collected
from ckpttool.core.limits import EXPERTS
from ckpttool.mapping.architecture import Architecture
from ckpttool.mapping.blocks import LAYER, MTP_LAYER, measured, rows_of

_FIELDS = {"layer": r"\d+", "expert": r"\d+", "p": "weight|bias"}
Fields = Mapping[str, str]


@cache
def pattern_of(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", lambda key: f"(?P<{key[1]}>{_FIELDS[key[1]]})", re.escape(template)))


def outline_of(name: str) -> bytes:
    """Returns a name without its numbers. A large model has few outlines, so rules are looked up by them."""
    return name.encode(errors="replace").translate(None, b"0123456789")  # many times faster than on text


def outlines(template: str) -> set[bytes]:
    """Returns the outlines of the names that fit a template."""
    return {outline_of(template.format(layer="", expert="", p=leaf)) for leaf in ("weight", "bias")}


class Rule(Struct, frozen=True, forbid_unknown_fields=True):
    stored: str
    parts: Annotated[tuple[str, ...], Meta(min_length=1)]
    """Neutral names. If they have `{expert}` and the stored name does not, experts are stacked on a first axis."""
    join: Literal["rows", "grouped", "interleaved", "stacked"] = "rows"
    """One part after another; each group's share of each part in turn; a row of each in turn; on a new axis."""
    transpose: bool = False
    """Matrices are stored as `[in, out]`."""
    tp: int | None = None
    fsdp: int = 0
    when: str | None = None
    """A block that the model must have for this rule to apply, or a flag that the caller must give."""
    groups: str = "kv_heads"
    """The size that counts the groups."""
    shift: int = 0
    """Is added to the neutral weight and its master, and not to their moments, to give the stored ones."""

    def __post_init__(self) -> None:
        stored, *parts = (set(re.findall(r"\{(\w+)\}", template)) for template in (self.stored, *self.parts))
        for key in sorted(stored.union(*parts) - _FIELDS.keys()):
            raise ValueError(f"{{{key}}} is unknown; a name may have {{layer}}, {{expert}} and {{p}}")
        if any(fields - {"expert"} != stored - {"expert"} for fields in parts):
            raise ValueError(f"{self.stored} and its parts have different fields")

    @property
    def stacks_experts(self) -> bool:
        return "{expert}" in self.parts[0] and "{expert}" not in self.stored

    @property
    def only_renames(self) -> bool:
        return len(self.parts) == 1 and self.join == "rows" and not (self.transpose or self.stacks_experts)

    @property
    def is_attention(self) -> bool:
        return ".self_attn." in self.parts[0]

    def tp_axis(self, ndim: int) -> int | None:
        """Returns the axis that tensor parallelism cuts. The bias of a row-parallel layer is not cut."""
        return self.tp if self.tp is not None and self.tp < ndim else None

    def take_apart(self, array: Array, fields: Fields, architecture: Architecture) -> Iterator[tuple[str, Array]]:
        if self.only_renames:
            return iter([(self.parts[0].format_map(fields), array)])
        rows = self._rows(architecture)
        count = EXPERTS.check(array.shape[0], "the model") if self.stacks_experts else 1
        wholes = (select(array, 0, expert) for expert in range(count)) if self.stacks_experts else [array]
        arrays = (part for whole in wholes for part in self._split(self._turned(whole), rows, architecture))
        return zip(self.part_names(fields, count), arrays, strict=True)

    def put_together(self, arrays: list[Array], architecture: Architecture) -> Array:
        """Joins arrays, which are in the order of `part_names`, into the stored tensor."""
        if self.only_renames:
            return arrays[0]
        count = len(self.parts)
        joined = [self._join(arrays[at : at + count], architecture) for at in range(0, len(arrays), count)]
        whole = stack(joined) if self.stacks_experts else joined[0]
        if self.join != "interleaved":
            return whole
        # The two axes are merged last. A writer then sees through that, and need not go row by row.
        at = self.stacks_experts + self._is_turned(arrays[0])
        return reshape(whole, (*whole.shape[:at], whole.shape[at] * count, *whole.shape[at + 2 :]))

    def part_names(self, fields: Fields, experts: int) -> list[str]:
        if not self.stacks_experts:
            return [part.format_map(fields) for part in self.parts]
        around = [part.format_map({**fields, "expert": "{}"}) for part in self.parts]
        return [part.format(expert) for expert in range(experts) for part in around]

    def _is_turned(self, array: Array) -> bool:
        return self.transpose and len(array.shape) == 2

    def _turned(self, array: Array) -> Array:
        return permute(array, (1, 0)) if self._is_turned(array) else array

    def _rows(self, architecture: Architecture) -> list[int]:
        """Returns the rows of each part, or nothing if the settings do not give them and the parts are equal."""
        rows = [measured(rows_of(part) or 0, architecture.sizes) or 0 for part in self.parts if self.parts[1:]]
        return rows if all(rows) else []

    def _split(self, array: Array, sizes: list[int], architecture: Architecture) -> list[Array]:
        count = len(self.parts)
        if count == 1:
            return [array]
        if self.join == "stacked":
            return [select(array, 0, index) for index in range(EXPERTS.check(array.shape[0], "the model"))]
        rows, *rest = array.shape
        sizes = sizes or [rows // count] * count
        if self.join == "rows":
            return split(array, sizes)
        groups = sizes[0] if self.join == "interleaved" else architecture.sizes[self.groups]
        parts = split(reshape(array, (groups, rows // groups, *rest)), [size // groups for size in sizes], axis=1)
        return [reshape(part, (size, *rest)) for part, size in zip(parts, sizes, strict=True)]

    def _join(self, arrays: list[Array], architecture: Architecture) -> Array:
        if self.join == "interleaved":
            return stack([self._turned(array) for array in arrays], axis=1 + self._is_turned(arrays[0]))
        if self.join != "grouped":
            return self._turned(stack(arrays) if self.join == "stacked" else concatenate(arrays))
        groups, rest = architecture.sizes[self.groups], arrays[0].shape[1:]
        grouped = concatenate([reshape(array, (groups, array.shape[0] // groups, *rest)) for array in arrays], axis=1)
        return self._turned(reshape(grouped, (groups * grouped.shape[1], *rest)))


def in_layers(rules: Sequence[Rule], layers: str, mtp_layers: str | None) -> Iterator[Rule]:
    """Spells out the rules whose names start with `~`: where they stand, and once more for the MTP layers."""

    def within(rule: Rule, stored: str, neutral: str) -> Rule:
        parts = tuple(part.replace("~", neutral) for part in rule.parts)
        return structs.replace(rule, stored=rule.stored.replace("~", stored), parts=parts)

    yield from (within(rule, layers, LAYER) for rule in rules)
    yield from (within(rule, mtp_layers, MTP_LAYER) for rule in rules if mtp_layers and rule.stored.startswith("~"))


class Naming(Struct, frozen=True, forbid_unknown_fields=True, dict=True):
    name: str
    rules: tuple[Rule, ...]
    """In module order."""
    interleaved_rope: bool = False
    """In each q and k head, rotary pairs are neighbouring rows, not a half apart."""
    rebuilt: tuple[str, ...] = ()
    """Buffers that the model computes by itself, such as rotary frequencies and causal masks."""
    root: str = ""
    """A leading part of the names that some files leave out."""
    zero_centred: bool | None = False
    """Its norms store their weight less 1. None means that they do so if the model's settings say."""
    mtp_after_layers: bool = False
    """The MTP layers are stored as further layers, though the rules have them under their neutral prefix."""
    copies: Mapping[str, str] = field(default_factory=dict)
    """Tensors of each MTP layer that repeat a neutral one."""
    only: tuple[str, ...] | None = None
    """The blocks that its framework has, if not all."""

    def rules_for(self, flags: Collection[str]) -> list[Rule]:
        return [rule for rule in self.rules if rule.when is None or rule.when in flags]

    @cached_property
    def _by_outline(self) -> dict[bytes, list[Rule]]:
        return collected((outline, rule) for rule in self.rules for outline in outlines(rule.stored))

    @cached_property
    def _places(self) -> dict[Rule | str, int]:
        """Has the position of each rule, and of the first one within each stack of layers or of experts."""
        places: dict[Rule | str, int] = {}
        for index, rule in enumerate(self.rules):
            places.setdefault(rule, index)
            for mark in ("{layer}", "{expert}"):
                places.setdefault(rule.stored.partition(mark)[0], index)
        return places

    @cached_property
    def _rebuilt_by_outline(self) -> dict[bytes, list[str]]:
        return collected((outline, template) for template in self.rebuilt for outline in outlines(template))

    def match(self, name: str, flags: Collection[str] = ()) -> tuple[Rule, Fields] | None:
        for whole in (name, self.root + name) if self.root else (name,):
            for rule in self._by_outline.get(outline_of(whole), ()):
                if (rule.when is None or rule.when in flags) and (found := pattern_of(rule.stored).fullmatch(whole)):
                    return rule, found.groupdict()
        return None

    def is_rebuilt(self, name: str) -> bool:
        for whole in (name, self.root + name) if self.root else (name,):
            for template in self._rebuilt_by_outline.get(outline_of(whole), ()):
                if pattern_of(template).fullmatch(whole):
                    return True
        return False

    def position(self, name: str, flags: Collection[str] = ()) -> tuple[int, ...]:
        """Sorts stored names into module order. Unknown ones come last."""
        found = self.match(name, flags)
        if found is None:
            return (len(self.rules),)
        rule, fields = found
        place: list[int] = []
        for key in ("layer", "expert"):
            if key in fields:
                place += [self._places[rule.stored.partition(f"{{{key}}}")[0]], int(fields[key])]
        return (*place, self._places[rule], name.endswith(".bias"))


def rope_reordered(array: Array, head_dim: int, to_interleaved: bool) -> Array:
    """Reorders each head's rows: row `j * d/2 + i` of the neutral order is row `2 * i + j` of the interleaved one."""
    rows, *rest = array.shape
    pairs = (2, head_dim // 2) if to_interleaved else (head_dim // 2, 2)
    heads = reshape(array, (rows // head_dim, *pairs, *rest))
    return reshape(permute(heads, (0, 2, 1, *range(3, len(heads.shape)))), array.shape)

"""Holds a model's tensors, under the names of its files or of its memory, against what its class makes of a config."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from fractions import Fraction
from functools import cache
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Tensor
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import Config, filled, numbers_in, pattern_of, renamed_by, setting, template_of
from ckpttool.mapping.classes.table import Expectations, ModelClass, class_name, one_of_each
from ckpttool.mapping.tables import usual_names

_ABSENT, _EXPERT = object(), re.compile(r"\.experts\.\d+\.")
_IMPLIED = ("head_dim", "num_key_value_heads")
"""A null for these stands for the usual value, and takes no tensor away."""


class Expected:
    """It expects nothing of a config whose settings are beyond those that were seen."""

    def __init__(self, kind: ModelClass, config: Config, weights: Mapping[str, Tensor]) -> None:
        self._kind, self._config = kind, config
        self._expects = kind.expects if kind.expects and _covers(kind.expects, config) else Expectations()
        self._prefix = missing_prefix(kind, weights)
        self._weights = {self._prefix + name: weight for name, weight in weights.items()}
        self._of_first_expert = {name: _EXPERT.sub(".experts.0.", name) for name in self._weights}
        self._held = {own for name in set(self._of_first_expert.values()) for own in self._in_memory(name)}

    @property
    def has_shapes(self) -> bool:
        """Many classes take a `head_dim` that their own configs lack, so its effect was not seen."""
        if self._kind.model_type in usual_names.SIZED_BY_CLASS and not self._kind.is_named_by(self._config):
            return False
        text = setting(self._config, "text_config", self._config)
        hidden, heads, size = (setting(text, key) for key in ("hidden_size", "num_attention_heads", "head_dim"))
        is_unusual = all(type(n) is int for n in (hidden, heads, size)) and heads * size != hidden
        return any("head_dim" in shape or not is_unusual for shape in self._expects.shapes)

    def _in_memory(self, name: str) -> list[str]:
        name = self._kind.as_today(name)
        for fusion in self._kind.fusions:
            if match := next(filter(None, (pattern_of(own).fullmatch(name) for own in fusion.side(True))), None):
                return [filled(own, match.groups()) for own in fusion.side(False)]
        is_renamed = self._kind.renames and not self._kind.has(name, saved=False)
        return [renamed_by(self._kind.renames, name, to_saved=False) if is_renamed else name]

    def lacking(self) -> Iterator[str]:
        """Yields each tensor that is absent beside others of its group. A layer with unknown modules is not judged."""
        held = set(self._held)
        for tie in 2 * self._kind.tied(self._config):  # the first pass may only find the owner
            held |= set(tie) if held & set(tie) else set()
        known, modules = self._kind.templates, {own.rpartition(".")[0] for own in self._kind.templates}
        # Quantisation and older releases give a known module's tensors other names.
        changed = {name.rpartition(".")[0] for name in held if template_of(name) not in known}
        foreign = {_layer_of(f"{module}.") for module in changed if template_of(module) not in modules}
        by_template = collected((template_of(name), name) for name in held if _layer_of(name) not in foreign)
        groups = list(map(expanded, self._expects.together))
        if class_name(self._config) not in ("", self._kind.name):
            # Another class of the type has its own head, or only one tower. Its layers are the same.
            groups = [group for group in groups if all("#" in own for own in group)]
        for group in groups:
            for numbers in sorted({numbers_in(name) for own in group for name in by_template.get(own, ())}):
                for name in (filled(own, numbers) for own in group):
                    if name not in held and name.rpartition(".")[0] not in changed:
                        yield name.removeprefix(self._prefix)

    def misshapen(self) -> Iterator[tuple[Tensor, Shape]]:
        """Yields each weight that has another shape, with the right one. Packed weights are not judged."""
        shapes = self._expects.shapes.items() if self.has_shapes else ()
        sizes = {shape: [size_of(product, self._config) for product in shape.split(",")] for shape, _ in shapes}
        by_template = {own: sizes[shape] for shape, names in shapes for own in expanded(names)}
        either_way = dict(self._kind.loads_either_way)

        @cache
        def template_for(name: str) -> str:
            if (template := template_of(name)) in by_template:
                return template
            return "" if self._kind.is_fused(name, saved=True) else template_of(self._in_memory(name)[0])

        for name, weight in self._weights.items():
            template = template_for(self._of_first_expert[name])
            wanted = other_shape(weight, by_template[template]) if template in by_template else None
            if wanted and not (template in either_way and sorted(wanted) == sorted(weight.shape)):
                yield weight, wanted

    def layer_counts(self) -> Iterator[tuple[str, int, int]]:
        """Yields each stack of layers whose length is not the config's, with both lengths."""
        layers = set(map(_layer_of, self._held))
        for stack, key in self._expects.layers.items():
            stored = sum(bool(pattern_of(f"{stack}.#").fullmatch(layer)) for layer in layers)
            if (said := size_of(key, self._config)) and stored != said:
                yield stack, stored, said


def size_of(product: str, config: Config) -> int | None:
    size = Fraction(1)
    for operator, word in re.findall(r"([*/]?)([^*/]+)", product):
        factor = int(word) if word.isdecimal() else setting(config, word)
        if type(factor) is not int or factor < 1:
            return None
        size = size / factor if operator == "/" else size * factor
    return int(size) if product and size.denominator == 1 else None


def other_shape(weight: Tensor, sizes: Sequence[int | None]) -> Shape | None:
    """Returns the right shape if the weight has another. Integers and bitsandbytes' single columns are packed."""
    if (shape := weight.shape) == tuple(sizes):
        return None
    is_packed = not weight.dtype.is_float or shape[1:] == (1,)
    if is_packed or not weight.array.size or len(shape) != len(sizes):
        return None
    wanted = tuple(size or found for size, found in zip(sizes, shape, strict=True))
    return None if wanted == shape else wanted


def missing_prefix(kind: ModelClass, names: Collection[str]) -> str:
    """Returns the outermost module's name with a dot, if the files leave that out."""
    prefix = f"{kind.prefix}."
    return prefix if kind.count_known([prefix + name for name in one_of_each(names)]) > kind.count_known(names) else ""


def _layer_of(name: str) -> str:
    """Returns the name up to its first number, or nothing for a tensor that lies in no layer."""
    return match[0] if (match := re.match(r"(.*?\.)??\d+(?=\.)", name)) else ""


def _covers(expects: Expectations, config: Config) -> bool:
    def agrees(value: Any, seen: Any) -> bool:
        are_lists = isinstance(seen, list) and isinstance(value, list)
        return all(entry in seen for entry in value) if are_lists else value in (_ABSENT, seen)

    counts = (setting(config, key, 1) for key in expanded(expects.positive) if not key.endswith(_IMPLIED))
    is_positive = all(type(count) is int and count > 0 for count in counts)
    is_usual = not any(config.get(key) is value for key, value in usual_names.OTHER_TIES)
    return (
        is_positive
        and is_usual
        and all(agrees(setting(config, key, _ABSENT), seen) for key, seen in expects.assumes.items())
    )

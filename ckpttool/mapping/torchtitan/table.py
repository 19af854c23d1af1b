"""Loads `tables/torchtitan.yaml`, which says how to read its names."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache, cached_property
from typing import Any, Literal

import msgspec
from msgspec import Struct, field

from ckpttool.containers.text import read_yaml
from ckpttool.core.grouping import collected
from ckpttool.mapping.naming import outline_of
from ckpttool.mapping.tables import table
from ckpttool.mapping.torchtitan.rule import Rule
from ckpttool.mapping.wrappers import unwrapped

Side = Literal["titan", "hf"]
_CHOICE, _PARTS = re.compile(r"\((.*?)\)"), re.compile(r"(.*)\[(.*)\](.*)")


class Entry(Struct, frozen=True, forbid_unknown_fields=True):
    """This is one model in one release. The head of the table explains the fields."""

    model: str
    blocks: tuple[str, ...]
    text: str = "model."
    head: str = "lm_head.weight"
    mtp: str | None = None
    copies: Mapping[str, str] = field(default_factory=dict)
    unused: Mapping[str, tuple[str, float]] = field(default_factory=dict)
    balance: tuple[str, str] | None = None
    is_balanced: bool = True
    lacks: Mapping[str, str] = field(default_factory=dict)
    fixed: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Adapter:
    version: str
    entry: Entry

    @cached_property
    def _rules(self) -> dict[tuple[Side, bytes], list[tuple[Rule, re.Pattern[str]]]]:
        """Keys the rules by their names without numbers, since a model may have 100,000 tensors."""
        blocks = _table()["blocks"]
        rules = [rule for name in self.entry.blocks for pair in blocks[name].items() for rule in self._expanded(*pair)]
        sides: tuple[Side, ...] = ("titan", "hf")
        named = ((side, name, rule) for rule in rules for side in sides for name in getattr(rule, side))
        return collected(
            ((side, outline_of(name.format(layer="", expert=""))), (rule, _pattern(name))) for side, name, rule in named
        )

    def matches(self, side: Side, name: str) -> Iterator[tuple[Rule, re.Match[str]]]:
        candidates = self._rules.get((side, outline_of(name)), ())
        return ((rule, match) for rule, pattern in candidates if (match := pattern.fullmatch(name)))

    def knows(self, name: str, side: Side = "titan") -> bool:
        return self.is_balance(name) or any(self.matches(side, unwrapped(name).removeprefix("mtp_")))

    def is_balance(self, name: str) -> bool:
        return self.entry.balance is not None and name.endswith(self.entry.balance[0])

    def hf_name(self, short: str) -> str:
        return short.replace("~", "^layers.{layer}.").replace("^", self.entry.text).replace("HEAD", self.entry.head)

    def _expanded(self, titan: str, hf: str | Mapping[str, Any]) -> Iterator[Rule]:
        own: dict[str, Any] = {"hf": hf} if isinstance(hf, str) else dict(hf)
        own["beside"] = own.get("beside") and self.hf_name(own["beside"])
        sides = (titan.replace("~", "layers.{layer}."), self.hf_name(own["hf"]))
        for pair in zip(*map(_choices, sides), strict=True):
            for leaf in ("weight", "bias") if "{p}" in titan else ("",):
                ours, theirs = (_parts(name.replace("{p}", leaf)) for name in pair)
                yield msgspec.convert({**own, "titan": ours, "hf": theirs}, Rule)


def adapters_for(config: Mapping[str, Any]) -> list[Adapter]:
    """Returns those of the model that a config of transformers or diffusers describes, the newest release first."""
    return _adapters(str(config.get("model_type") or config.get("_class_name")))


def language_model_of(config: Mapping[str, Any]) -> dict[str, Any] | None:
    """Returns the config of a multimodal model's language model, if that is also a model of its own."""
    text, own_type = config.get("text_config"), f"{config.get('model_type')}_text"
    if not (isinstance(text, Mapping) and _adapters(own_type)):
        return None
    return {**text, **{key: config[key] for key in ["tie_word_embeddings"] if config.get(key)}, "model_type": own_type}


@cache
def _adapters(model_type: str) -> list[Adapter]:
    releases = _table()["releases"].items()
    return [Adapter(version, msgspec.convert(own[model_type], Entry)) for version, own in releases if model_type in own]


@cache
def _table() -> dict[str, Any]:
    return read_yaml(table("torchtitan"))


def _choices(name: str) -> list[str]:
    found = _CHOICE.search(name)
    return [name.replace(found[0], choice) for choice in found[1].split("|")] if found else [name]


def _parts(name: str) -> list[str]:
    found = _PARTS.fullmatch(name)
    return [found[1] + part + found[3] for part in found[2].split(",")] if found else [name]


def _pattern(template: str) -> re.Pattern[str]:
    return re.compile(re.sub(r"\\{(\w+)\\}", r"(?P<\1>0|[1-9]\\d{0,5})", re.escape(template)))

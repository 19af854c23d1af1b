"""Loads the namings and families: those that ship, and a user's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct, field

from ckpttool.containers.text import read_yaml
from ckpttool.containers.typed import typed
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import UsageError
from ckpttool.mapping.naming import Fields, Naming, Rule
from ckpttool.mapping.tables import table
from ckpttool.mapping.wrappers import unwrapped

T = TypeVar("T")
_DEEPEST_PREFIX = 3


class Family(Struct, frozen=True, forbid_unknown_fields=True):
    """A family is one `model_type` of transformers."""

    name: str
    model_class: str = field(name="class")
    saved: str = "hf"
    """The naming of its files."""
    in_memory: str | None = None
    """The naming of its state dict, if that is another."""
    has: tuple[str, ...] = ()
    may_have: tuple[str, ...] = ()
    switches: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """Config keys, and the features that each turns on together."""
    keys: Mapping[str, str | None] = field(default_factory=dict)
    """Its own word for a config key of Llama's; None if it has no such key."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """What a key that is left out means, by Llama's word for it."""
    fixed: Mapping[str, Any] = field(default_factory=dict)
    """Config keys for which only one value can be expressed."""

    def expresses(self, features: Collection[str]) -> bool:
        switched = {feature for group in self.switches.values() if set(group) <= set(features) for feature in group}
        return set(self.has) <= set(features) <= {*self.has, *self.may_have, *switched}


class _File(Struct, forbid_unknown_fields=True):
    namings: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    families: Mapping[str, dict[str, Any]] = field(default_factory=dict)
    shared: Any = None
    """A place for YAML's anchors."""


def _rules(entry: Any) -> Iterator[Any]:
    """Splices lists within lists. A rule without `parts` keeps its name, and one part needs no list."""
    if isinstance(entry, list):
        yield from (rule for inner in entry for rule in _rules(inner))
    elif isinstance(entry, dict) and isinstance(parts := entry.get("parts", entry.get("stored")), str):
        yield {**entry, "parts": [parts]}
    else:
        yield entry


@dataclass(frozen=True)
class Recognised:
    """These stored names follow one table, below a prefix of the user's own such as `net.`."""

    naming: Naming
    prefix: str

    def bare(self, name: str) -> str:
        return unwrapped(name).removeprefix(self.prefix)

    def match(self, name: str) -> tuple[Rule, Fields] | None:
        return self.naming.match(self.bare(name))

    def holds(self, name: str, neutral_name: str) -> bool:
        return bool((match := self.match(name)) and match[0].parts == (neutral_name,))


@dataclass(frozen=True)
class Catalog:
    namings: Mapping[str, Naming]
    families: Mapping[str, Family]

    def extended(self, source: Source) -> Catalog:
        """Adds the namings and families of a YAML file, which take precedence."""

        def decoded(content: Any, kind: type[T], place: str = "") -> T:
            invalid = f"{source.path} is not a valid family file: {place and f'in {place}, '}"
            return typed(content, kind, lambda cause: UsageError(invalid + cause), strict=False)

        file, namings, families = decoded(read_yaml(source), _File), dict(self.namings), dict(self.families)
        for name, entry in file.namings.items():
            namings[name] = decoded({**entry, "name": name, "rules": list(_rules(entry.get("rules")))}, Naming, name)
        for name, entry in file.families.items():
            family = families[name] = decoded({**entry, "name": name}, Family, name)
            for missing in {family.saved, family.in_memory or family.saved} - namings.keys():
                raise UsageError(f"{source.path} is not a valid family file: {name} uses the unknown naming {missing}")
        return Catalog(namings, families)

    def recognise(self, names: Collection[str]) -> Recognised | None:
        """Returns the table that most of these weights' names follow, if more than half do."""
        shapes = Counter(".".join("0" if part.isdecimal() else part for part in unwrapped(n).split(".")) for n in names)
        prefixes = {
            "".join(f"{part}." for part in n.split(".")[:depth]) for n in shapes for depth in range(_DEEPEST_PREFIX + 1)
        }
        prefixes = {
            p for p in prefixes if 2 * sum(count for n, count in shapes.items() if n.startswith(p)) > len(names)
        }

        def known(found: Recognised) -> int:
            bare = ((name.removeprefix(found.prefix), count) for name, count in shapes.items())
            return sum(count for name, count in bare if found.naming.match(name) or found.naming.is_rebuilt(name))

        candidates = (Recognised(naming, p) for p in sorted(prefixes, key=len) for naming in self.namings.values())
        best = max(candidates, key=known, default=None)
        return best if best and 2 * known(best) > len(names) else None


@cache
def shipped(name: str) -> Catalog:
    """Returns the namings and families of one file in `tables/`."""
    return Catalog({}, {}).extended(table(name))


def builtin() -> Catalog:
    return shipped("families")

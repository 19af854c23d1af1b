"""Loads the namings and families: those that ship, and a user's own."""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeVar

from msgspec import Struct, field, structs

from ckpttool.containers.text import read_yaml
from ckpttool.containers.typed import typed
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import UsageError
from ckpttool.mapping.blocks import LAYER
from ckpttool.mapping.family import Family
from ckpttool.mapping.family_names import family_naming
from ckpttool.mapping.naming import Fields, Naming, Rule, in_layers
from ckpttool.mapping.tables import table
from ckpttool.mapping.wrappers import unwrapped

T = TypeVar("T")
_DEEPEST_PREFIX = 3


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
    _made: dict[tuple[str, bool], Naming] = dataclasses.field(default_factory=dict)

    def naming_of(self, family: Family, in_memory: bool = False) -> Naming:
        """Returns the naming of a family's files, or of its state dict."""
        if not family.blocks:
            return self.namings[(in_memory and family.in_memory) or family.saved]
        if (family.name, in_memory) not in self._made:
            self._made[family.name, in_memory] = family_naming(family, in_memory)
        return self._made[family.name, in_memory]

    def extended(self, source: Source) -> Catalog:
        """Adds the namings and families of a YAML file, which take precedence."""

        def decoded(content: Any, kind: type[T], place: str = "") -> T:
            invalid = f"{source.path} is not a valid family file: {place and f'in {place}, '}"
            return typed(content, kind, lambda cause: UsageError(invalid + cause), strict=False)

        file, namings, families = decoded(read_yaml(source), _File), dict(self.namings), dict(self.families)
        for name, entry in file.namings.items():
            fields = {**entry, "name": name, "rules": list(_rules(entry.get("rules")))}
            layers, mtp_layers = str(fields.pop("layers", LAYER)), fields.pop("mtp_layers", None)
            naming = decoded(fields, Naming, name)
            try:
                rules = tuple(in_layers(naming.rules, layers, mtp_layers and str(mtp_layers)))
            except ValueError as error:
                raise UsageError(f"{source.path} is not a valid family file: in {name}, {error}") from None
            namings[name] = structs.replace(naming, rules=rules)
        for name, entry in file.families.items():
            fields = {**entry, "name": name, "rules": list(_rules(entry.get("rules", [])))}
            family = families[name] = decoded(fields, Family, name)
            for missing in () if family.blocks else {family.saved, family.in_memory or family.saved} - namings.keys():
                raise UsageError(f"{source.path} is not a valid family file: {name} uses the unknown naming {missing}")
        return Catalog(namings, families)

    def recognise(self, names: Collection[str], family: Family | None = None) -> Recognised | None:
        """Returns the table that most of these weights' names follow, if more than half do.

        A `family` that lists its blocks may give transformers' usual names other meanings, so its own take their place.
        They are also the answer if no table fits.
        """
        namings = list(self.namings.values())
        if family and family.blocks:
            usual = {name for other in self.families.values() for name in (other.saved, other.in_memory)}
            own = [self.naming_of(family, in_memory) for in_memory in (True, False)]
            namings = [*own, *(naming for naming in namings if naming.name not in usual)]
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

        candidates = (Recognised(naming, p) for p in sorted(prefixes, key=len) for naming in namings)
        best = max(candidates, key=known, default=None)
        if best and 2 * known(best) > len(names):
            return best
        return Recognised(namings[0], "") if family and family.blocks else None


@cache
def shipped(name: str) -> Catalog:
    """Returns the namings and families of one file in `tables/`."""
    return Catalog({}, {}).extended(table(name))


@cache
def builtin() -> Catalog:
    return shipped("families").extended(table("frontier"))

"""The tables and families that are known: those that ship, and a user's own."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from functools import cache
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.core.arrays.records import InMemory, Source
from ckpttool.core.errors import UsageError
from ckpttool.mapping.naming import Fields, Naming, Rule
from ckpttool.mapping.wrappers import unwrapped

_DEEPEST_PREFIX = 3


@dataclass(frozen=True)
class Family:
    """One `model_type` of transformers."""

    name: str
    model_class: str
    saved: str = "hf"
    """The naming of its files."""
    in_memory: str | None = None
    """The naming of its state dict, if that is another."""
    has: Collection[str] = ()
    may_have: Collection[str] = ()
    switches: Mapping[str, Collection[str]] = field(default_factory=dict)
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


@dataclass(frozen=True)
class Recognised:
    """Stored names that follow one table, below a prefix of the user's own such as `net.`."""

    naming: Naming
    prefix: str

    def bare(self, name: str) -> str:
        return unwrapped(name).removeprefix(self.prefix)

    def match(self, name: str) -> tuple[Rule, Fields] | None:
        return self.naming.match(self.bare(name))


@dataclass(frozen=True)
class Catalog:
    namings: Mapping[str, Naming]
    families: Mapping[str, Family]

    def extended(self, source: Source) -> Catalog:
        """With the tables and families of a YAML file, which take precedence."""
        content = read_yaml(source)
        try:
            if unknown := content.keys() - {"shared", "namings", "families"}:
                raise ValueError(f"unknown section {min(unknown)}")
            namings = {name: Naming.parse(name, table) for name, table in content.get("namings", {}).items()}
            families = {
                name: Family(name, **{"model_class" if key == "class" else key: v for key, v in entry.items()})
                for name, entry in content.get("families", {}).items()
            }
            for family in families.values():
                if missing := {family.saved, family.in_memory or family.saved} - namings.keys() - self.namings.keys():
                    raise ValueError(f"the family {family.name} uses the unknown naming {min(missing)}")
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            cause = f"{error} is missing or unknown" if isinstance(error, KeyError) else error
            raise UsageError(f"{source.path} is not a valid family file: {cause}") from error
        return Catalog({**self.namings, **namings}, {**self.families, **families})

    def recognise(self, names: Collection[str]) -> Recognised | None:
        """The table that most of these weights' names follow, if more than half do."""
        shapes = Counter(".".join("0" if part.isdecimal() else part for part in unwrapped(n).split(".")) for n in names)
        prefixes = {
            "".join(f"{part}." for part in n.split(".")[:depth]) for n in shapes for depth in range(_DEEPEST_PREFIX + 1)
        }
        prefixes = {
            p for p in prefixes if 2 * sum(count for n, count in shapes.items() if n.startswith(p)) > len(names)
        }
        best, most = None, len(names) // 2
        for prefix in sorted(prefixes, key=len):
            for naming in self.namings.values():
                bare = ((name.removeprefix(prefix), count) for name, count in shapes.items())
                if (
                    known := sum(count for name, count in bare if naming.match(name) or naming.is_rebuilt(name))
                ) > most:
                    best, most = Recognised(naming, prefix), known
        return best


@cache
def packaged(package: str, file_name: str) -> Catalog:
    """The tables in a YAML file that ships inside a package."""
    from importlib import resources  # slow to import

    return Catalog({}, {}).extended(InMemory(resources.files(package).joinpath(file_name).read_bytes(), file_name))


def builtin() -> Catalog:
    return packaged("ckpttool.mapping", "builtin.yaml")

"""Finds torch optimizers in a state dict: `<container>/state/<parameter>/<field>` and `<container>/param_groups`.

With a flattened optimizer the same parts are joined by dots, and each parameter has a group of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.training.optimizers.builtin import STATE_NAMES

IN_MODULE_ORDER = "the optimizer holds its parameters in module order; --param-order FILE gives another"
NAMELESS = "the optimizer's state has numbers for names; --param-order FILE gives it names"
_SECTIONS = ("state", "param_groups")


@dataclass
class Optimizer:
    container: KeyPath = ()
    state: dict[str, dict[str, KeyPath]] = field(default_factory=dict)
    """The path of each field of each parameter's state."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    paths: set[KeyPath] = field(default_factory=set)

    def members(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Yields each parameter that the optimizer holds, in its order, with its group."""
        for label, group in self.groups.items():
            for name in group.get("params", [label]):
                yield str(name), group

    @cached_property
    def numbers(self) -> list[str]:
        """Returns the members, if they are all numbers."""
        names = [name for name, _ in self.members()]
        return names if all(name.isdecimal() for name in names) else []

    @property
    def state_paths(self) -> set[KeyPath]:
        return {path for fields in self.state.values() for path in fields.values()}


def find_optimizers(leaves: Mapping[KeyPath, Any]) -> list[Optimizer]:
    found: dict[KeyPath, Optimizer] = {}
    for path, value in leaves.items():
        if parts := split_path(path):
            container, section, owner, name = parts
            optimizer = found.setdefault(container, Optimizer(container))
            optimizer.paths.add(path)
            if section == "state":
                optimizer.state.setdefault(owner, {})[name] = path
            else:
                optimizer.groups.setdefault(owner, {})[name] = value
    # A model may have a module called `state`.
    optimizers = [o for o in found.values() if o.groups or any(own.keys() & STATE_NAMES for own in o.state.values())]
    for optimizer in optimizers:
        if all(label.isdecimal() for label in optimizer.groups):
            optimizer.groups = dict(sorted(optimizer.groups.items(), key=lambda item: int(item[0])))
        optimizer.state = _with_nested_fields(optimizer)
    return optimizers


def _with_nested_fields(optimizer: Optimizer) -> dict[str, dict[str, KeyPath]]:
    """A dict inside a parameter's state, as bitsandbytes saves one, has so far passed for another parameter."""
    members = {name for name, _ in optimizer.members()}
    state: dict[str, dict[str, KeyPath]] = {}
    for stored, fields in optimizer.state.items():
        owner = stored
        while owner and owner not in members:
            owner = owner.rpartition(".")[0]
        inside = f"{stored[len(owner) + 1 :]}." if owner and owner != stored else ""
        state.setdefault(owner or stored, {}).update((inside + name, path) for name, path in fields.items())
    return state


def split_path(path: KeyPath) -> tuple[KeyPath, str, str, str] | None:
    """Returns the optimizer's container, the section, the parameter or group, and the field."""
    for depth in reversed(range(len(path) - 2)):
        if path[depth] == "param_groups":
            return path[:depth], "param_groups", str(path[depth + 1]), joined(path[depth + 2 :])
        if path[depth] == "state" and "param_groups" not in path:
            return path[:depth], "state", joined(path[depth + 1 : -1]), str(path[-1])
    section, _, rest = str(path[-1]).partition(".") if path else ("", "", "")
    owner, _, name = rest.rpartition(".")
    return (path[:-1], section, owner, name) if section in _SECTIONS and owner else None

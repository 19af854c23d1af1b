"""Find torch optimizers in a state dict: `<container>/state/<parameter>/<field>` and `<container>/param_groups`.

With a flattened optimizer the same parts are joined by dots, and each parameter has a group of its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.shards.arrays import Array

IN_MODULE_ORDER = "the optimizer holds its parameters in module order; --param-order FILE gives another"
NAMELESS = "the optimizer's state has numbers for names; --param-order FILE gives it names"
_SECTIONS = ("state", "param_groups")
_MOMENTS = ("exp_avg", "exp_avg_sq", "momentum_buffer")


@dataclass
class Optimizer:
    state: dict[str, dict[str, KeyPath]] = field(default_factory=dict)
    """The path of each field of each parameter's state."""
    groups: dict[str, dict[str, Any]] = field(default_factory=dict)
    paths: set[KeyPath] = field(default_factory=set)

    def members(self) -> Iterator[tuple[str, Mapping[str, Any]]]:
        """Each parameter that the optimizer holds, in its order, with its group."""
        for label, group in self.groups.items():
            for name in group.get("params", [label]):
                yield str(name), group


def find_optimizers(leaves: Mapping[KeyPath, Any]) -> list[Optimizer]:
    found: dict[KeyPath, Optimizer] = {}
    for path, value in leaves.items():
        if parts := _split(path):
            container, section, owner, name = parts
            optimizer = found.setdefault(container, Optimizer())
            optimizer.paths.add(path)
            if section == "state":
                optimizer.state.setdefault(owner, {})[name] = path
            else:
                optimizer.groups.setdefault(owner, {})[name] = value
    # A model may have a module called `state`.
    optimizers = [
        o for o in found.values() if o.groups or any(m in fields for fields in o.state.values() for m in _MOMENTS)
    ]
    for optimizer in optimizers:
        if all(label.isdecimal() for label in optimizer.groups):
            optimizer.groups = dict(sorted(optimizer.groups.items(), key=lambda item: int(item[0])))
    return optimizers


def _split(path: KeyPath) -> tuple[KeyPath, str, str, str] | None:
    for depth in reversed(range(len(path) - 2)):
        if path[depth] == "param_groups":
            return path[:depth], "param_groups", str(path[depth + 1]), joined(path[depth + 2 :])
        if path[depth] == "state" and "param_groups" not in path:
            return path[:depth], "state", joined(path[depth + 1 : -1]), str(path[-1])
    section, _, rest = str(path[-1]).partition(".") if path else ("", "", "")
    owner, _, name = rest.rpartition(".")
    return (path[:-1], section, owner, name) if section in _SECTIONS and owner else None


def names_by_position(
    optimizer: Optimizer, leaves: Mapping[KeyPath, Any], weights: Mapping[str, Array], order: Sequence[str] | None
) -> dict[str, str]:
    """Names for the numbered parameters of a raw `optimizer.state_dict()`. Empty unless only one choice fits.

    `weights` must be in module order, without aliases.
    """
    numbers = [name for name, _ in optimizer.members()]
    if not all(number.isdecimal() for number in numbers):
        return {}
    stated = [name for group in optimizer.groups.values() for name in group.get("param_names", ())]
    for names in (stated, order or ()):
        if names and len(names) == len(numbers):
            return dict(zip(numbers, names, strict=True))
    if len(optimizer.groups) != 1:
        return {}
    shapes = {}
    for number in numbers:
        moments = [leaves[path] for name, path in optimizer.state.get(number, {}).items() if name in _MOMENTS]
        if moments and isinstance(moments[0], Array):
            shapes[number] = moments[0].shape
    # The parameters are a subsequence of the weights. It is the only one if matching from either end finds the same.
    matches = []
    for direction in (1, -1):
        remaining = iter(list(weights.items())[::direction])
        wanted = list(shapes.items())[::direction]
        matches.append({n: next((name for name, w in remaining if w.shape == shape), "") for n, shape in wanted})
    return matches[0] if matches[0] == matches[1] and all(matches[0].values()) else {}

"""Which weights each of an optimizer's numbered slots stands for. No file says, so order and sizes must settle it."""

from __future__ import annotations

import re
from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool.formats.common.interleaving import first_and_last_match
from ckpttool.mapping.wrappers import unwrapped

Names = tuple[str, ...]
Slot = Any
"""A key of the optimizer's `state`: usually a number."""

_UNIT_MARK = "_fsdp_wrapped_module"
_LAYER = re.compile(r".*?\.(layers|h|blocks?)\.\d+\.")


def recorded_units(state_dict: Any) -> list[str]:
    """The modules that FSDP1 wrapped, as name prefixes in module order. A state dict lists every module's version."""
    modules = getattr(state_dict, "_metadata", None) or ()
    return list(dict.fromkeys(unwrapped(f"{path}.") for path in modules if path.rpartition(".")[2] == _UNIT_MARK))


def possible_units(recorded: Sequence[str], names: Sequence[str]) -> Iterator[list[Names]]:
    """The parameters of each flat parameter. Without a record: the root and each layer, or the root alone."""
    layers = list(dict.fromkeys(match[0] for name in names if (match := _LAYER.match(name))))
    for prefixes in [recorded] if recorded else [layers, []]:
        units: dict[str, list[str]] = {prefix: [] for prefix in ("", *prefixes)}
        for name in names:
            units[next(prefix for prefix in _prefixes(unwrapped(name)) if prefix in units)].append(name)
        yield [tuple(members) for members in units.values() if members]


def _prefixes(name: str) -> Iterator[str]:
    """Longest first."""
    while name:
        name = name.rpartition(".")[0]
        yield f"{name}." if name else ""


def matched(
    groups: Sequence[Sequence[Slot]], sizes: Mapping[Slot, Hashable], candidates: Mapping[Names, Hashable]
) -> dict[Slot, Names] | None:
    """Each group takes candidates in their order. None unless exactly one choice gives the slots their `sizes`."""
    if len(groups) == 1 and len(groups[0]) == len(candidates):
        named = dict(zip(groups[0], candidates, strict=True))
        return named if all(candidates[named[slot]] == size for slot, size in sizes.items()) else None
    named = {}
    for group in groups:
        slots = [slot for slot in group if slot in sizes]
        found = first_and_last_match(slots, list(candidates), lambda names, slot: candidates[names] == sizes[slot])
        if not found or found[0] != found[-1]:
            return None
        named |= zip(slots, found[0], strict=True)
    return named if len(set(named.values())) == len(named) else None

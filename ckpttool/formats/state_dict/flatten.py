"""Lists the leaves of a nested state dict under their paths. It is opened exactly as far as DCP opens one."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.limits import NAME_LENGTH, NESTING

KeyPath = tuple[str | int, ...]
"""An int is a position in a list."""


class Renamed(str):
    """This is the last part of a path whose dotted name an earlier leaf has, as the keys 1 and "1" give."""

    __slots__ = ()


_ENDLESS = "a state dict that is very deep, or contains itself,"


def joined(path: KeyPath) -> str:
    name = ".".join(map(str, path))
    NAME_LENGTH.check(len(name), "a state dict")
    return name


def flattened(value: Any) -> dict[KeyPath, Any]:
    if isinstance(value, Array):
        return {("tensor",): value}
    return dict(_told_apart(_leaves(list(value) if isinstance(value, tuple) else value, ())))


def _leaves(value: Any, path: KeyPath) -> Iterator[tuple[KeyPath, Any]]:
    NESTING.check(len(path), _ENDLESS)
    if isinstance(value, Mapping):
        for key, inner in value.items():
            yield from _leaves(inner, (*path, str(key)))
    elif _is_opened(value):
        for index, inner in enumerate(value):
            yield from _leaves(inner, (*path, index))
    else:
        yield path, value


def _told_apart(leaves: Iterable[tuple[KeyPath, Any]]) -> Iterator[tuple[KeyPath, Any]]:
    """The second leaf of a name becomes `name#2`, so that neither is lost."""
    taken: set[str] = set()
    repeats: Counter[str] = Counter()
    for stored, value in leaves:
        path, name = stored, joined(stored)
        while joined(path) in taken:
            repeats[name] += 1
            path = (*stored[:-1], Renamed(f"{stored[-1]}#{repeats[name] + 1}"))
        taken.add(joined(path))
        yield path, value


def _is_opened(value: Any, depth: int = 0) -> bool:
    if not isinstance(value, list):
        return False
    NESTING.check(depth, _ENDLESS)
    return any(isinstance(inner, Array | Mapping) or _is_opened(inner, depth + 1) for inner in value)


def opened(leaves: Mapping[KeyPath, Any]) -> dict[KeyPath, Any]:
    """Older torch stores a dict without tensors as one item. Opening those gives every version the same leaves."""
    return {inner: leaf for path, value in leaves.items() for inner, leaf in _told_apart(_leaves(value, path))}

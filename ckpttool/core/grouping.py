"""Sorts items into dicts by their keys. Keys and items keep the order in which they first occur."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TypeVar

K = TypeVar("K")
L = TypeVar("L")
V = TypeVar("V")


def collected(pairs: Iterable[tuple[K, V]]) -> dict[K, list[V]]:
    found: dict[K, list[V]] = {}
    for key, value in pairs:
        found.setdefault(key, []).append(value)
    return found


def grouped(items: Iterable[V], key: Callable[[V], K]) -> dict[K, list[V]]:
    return collected((key(item), item) for item in items)


def nested(triples: Iterable[tuple[K, L, V]]) -> dict[K, dict[L, V]]:
    found: dict[K, dict[L, V]] = {}
    for outer, inner, value in triples:
        found.setdefault(outer, {})[inner] = value
    return found


def in_groups(sized: Iterable[tuple[int, V]], size: int) -> Iterator[list[V]]:
    """Yields consecutive items in groups, each of which ends as soon as their sizes add up to `size`."""
    group, total = list[V](), 0
    for own, item in sized:
        group.append(item)
        if (total := total + own) >= size:
            yield group
            group, total = [], 0
    if group:
        yield group


def firsts(values: Mapping[K, V]) -> dict[K, K]:
    """Maps each key to the first one that has an equal value."""
    seen: dict[V, K] = {}
    return {key: seen.setdefault(value, key) for key, value in values.items()}

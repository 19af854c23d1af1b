"""Sorts items into dicts by their keys. Keys and items keep the order in which they first occur."""

from __future__ import annotations

from collections.abc import Callable, Iterable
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

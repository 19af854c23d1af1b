"""Bounds the walks over a parsed value, so that the code which prints, compares or rewrites it need not.

A pickle or a YAML file can refer to one value many times. Forty lists that each hold the next one twice take 200 bytes,
and a walk visits the last one 2**40 times.
"""

from __future__ import annotations

import json
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any, TypeVar

from ckpttool.containers.pickle.inert import Inert, LargeTuple
from ckpttool.core.limits import INTEGER_BYTES, NESTING, REPEATED_VALUES, Allowance

T = TypeVar("T")

_CONTAINERS = (dict, list, tuple, set, frozenset, Inert)
_TEXTS = (str, bytes, bytearray)
_CHARACTERS_A_VALUE = 64
_MANY = 16
_YAML_INTEGER = re.compile(r"[-+]?\d[\d_:]*")  # base 60 takes quadratic time


def check_nesting(value: T, size: int, path: str) -> T:
    """Returns a value that was parsed from `size` bytes, unless it is too deep or repeats too much.

    The walk that is bounded goes into every reference, but for one back to a value that it is inside.
    """
    if isinstance(value, _CONTAINERS):
        count, _ = _Walk(size, path).measure(value)
        Allowance(REPEATED_VALUES, path, extra=size).spend(count)
    return value


def parse_json(text: str | bytes, path: str) -> Any:
    """Parses JSON within the limit on nesting."""
    try:
        return check_nesting(json.loads(text), len(text), path)
    except RecursionError:
        raise NESTING.exceeded(path) from None


def check_yaml(events: Iterable[Any], size: int, path: str) -> None:
    """Applies the limits before a value is built: libyaml recurses without a guard, and `<<` copies what it names."""
    import yaml

    values, count = Allowance(REPEATED_VALUES, path, extra=size), 0
    opened: list[tuple[str | None, int]] = []
    anchored: dict[str | None, int] = {}
    for event in events:
        if isinstance(event, yaml.CollectionStartEvent):
            opened.append((event.anchor, count))
            NESTING.check(len(opened), path)
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = opened.pop()
            anchored[anchor] = count - before
        elif isinstance(event, yaml.ScalarEvent) and _YAML_INTEGER.fullmatch(event.value):
            INTEGER_BYTES.check(len(event.value), path)
        more = anchored.get(event.anchor, 1) if isinstance(event, yaml.AliasEvent) else 1
        values.spend(more)
        count += more


def leaves(value: Any, kinds: tuple[type, ...]) -> Iterator[Any]:
    """Yields each value of these kinds within a value, once."""
    waiting, seen = [value], set()
    while waiting:
        value = waiting.pop()
        if isinstance(value, kinds + _CONTAINERS) and id(value) not in seen:
            seen.add(id(value))
            if isinstance(value, kinds):
                yield value
            elif len(members := _members(value)) <= _MANY or _holds(members, kinds + _CONTAINERS):
                waiting += members


class _Walk:
    def __init__(self, size: int, path: str) -> None:
        self._path = path
        self._steps = Allowance(REPEATED_VALUES, path, extra=size)
        self._inside: set[int] = set()
        self._measured: dict[int, tuple[int, int]] = {}
        self._loops = 0

    def measure(self, value: Any) -> tuple[int, int]:
        """Returns how many values a walk visits in a container, and how deep it goes."""
        key, inside = id(value), self._inside
        if key in inside:
            self._loops += 1
            return 0, 0
        if known := self._measured.get(key):
            NESTING.check(len(inside) + known[1], self._path)
            return known
        inside.add(key)
        if len(inside) > NESTING.most:
            raise NESTING.exceeded(self._path)
        loops, members, below, depth = self._loops, _members(value), 0, 0
        self._steps.spend(len(members))
        for member in members if len(members) <= _MANY or _holds(members, _CONTAINERS + _TEXTS) else ():
            if isinstance(member, _CONTAINERS):
                count, levels = self.measure(member)
                below, depth = below + count, max(depth, levels)
            elif isinstance(member, _TEXTS):
                below += len(member) // _CHARACTERS_A_VALUE
        inside.remove(key)
        measured = len(members) + below, depth + 1
        # What leads back up is walked differently from each place that refers to it.
        if loops == self._loops and measured[0] > _MANY:
            self._measured[key] = measured
        return measured


def _members(value: Any) -> Collection[Any]:
    if isinstance(value, dict):
        return [*value, *value.values(), *getattr(value, "__dict__", {}).values()]
    if isinstance(value, Inert):
        return [*filter(None, (value.args, value.kwargs, value.items, value.entries)), value.state]
    if type(value) is LargeTuple and value.is_opaque:
        return ()
    return value  # type: ignore[no-any-return]


def _holds(members: Iterable[Any], kinds: tuple[type, ...]) -> bool:
    """Tells whether any member is of these kinds. It runs at C speed, for the long lists of an index."""
    return any(issubclass(kind, kinds) for kind in set(map(type, members)))

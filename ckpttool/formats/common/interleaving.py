"""Finds the ways in which parameter groups, each in module order, can interleave to form a module's parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import islice
from typing import Any, TypeVar

_MOST_PARTIAL_MATCHES = 20_000
C = TypeVar("C")
W = TypeVar("W")

Order = list[list[str]]
"""The parameters of each group."""
Advance = Callable[[str, int, int], int | None]
"""From a parameter, a group and a position in it to the position after, if the parameter can lie there."""
_Way = tuple[Any, str, int] | None
"""The way so far, the next parameter, and the group that takes it."""


def interleavings(sizes: Mapping[str, int], ends: Sequence[int], padding: int, advance: Advance) -> list[Order] | None:
    """Returns two or more orders if there is a choice, and None if there are too many candidates to tell.

    It walks the module once, keeping up to two ways to reach each combination of positions in the groups.
    """
    ways: dict[tuple[int, ...], list[_Way]] = {(0,) * len(ends): [None]}
    left, needed = sum(sizes.values()), sum(ends) - padding * len(ends)
    for name, size in sizes.items():
        left -= size
        reached: dict[tuple[int, ...], list[_Way]] = {}
        for positions, before in ways.items():
            for group, position in enumerate(positions):
                if position < ends[group] and (after := advance(name, group, position)) is not None:
                    further = reached.setdefault((*positions[:group], after, *positions[group + 1 :]), [])
                    further += [(way, name, group) for way in before]
            if sum(positions) + left >= needed:  # this parameter may be frozen
                reached.setdefault(positions, []).extend(before)
        if len(reached) > _MOST_PARTIAL_MATCHES:
            return None
        ways = {positions: found[:2] for positions, found in reached.items()}

    def order_of(way: _Way) -> Order:
        order: Order = [[] for _ in ends]
        while way is not None:
            way, name, group = way
            order[group].append(name)
        return [names[::-1] for names in order]

    complete = (found for at, found in ways.items() if all(end - n <= padding for n, end in zip(at, ends, strict=True)))
    return [order_of(way) for found in complete for way in found]


def first_and_last_match(wanted: Sequence[W], candidates: Sequence[C], fits: Callable[[C, W], bool]) -> list[list[C]]:
    """Finds a candidate for each of `wanted`, in order, once from each end. A search that fails is left out.

    If the two results are the same, there is no other.
    """

    def search(way: int) -> list[C]:
        left = iter(candidates[::way])
        return [found for one in wanted[::way] for found in islice((c for c in left if fits(c, one)), 1)][::way]

    return [found for found in map(search, (1, -1)) if len(found) == len(wanted)]

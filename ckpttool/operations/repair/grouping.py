"""Decides which files of a save are coded together, so that any N files, or any one node, may be lost."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence

from ckpttool.containers.parity import Group
from ckpttool.core.grouping import grouped
from ckpttool.engine.distributed.team import deal

_MOST_COLUMNS = 16
_SMALLEST_CELL, _LARGEST_CELL, _STRIPES_WANTED = 512, 32 << 10, 64


def groups_of(
    sizes: Mapping[str, int], nodes: Mapping[str, Hashable], shares: int, apart: bool = False, least_room: int = 0
) -> list[Group]:
    """`nodes` has those files whose node is known. With `apart`, the files lie on their nodes' own disks.

    A group's parity must then lie on a node that has none of its files, so no group has more than half of the nodes.
    A column of small files has room for `least_room` bytes or more.
    """
    if not sizes:
        return []
    by_node = grouped((path for path in sorted(sizes) if path in nodes), nodes.__getitem__)
    by_node = by_node if len(by_node) > 1 else {}
    # A node's files fill no more columns than can be lost.
    on_nodes = [_dealt(paths, sizes, min(shares, len(paths))) for paths in by_node.values()]
    if apart and on_nodes:
        count = max(2, -(-len(on_nodes) // max(1, _MOST_COLUMNS // shares)))
        return [_group([c for own in on_nodes[at::count] for c in own], sizes, shares) for at in range(count)]
    columns = [column for own in on_nodes for column in own]
    placed = {path for column in columns for path in column}
    room = max([least_room, *(_length(column, sizes) for column in columns), *sizes.values()])
    columns += _packed(sorted(sizes.keys() - placed, key=lambda path: (-sizes[path], path)), sizes, room)
    # Parity is as long as its group's longest column, so those of like length go together.
    columns.sort(key=lambda column: -_length(column, sizes))
    width = -(-len(columns) // -(-len(columns) // _MOST_COLUMNS))
    return [_group(columns[at : at + width], sizes, shares) for at in range(0, len(columns), width)]


def _length(column: Sequence[str], sizes: Mapping[str, int]) -> int:
    return sum(sizes[path] for path in column)


def _dealt(paths: Sequence[str], sizes: Mapping[str, int], count: int) -> list[list[str]]:
    owners = dict(zip(paths, deal([sizes[path] for path in paths], count), strict=True))
    return list(grouped(paths, owners.__getitem__).values())


def _packed(paths: Sequence[str], sizes: Mapping[str, int], room: int) -> list[list[str]]:
    """Puts small files end to end. To lose one of them costs one column all the same."""
    columns: list[list[str]] = []
    left = -1
    for path in paths:
        if sizes[path] > left:
            columns.append([])
            left = room
        columns[-1].append(path)
        left -= sizes[path]
    return columns


def _group(columns: Sequence[Sequence[str]], sizes: Mapping[str, int], shares: int) -> Group:
    wanted = max(_length(column, sizes) for column in columns) // _STRIPES_WANTED
    cell = min(max(1 << wanted.bit_length(), _SMALLEST_CELL), _LARGEST_CELL)
    return Group(tuple(tuple((path, sizes[path]) for path in column) for column in columns), cell, shares)

"""Finds ranks that are missing, stale or in disagreement, for every format that has rank files."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from ckpttool.core.arrays.records import Source
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import collected, nested
from ckpttool.storage.files import File

_NODE_SIZES = (8, 4)
_NUMBER = re.compile(r"(?<!layer_)(?<!\d)\d+")  # a rank, and not a layer
_SLOWEST_COPY = 5e6
"""Bytes a second."""


def disagreements(what: str, by_file: Mapping[str, Any]) -> Iterator[Finding]:
    """Names each file whose plain value differs from the one that most files hold."""
    groups: list[tuple[Any, list[str]]] = []
    for path, value in by_file.items():
        same = next((paths for held, paths in groups if held == value or repr(held) == repr(value)), None)
        if same is None:
            groups.append((value, [path]))
        else:
            same.append(path)
    if len(groups) < 2:
        return
    (usual, witnesses), *others = sorted(groups, key=lambda group: -len(group[1]))
    names = some_of((path.rpartition("/")[2] for path in witnesses), 2)
    for value, paths in others:
        for path in paths:
            yield Finding(Code.RANKS_DISAGREE, f"its {what} is {value!r:.200}, against {usual!r:.200} in {names}", path)


def all_disagreements(by_file: Mapping[str, Mapping[str, Any]]) -> Iterator[Finding]:
    """Compares each fact among the files that state it."""
    facts = nested((what, path, value) for path, own in by_file.items() for what, value in own.items())
    return (finding for what, values in facts.items() for finding in disagreements(what, values))


def missing_ranks(missing: Sequence[tuple[int, str]], world: int) -> Iterator[Finding]:
    """Yields a finding for each missing (global rank, path), and a remark if the gap looks like whole nodes."""
    ranks = {rank for rank, _ in missing}
    for rank, path in missing:
        yield Finding(Code.FILE_MISSING, f"is missing (rank {rank} of {world})", path)
    for size in _NODE_SIZES:
        nodes = sorted({rank // size for rank in ranks})
        if nodes and world % size == 0 and len(nodes) * size == len(ranks) < world:
            message = f"the missing ranks are whole nodes of {size} (node {some_of(nodes)}); are they on local disks?"
            yield Finding(Code.RANK_MISSING, message)
            return


def much_older(files: Iterable[Source]) -> dict[str, float]:
    """Returns the few files that were written long before the like files of other ranks, and by how many seconds.

    A copy gives each file a new time, one after the other. So the gap must be far longer than the others took together,
    and than one of them takes to copy.
    """
    alike = collected((_NUMBER.sub("", file.path), file) for file in files if isinstance(file, File) and file.size)
    older: dict[str, float] = {}
    for group in alike.values():
        group.sort(key=lambda file: file.modified_ns)
        times = [file.modified_ns / 1e9 for file in group]
        pause = 60 + max(file.size for file in group) / _SLOWEST_COPY
        for count in range(1, (len(group) + 1) // 2):
            if times[count] - times[count - 1] > pause + 10 * (times[-1] - times[count]):
                older |= {file.path: times[count] - file.modified_ns / 1e9 for file in group[:count]}
    return older

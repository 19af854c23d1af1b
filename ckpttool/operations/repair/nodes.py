"""Finds the node that a lost file belongs on, where a save lies on the nodes' own disks."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence

from ckpttool.core.arrays.records import read_bytes
from ckpttool.discovery.runs.pointers import POINTER_FILES
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.formats.common.rank_names import rank_number
from ckpttool.storage.files import File, Folder, entry_at
from ckpttool.storage.urls import joined, plain_path


def is_vacant(part: str, path: str) -> bool:
    """Tells whether `part` names the folder `path` on a node that has lost all of it."""
    above, name = os.path.split(plain_path(part).rstrip("/"))
    return name == os.path.basename(path.rstrip("/")) and not entry_at(part) and bool(entry_at(above or os.curdir))


def vacant_in(run: Folder | None, save: str) -> list[str]:
    """Returns the paths that a run's save would have on the nodes which lack it."""
    name = os.path.basename(save)
    paths = [place.path_of(name) for place in run.places] if run else []
    return [path for path in paths if save in paths and is_vacant(path, save)]


def lost_pointers(save: Folder, vacant: Sequence[str], lost: Collection[str]) -> dict[str, File]:
    """Returns a copy for each pointer file that a replaced node lacks, by the path that it is to have.

    All other nodes must have the same. Where only rank 0 keeps one up, a copy would go stale.
    """
    targets = set(map(Nodes(save, vacant).place_for, lost)) if vacant else set()
    filled = [node for node in vacant if any(joined(node, path) in targets for path in lost)]
    runs = [os.path.dirname(plain_path(node).rstrip("/")) for node in filled]
    found: dict[str, File] = {}
    for name in POINTER_FILES if runs else ():
        copies = [file for place in save.places if (file := place.parent.files.get(name))]
        if len(copies) == len(save.places) and len({bytes(read_bytes(file)) for file in copies}) == 1:
            found |= {path: copies[0] for run in runs if not entry_at(path := os.path.join(run, name))}
    return found


class Nodes:
    def __init__(self, save: Folder, vacant: Sequence[str]) -> None:
        files = {own.path: [p for p, _ in own.walk() if not p.endswith(OUR_FILES)] for own in save.places}
        files |= {path: [] for path in vacant}
        self._emptiest = min(files, key=lambda node: len(files[node]))
        self._ranks = {node: [r for r in map(rank_number, paths) if r is not None] for node, paths in files.items()}

    def place_for(self, path: str) -> str:
        """Puts a file among its rank's neighbours, or else on the node with the fewest files, which has lost most."""
        rank = rank_number(path)
        around = (
            node for node, own in self._ranks.items() if own and rank is not None and min(own) <= rank <= max(own)
        )
        return joined(next(around, self._emptiest), path)

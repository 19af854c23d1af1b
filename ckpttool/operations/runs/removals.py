"""Plans what `prune` deletes of a save: all of it, or one component."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from ckpttool.containers.seal import seal_name
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.discovery.locate import locate
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.discovery.saves.documents import absent_files
from ckpttool.discovery.saves.pruned import NOTE, note_of, pruned_from
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.repair.parity import parity_files
from ckpttool.storage.commit.staging import amend
from ckpttool.storage.files import File, entry_at, folder_of


@dataclass(frozen=True)
class Removal:
    paths: Sequence[str]
    size: int
    note: tuple[str, bytes] | None = None
    """The path and the text of the note that stays in a save which loses a component."""
    obstacle: str = ""
    """Why it must not be carried out."""

    def carry_out(self, delete: Callable[[str], None]) -> None:
        if self.note:
            amend(*self.note)
        for path in self.paths:
            # A file's seal goes first: left alone, it would raise a false alarm about the next file of that name.
            if isinstance(seal := entry_at(seal_name(path)), File):
                for file in (*parity_files(folder_of(seal), seal.name), seal):
                    delete(file.path)
            delete(path)


def removals_of(component: str, entries: Iterable[RunEntry]) -> dict[RunEntry, Removal]:
    """Plans the removal of a component from each of the saves that have it."""
    removals, others = {}, set[str]()
    for entry in entries:
        save = read_save(locate(entry.path), ReadOptions(resolve=False))
        others.update(own.name for own in save.components)
        if save.named(component):
            removals[entry] = _removal(save, component)
    if others and not removals:
        raise UsageError(f"--component {component}: no good save has it; they have {some_of(sorted(others), 12)}")
    return removals


def _removal(save: Save, wanted: str) -> Removal:
    named, home = save.named(wanted), save.located.home
    if save.components[0] in named:
        raise UsageError(f"--component {wanted} is the main model of {home.path}; without --component, whole saves go")
    folders = [own.name for own in named if not own.is_file]
    claimed, inside = {file.path for own in named for file in own.files}, tuple(f"{name}/" for name in folders)
    files = {path: file for path, file in save.files.items() if file.path in claimed or path.startswith(inside)}
    rest = {path: file for path, file in save.files.items() if path not in files}
    paths = [home.path_of(path) for path in (*folders, *files) if not path.startswith(inside)]
    going = {file.path for file in files.values()}
    obstacle = ""
    if shared := [own.name for own in save.components if own not in named and any(f.path in going for f in own.files)]:
        obstacle = f"{wanted} also holds {some_of(shared)}"
    elif any(finding.failed for finding in absent_files(home, rest)):
        obstacle = f"it would be incomplete without {wanted}"
    elif any(
        os.path.relpath(os.path.realpath(p), os.path.realpath(home.path)) != os.path.relpath(p, home.path)
        for p in paths
    ):
        obstacle = f"its {wanted} is a link, or lies behind one"
    note = note_of({*pruned_from(home), *files, *(own.name for own in named)})
    return Removal(paths, sum(file.size for file in files.values()), (home.path_of(NOTE), note), obstacle)

"""Says what holds `prune` back: a save for which no kept one vouches."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence

from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.discovery.runs.listing import Run, RunEntry
from ckpttool.discovery.runs.members import tensor_files
from ckpttool.discovery.runs.names import is_numbered, series_of, step_number
from ckpttool.discovery.runs.step_files import StepFiles, step_files
from ckpttool.discovery.saves.file_kinds import may_hold_state
from ckpttool.discovery.saves.pruned import NOTE
from ckpttool.discovery.saves.save import read_save
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common import trainer_files
from ckpttool.operations.runs.save_state import SaveReport
from ckpttool.storage.files import entry_at
from ckpttool.storage.urls import joined

_OF_AN_EXPORT = ("config.json", ".index.json")
Components = frozenset[tuple[str, frozenset[str]]]
"""Each one's name, and what it holds."""


def reduced_model(save: RunEntry) -> set[str]:
    """Returns the model's files in a save that an earlier `prune` has reduced. They may be of our own making."""
    if not entry_at(joined(save.path, NOTE)):
        return set()
    read = read_save(save.locate(), ReadOptions(resolve=False))
    own = (path for path, file in read.files.items() if file in read.components[0].files)
    return {path for path in own if may_hold_state(path) or path.endswith(_OF_AN_EXPORT)}


def needed_for_grouping(run: Run, doomed: Sequence[RunEntry], newest: RunEntry) -> set[RunEntry]:
    """Returns the doomed saves without which the files from the `newest` good save on would make up other saves.

    Which files belong together, and which a save lacks, is told by the names of the other saves.
    """
    names = tensor_files(run.folder)
    last = [save.name for save in run.saves[run.saves.index(newest) :]]

    def grouping(without: Iterable[RunEntry]) -> list[StepFiles]:
        gone = {os.path.basename(path) for save in without for path in save.paths if path not in save.bare}
        found = step_files([name for name in names if name not in gone])
        parts = {name: files for files in found.values() for name in (files.main, *files.beside)}
        return [parts.get(name, StepFiles(name, (), ())) for name in last]

    if (now := grouping(())) == grouping(doomed):
        return set()
    removed: list[RunEntry] = []
    for save in doomed:
        removed += [save] * (grouping([*removed, save]) == now)
    return set(doomed) - set(removed)


def possible_model(run: Run, save: RunEntry, report: SaveReport) -> str | None:
    """For a file that holds only an optimizer, names one of no save that has its number."""
    if report.parts & {Part.WEIGHTS, Part.OPTIMIZER} != {Part.OPTIMIZER} or save.name not in run.folder.files:
        return None
    number = step_number(save.name)
    return next((name for name in run.other_files if number is not None and step_number(name) == number), None)


class Witnesses:
    """A save is deleted only on the word of a kept one that has each of its components, all read whole."""

    def __init__(self, kept: Mapping[RunEntry, SaveReport]) -> None:
        by_age = sorted(kept, key=lambda save: save.position or 0)
        # The newest of each series and set of components. There are few such sets, however many saves are kept.
        self._paths = {(series_of(save.name), _components(kept[save])): save.path for save in by_age}

    def vouching_for(self, save: RunEntry, report: SaveReport, is_reduced: bool) -> tuple[str, str]:
        """Returns the path of a kept save that vouches for this one; or else an empty path, and why there is none."""
        assert report.verified is not None
        if unchecked := report.verified.unchecked:
            return "", f"no kept save can vouch for {some_of(unchecked)}, which cannot be checked"
        # Without its optimizer a model may lie in other files, and what it was read with may be a component now.
        renamed = {_in_any_save(report.verified.components[0].name), trainer_files.STATE} if is_reduced else set()
        lacking = {
            path: sorted(n for n, holds in _components(report) if not _has(theirs, None if n in renamed else n, holds))
            for (series, theirs), path in self._paths.items()
            if series == series_of(save.name)
        }
        best = min(reversed(lacking), key=lambda path: len(lacking[path]), default="")
        if best and not lacking[best]:
            return best, ""
        return "", f"no kept save has all its components, such as {some_of(lacking.get(best, [save.name]))}"


def _components(report: SaveReport) -> Components:
    assert report.verified is not None
    return frozenset((_in_any_save(c.name), frozenset(c.holds.split(", "))) for c in report.verified.components)


def _in_any_save(name: str) -> str:
    """Returns a component's name without the step and the rank, which a Trainer that runs alone leaves out."""
    return (series_of(name) if is_numbered(name) else name).replace("_*", "")


def _has(components: Components, name: str | None, holds: frozenset[str]) -> bool:
    return any(name in (theirs, None) and holds <= held for theirs, held in components)

"""Judges the saves of a run for `latest`, `prune` and `watch`: by `verify`, and on request by `diagnose` too."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import TYPE_CHECKING

from ckpttool.core.errors import NotACheckpointError, UnsupportedError, UsageError
from ckpttool.core.findings import Code
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.operations.runs.save_state import Checking, SaveReport, SaveState, examine, with_recency
from ckpttool.storage.files import Folder, entry_at

if TYPE_CHECKING:
    from ckpttool.operations.diagnose.history import Entry


class Judge:
    def __init__(self, checking: Checking, diagnoses: bool, repairs_in: Folder | None = None) -> None:
        """`repairs_in` is the run's folder, if its saves are to be mended."""
        self._repairs, self.repaired = repairs_in, list[str]()
        self._checking, self._history = checking, None
        self._entries: dict[str, Entry] = {}
        if diagnoses:
            from ckpttool.operations.diagnose.history import History  # most commands need none of it

            self._history = History(checking)

    def report(self, save: RunEntry, run: Sequence[RunEntry]) -> SaveReport:
        """Judges one of a run's saves. The run is diagnosed once, and no save is verified twice."""
        report = self._report(save, run)
        if not (self._repairs and (report.state is SaveState.DAMAGED or _has_lost_a_file(report))):
            return report
        from ckpttool.operations.repair.nodes import vacant_in

        parts = (*save.parts, *vacant_in(self._repairs, save.path))
        if not sum(self.mend(path, parts) for path in (save.path, *save.beside)):
            return report
        if self._history:
            self._history.reports.pop(save.path, None)
        mended = replace(save, parts=tuple(filter(entry_at, parts)))
        return self._report(mended, [mended if other == save else other for other in run])

    def mend(self, path: str, parts: Sequence[str] = ()) -> bool:
        """Repairs a folder or a file in place, and tells whether that changed anything."""
        from ckpttool.operations.repair.command import repair

        own = self._checking
        with suppress(UsageError, NotACheckpointError, UnsupportedError):  # then there is nothing to mend it by
            done = repair(path, yes=True, parts=parts, param_order=own.param_order, workers=own.workers)
            if done.repaired:
                self.repaired += (file.path for file in done.files)
                self._entries = {}
                return True
        return False

    def _report(self, save: RunEntry, run: Sequence[RunEntry]) -> SaveReport:
        if self._history and save.path not in self._entries:
            self._entries |= {entry.path: entry for entry in self._history.of(run)}
        known = self._history.reports.get(save.path) if self._history else None
        report = with_recency(examine(save, self._checking)) if known is None else known
        return self._entries[save.path].applied_to(report) if self._history else report

    def arrived(self, report: SaveReport, run: Sequence[RunEntry]) -> SaveReport:
        """Adds the diagnosis to the verdict on the last save of `run`, which may have been written again."""
        if not (self._history and report.ok):
            return report
        self._history.reports = {report.path: report}
        return self._history.of(run)[-1].applied_to(report)

    def abandon(self, paths: Iterable[str]) -> None:
        """Notes that the job goes back to a save before these."""
        if self._history:
            self._history.abandon(filter(None, map(self._entries.get, paths)))


def _has_lost_a_file(report: SaveReport) -> bool:
    """Tells of a sealed file that no reader needs. The job may have written it for itself."""
    return any(f.code is Code.SEAL_CONFIG_EDITED and f.file and not entry_at(f.file) for f in report.findings)

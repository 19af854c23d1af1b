"""Goes through a run's saves in order, and says of each whether training can be trusted up to it."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum

from ckpttool.checks.progress.symptoms import Symptom
from ckpttool.core.digests import digest
from ckpttool.core.errors import CkpttoolError, StorageError, UsageError
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.formats.plan import Request
from ckpttool.operations.diagnose.examination import Examination
from ckpttool.operations.diagnose.summaries import Summaries, Summary
from ckpttool.operations.runs.save_state import Checking, SaveReport, SaveState, examine, state_of, with_recency
from ckpttool.storage.urls import joined


class Health(str, Enum):
    HEALTHY = "healthy"
    UNHEALTHY = "unhealthy"
    TAINTED = "tainted"
    DAMAGED = "damaged"
    ABANDONED = "abandoned"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class Entry:
    """One save of a run's history. It may have been deleted since it was examined."""

    path: str
    summary: Summary
    health: Health
    reason: str = ""
    exists: bool = True

    def applied_to(self, report: SaveReport) -> SaveReport:
        """Fails a save that verifies and is not healthy."""
        if not report.ok or self.health is Health.HEALTHY:
            return report
        state = SaveState.NOT_CHECKED if self.health is Health.NOT_CHECKED else SaveState.UNHEALTHY
        return replace(report, state=state, reason=self.reason)


@dataclass
class History:
    checking: Checking
    request: Request = field(default_factory=Request)
    reports: dict[str, SaveReport] = field(default_factory=dict)
    """The verdicts of `verify` that are known, by path. Those that had to be made are added."""
    summaries: Summaries = field(default_factory=Summaries)

    def __post_init__(self) -> None:
        if self.checking.quick:
            raise UsageError("a diagnosis compares every value, so it cannot be combined with --quick")

    def of(self, saves: Sequence[RunEntry], accept: Collection[int] = ()) -> list[Entry]:
        """Examines the saves that have no summary yet. What was found at the steps in `accept` no longer counts."""
        self.summaries.forget()
        entries: list[Entry] = []
        before: tuple[RunEntry, Summary] | None = None
        cause, paths = "", {save.path for save in saves}
        for save in saves:
            try:
                chain = self._summarised(save, before, paths)
            except CkpttoolError as error:
                entries.append(Entry(save.path, Summary(save.name, save.step, ""), Health.NOT_CHECKED, str(error)))
                continue
            for path, summary in chain:
                if summary.number in accept and any(found.lasting for found in summary.faults):
                    summary = replace(summary, accepted=tuple(own.code for own in summary.symptoms if own.lasting))
                    self._record(path, summary)
                entries.append(entry := _judged(path, summary, cause, path in paths))
                if entry.health is Health.UNHEALTHY:
                    cause = cause or f"it follows from {summary.name}, where {_text(summary.faults[0])}"
            if summary.models and not summary.abandoned and save.position is not None:
                before = save, summary
        return entries

    def abandon(self, entries: Iterable[Entry]) -> None:
        """Notes a rollback. Otherwise a save could pass for healthy once the job has written the faulty one again."""
        for entry in entries:
            if entry.exists and entry.health in (Health.UNHEALTHY, Health.TAINTED):
                self._record(entry.path, replace(entry.summary, abandoned=True))

    def _record(self, path: str, summary: Summary) -> None:
        self.summaries.keep(path, summary)
        if self.summaries.trouble:
            raise StorageError(f"the decision about {path} cannot be kept: {self.summaries.trouble}")

    def _summarised(
        self, save: RunEntry, before: tuple[RunEntry, Summary] | None, paths: Collection[str]
    ) -> list[tuple[str, Summary]]:
        """Returns a save's summary, after those of any deleted saves that lay between it and `before`."""
        own = self.checking
        stamp = digest(state_of(save), own.component, own.param_order, self.request.config)
        before = before if save.position is not None else None
        lineage, kept = _lineage(before[1]) if before else "", self.summaries.of(save.path)
        if kept and kept.stamp == stamp:
            chain = [(save.path, kept)]
            while chain[0][1].lineage != lineage and (gone := self._deleted_before(*chain[0], paths)):
                chain.insert(0, gone)
            if kept.abandoned or chain[0][1].lineage == lineage:
                return chain[-1:] if kept.abandoned else chain
        if save.path not in self.reports:
            self.reports[save.path] = with_recency(examine(save, own))
        if (report := self.reports[save.path]).state in (SaveState.NOT_CHECKED, SaveState.WRITING):
            raise CkpttoolError(report.reason)
        bare = Summary(save.name, report.step, stamp, before[0].name if before else None, lineage)
        summary = Examination(own, self.request).summary(save, report, bare, before)
        if kept and [own.code for own in kept.symptoms] == [
            own.code for own in summary.symptoms
        ]:  # the run was copied, say
            summary = replace(summary, accepted=kept.accepted)
        if summary.models:
            self.summaries.keep(save.path, summary)
        return [(save.path, summary)]

    def _deleted_before(self, path: str, summary: Summary, paths: Collection[str]) -> tuple[str, Summary] | None:
        earlier = joined(path, os.pardir, summary.previous or summary.name)
        found = None if earlier in paths else self.summaries.of(earlier)
        return (earlier, found) if found and _lineage(found) == summary.lineage else None


def _lineage(summary: Summary) -> str:
    return digest(summary.lineage, summary.stamp)


def _text(found: Symptom) -> str:
    return f"{found.message} [{found.code}]"


def _judged(path: str, summary: Summary, cause: str, exists: bool) -> Entry:
    if summary.abandoned:
        health, reason = Health.ABANDONED, "the job was rolled back to an earlier save"
    elif faults := summary.faults:
        health, reason = Health.UNHEALTHY if faults[0].lasting else Health.DAMAGED, _text(faults[0])
    else:
        health, reason = Health.TAINTED if cause else Health.HEALTHY, cause
    return Entry(path, summary, health, reason, exists)

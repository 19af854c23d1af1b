"""Verifies every save of a run, or waits for one to finish."""

from __future__ import annotations

import os
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace

from typing_extensions import Unpack

from ckpttool.core.durations import Duration, seconds
from ckpttool.core.errors import CkpttoolError, NotACheckpointError
from ckpttool.core.findings import Code, Finding
from ckpttool.discovery.locate import Parts
from ckpttool.discovery.parts import part_paths
from ckpttool.discovery.runs.listing import Run, RunEntry, read_run, run_of
from ckpttool.discovery.runs.names import named_step
from ckpttool.discovery.saves.save import read_save
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike, Result
from ckpttool.operations.runs.save_state import (
    SETTLE,
    Checking,
    CheckOptions,
    SaveReport,
    SaveState,
    examine,
    last_write,
    stamp_of,
    still_being_written,
    with_recency,
)
from ckpttool.storage.files import Folder, dangling_link, entry_at

_POLL = 1.0


@dataclass(frozen=True)
class RunReport(Result):
    run: str
    saves: tuple[SaveReport, ...]
    """Oldest first."""
    findings: tuple[Finding, ...]
    """About the pointer files."""
    others: tuple[str, ...]
    """Names of the folders that are no saves of this run."""
    quick: bool = False

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        if any(each.failed for each in self.saves) or any(finding.failed for finding in self.findings):
            return 1
        return max(save.exit_code for save in self.saves)


@closing_files()
def verify_all(
    run: PathLike, *, wait: Duration | None = None, parts: Parts = (), **options: Unpack[CheckOptions]
) -> RunReport:
    """Verifies each save of a run, with the options of `verify`. `wait` gives the newest that long to finish."""
    checking, parts = Checking(**options), part_paths(parts)
    awaited = None if wait is None else verify_when_done(run, wait, parts=parts, **options)
    found, component = run_of(run, parts, checking.component)
    checking = replace(checking, component=component)
    if found.model_runs or not found.saves:
        found.require_understood()
    if not found.saves:
        raise NotACheckpointError(f"{found.folder.path} holds no saves")
    reports: list[SaveReport] = []
    before: tuple[RunEntry, list[str]] | None = None
    for save in found.saves:
        report = awaited if awaited is not None and awaited.path == save.path else with_recency(examine(save, checking))
        if save.position is not None and (keys := _tensor_keys(save, report, checking)) is not None:
            present = set(keys)
            if before and (lacking := tuple(key for key in before[1] if key not in present)):
                message = f"lacks {len(lacking)} of the tensors that {before[0].name} had"
                dropped = Finding(Code.TENSORS_DROPPED, message, None, lacking)
                report = replace(report, findings=(*report.findings, dropped))
            before = save, keys
        reports.append(report)
    broken = tuple(_broken_pointers(found))
    return RunReport(found.folder.path, tuple(reports), broken, found.others, options.get("quick", False))


def _tensor_keys(save: RunEntry, report: SaveReport, checking: Checking) -> list[str] | None:
    if report.may_be_unfinished and report.state is not SaveState.NOT_RESUMABLE:
        return None
    try:
        read = read_save(save.locate(), ReadOptions(resolve=not checking.quick), checking.component)
        return list(read.as_one(read.further_models).tensors)
    except CkpttoolError:
        return None


def _broken_pointers(run: Run) -> Iterator[Finding]:
    for name, target in run.pointers.items():
        paths = [place.path_of(target) for place in run.folder.places] if target else []
        if not any(entry_at(path) or dangling_link(path) for path in paths):
            message = f"names {target:.80}, which is not there" if target else "names no step"
            yield Finding(Code.POINTER_BROKEN, message, run.folder.path_of(name))


@closing_files()
def verify_when_done(
    path: PathLike, wait: Duration, *, parts: Parts = (), **options: Unpack[CheckOptions]
) -> SaveReport:
    """Waits for a save, or the newest of a run, to finish. Then it verifies it with the options of `verify`.

    When time is up it is "being written" if it changed in the last minute of the wait, and otherwise damaged.
    """
    checking, limit = Checking(**options), seconds(wait, "--wait", bare=True)
    deadline, changed_at = time.monotonic() + limit, None
    paths = os.fspath(path), *part_paths(parts)
    save = _awaited(*paths)
    stamp = stamp_of(save)
    # Between two stores, a save in progress can look whole, so a fresh one must hold still for a moment.
    still = not limit or time.time() - (last_write(stamp) or time.time()) > SETTLE
    report: SaveReport | None = None
    while True:
        if still and report is None:
            report = examine(save, checking)
        if report is not None and not report.may_be_unfinished:
            return report
        if time.monotonic() >= deadline:
            break
        time.sleep(max(0.0, min(_POLL, deadline - time.monotonic())))
        if stamp is None or save.step is None:
            save = _awaited(*paths)
        stamp, earlier = stamp_of(save), stamp
        still = stamp == earlier
        if not still:
            report, changed_at = None, time.monotonic()
    if entry_at(save.path) is None:
        raise NotACheckpointError(f"{save.path}: no such file or folder, after waiting {limit:g} s")
    report = examine(save, checking) if report is None else report
    active = changed_at is not None and time.monotonic() - changed_at < SETTLE
    return still_being_written(report) if active and report.may_be_unfinished else report


def _awaited(path: str, *parts: str) -> RunEntry:
    """Returns the save to wait for. That is the newest, since a pointer moves only when a save is done."""
    if all(isinstance(entry_at(each), Folder) for each in (path, *parts)) and (saves := read_run(path, parts).saves):
        return next((save for save in reversed(saves) if save.position is not None), saves[-1])
    return RunEntry(path, named_step(os.path.basename(path)), parts=parts)

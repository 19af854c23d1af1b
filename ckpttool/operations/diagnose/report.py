"""Diagnoses a run: names the last save that can be trusted, what went wrong after it, and how to go back."""

from __future__ import annotations

import os
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckpttool.checks.progress.symptoms import Symptom
from ckpttool.checks.progress.trend import Figures
from ckpttool.core.errors import NotACheckpointError, UsageError
from ckpttool.discovery.locate import Parts
from ckpttool.discovery.parts import part_paths
from ckpttool.discovery.runs.listing import Run, in_one_order, run_of
from ckpttool.discovery.runs.pointers import pointing_format
from ckpttool.engine.workers import Progress
from ckpttool.formats.common.rank_names import rank_name, rank_number
from ckpttool.formats.plan import Request
from ckpttool.operations.diagnose.history import Entry, Health, History
from ckpttool.operations.given_files import ParamOrder, family_files, read_config
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike, Result
from ckpttool.operations.runs.save_state import Checking
from ckpttool.storage.urls import is_url, joined


@dataclass(frozen=True)
class RunFinding:
    step: int | None
    path: str
    """Of the save."""
    code: str
    proved: bool
    """No run of the saved optimizer gives this. Otherwise it is only unusual."""
    message: str
    tensors: tuple[str, ...]
    files: tuple[str, ...]
    ranks: tuple[int, ...]
    """Those that wrote the files, where one number in a file's name tells."""
    holders: tuple[str, ...]
    """The same in words, also for several axes: `dp 3, mp 1`."""


@dataclass(frozen=True)
class SaveHealth:
    path: str
    step: int | None
    health: Health
    reason: str
    notes: tuple[str, ...]
    layers: Mapping[str, Figures]
    """Of the main model."""


@dataclass(frozen=True)
class DiagnoseReport(Result):
    run: str
    last_healthy_step: int | None
    last_healthy_path: str | None
    findings: tuple[RunFinding, ...]
    saves: tuple[SaveHealth, ...]
    """Oldest first."""
    rollback: str | None
    """The shell command that makes the job resume from the last healthy save, if a later one went wrong."""
    notes: tuple[str, ...]

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    @property
    def exit_code(self) -> int:
        return 1 if self.findings else 2 if any(save.health is Health.NOT_CHECKED for save in self.saves) else 0


@closing_files()
def diagnose(
    run: PathLike | Iterable[PathLike],
    *,
    accept: Iterable[int] = (),
    component: str | None = None,
    parts: Parts = (),
    param_order: ParamOrder = None,
    config: PathLike | None = None,
    family: PathLike | Iterable[PathLike] = (),
    workers: int | None = None,
    progress: Progress | None = None,
) -> DiagnoseReport:
    """Compares each save with the one before. `run` may be several runs or saves, as after a change of framework.

    `accept` names steps at which what was found is deliberate. That is remembered.
    """
    paths, accept = part_paths(run), set(accept)
    if not paths or (len(paths) > 1 and part_paths(parts)):
        raise UsageError("name a run; --part goes with just one")
    runs, picked = zip(*(run_of(path, parts, component, mixed=True) for path in paths), strict=True)
    for each in runs:
        if each.model_runs or not each.saves:
            each.require_understood()
            raise NotACheckpointError(f"{each.folder.path} holds no saves")
    checking = Checking(param_order=param_order, workers=workers, progress=progress, component=picked[0])
    history = History(checking, Request(config=read_config(config), families=family_files(family)))
    saves = in_one_order([save for each in runs for save in each.saves])
    entries = history.of(saves, accept)
    for step in accept - {entry.summary.number for entry in entries if entry.summary.accepted}:
        raise UsageError(f"--accept {step}: nothing was found in the training state at that step")
    placed = {save.path for save in saves if save.position is not None or len(saves) == 1}
    last = next((e for e in reversed(entries) if e.health is Health.HEALTHY and e.path in placed), None)
    counted = (entry for entry in entries if entry.health is not Health.ABANDONED)
    notes = ["there is only one save, so nothing was compared"] * (len(entries) == 1)
    notes += [
        f"no summary was kept, so the next diagnosis reads all again: {why}"
        for why in [history.summaries.trouble]
        if why
    ]
    return DiagnoseReport(
        run=runs[-1].folder.path,
        last_healthy_step=last.summary.step if last else None,
        last_healthy_path=last.path if last else None,
        findings=tuple(_finding(entry, found) for entry in counted for found in entry.summary.faults),
        saves=tuple(map(_health, entries)),
        rollback=_rollback(runs, entries[entries.index(last) :], component) if last else None,
        notes=tuple(notes),
    )


def _finding(entry: Entry, found: Symptom) -> RunFinding:
    ranks = sorted({rank for rank in map(rank_number, found.files) if rank is not None})
    holders = dict.fromkeys(name for file in found.files if (name := rank_name(file)) != file)
    files = tuple(joined(entry.path, file) for file in found.files)
    return RunFinding(
        entry.summary.step,
        entry.path,
        found.code,
        found.proved,
        found.message,
        found.tensors,
        files,
        tuple(ranks),
        tuple(holders),
    )


def _health(entry: Entry) -> SaveHealth:
    summary = entry.summary
    notes = [
        *summary.notes,
        *(f"{code} was accepted" for code in summary.accepted),
        *["it was deleted"] * (not entry.exists),
    ]
    layers = summary.models[""].layers if summary.models else {}
    return SaveHealth(entry.path, summary.step, entry.health, entry.reason, tuple(notes), layers)


def _rollback(runs: Sequence[Run], since: Sequence[Entry], component: str | None) -> str | None:
    """`since` begins with the last healthy save."""
    last, *later = (entry for entry in since if entry.exists)
    if not any(entry.health in (Health.UNHEALTHY, Health.TAINTED, Health.DAMAGED) for entry in later):
        return None
    run, format = runs[-1].folder.path, pointing_format(runs[-1].folder)
    has_pointer = len(runs) == 1 and format is not None and format.can_point_at(os.path.basename(last.path))
    if has_pointer or is_url(run):
        picked = ["--component", component] if component else []
        return shlex.join(["ckpttool", "latest", run, "--healthy", *picked, *["--set-pointer"] * has_pointer])
    # A job without a pointer file resumes from its highest step.
    aside = f"{os.path.abspath(os.path.dirname(later[-1].path))}.unhealthy"
    return f"{shlex.join(['mkdir', '-p', aside])} && {shlex.join(['mv', *(entry.path for entry in later), aside])}"

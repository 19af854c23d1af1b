"""Finds the newest save of a run that verifies."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import starmap

from ckpttool.containers.seal import PARITY
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import StorageError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.discovery.locate import Parts, locate
from ckpttool.discovery.runs.listing import Run, RunEntry, read_run, run_of
from ckpttool.discovery.runs.pointers import pointing_format
from ckpttool.discovery.runs.step_files import holds_no_tensors
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.checksums.digests import XXH3
from ckpttool.engine.workers import Progress
from ckpttool.formats.base import ReadOptions
from ckpttool.operations.given_files import ParamOrder
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike, Result
from ckpttool.operations.runs.judge import Judge
from ckpttool.operations.runs.rollbacks import rollback_warnings
from ckpttool.operations.runs.save_state import Checking, SaveReport, SaveState
from ckpttool.storage.commit.renaming import has_leftovers
from ckpttool.storage.commit.staging import amend, remove_file


@dataclass(frozen=True)
class LatestReport(Result):
    run: str
    path: str | None
    """None if no save verifies."""
    step: int | None
    passed_over: tuple[SaveReport, ...]
    """Newest first."""
    pointers_written: tuple[str, ...] = ()
    pointers_removed: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()
    repaired: tuple[str, ...] = ()
    """The files that `repair` has mended."""
    warnings: tuple[str, ...] = ()
    """Why the save may not be the one to go on from."""

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        return self.path is not None

    @property
    def exit_code(self) -> int:
        """Is never 1, which tells a script to start afresh, while a save may be good."""
        return 0 if self.ok else max((save.exit_code for save in self.passed_over), default=1)


@closing_files()
def latest(
    run: PathLike,
    *,
    quick: bool = False,
    resumable: bool = False,
    healthy: bool = False,
    repair: bool = False,
    set_pointer: bool = False,
    component: str | None = None,
    parts: Parts = (),
    param_order: ParamOrder = None,
    device: str = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> LatestReport:
    """Verifies saves from the highest step down, until one passes. `set_pointer` makes the job resume from it.

    `healthy` also passes over the saves from the one on at which `diagnose` finds that training went wrong.
    `repair` mends a damaged save in place, where that is possible, rather than pass over it.
    """
    found, component = run_of(run, parts, component)
    # A pointer makes the job load the whole save, so all of it must be good.
    picked = None if set_pointer else component
    checking = Checking(quick, resumable, False, XXH3, param_order, device, workers, progress, picked)
    judge = Judge(checking, healthy, found.folder if repair else None)
    if found.model_runs:
        return _of_model_runs(found, judge, set_pointer)
    found.require_understood()
    if set_pointer:
        found.require_run_folder()
    chosen, passed = _search(found, judge)
    for names in _lost(found, chosen, passed) if repair else ():
        if names not in _lost(found, chosen, passed):  # a newer one has come back
            break
        # A scheduler's file can only be proved beside its model, so it comes last.
        if sum(judge.mend(found.folder.path_of(name)) for name in sorted(names, key=holds_no_tensors)):
            chosen, passed = _search(found := _again(found), judge)
    notes = [f"{some_of(found.others)}: not taken for saves of this run"] * bool(found.others and chosen is None)
    outcome = "its parity cannot bring it back" if repair else "--repair may bring it back from its parity"
    notes += (f"{name} is gone; {outcome}" for names in _lost(found, chosen, passed) for name in names)
    if chosen and judge.repaired and parts:
        found, chosen = _with_new_nodes(found, chosen)
        if not (set_pointer or found.pointers) and _entry(found, chosen).locate().format.can_point_at(
            os.path.basename(chosen.path)
        ):
            notes.append("no node has a pointer file; --set-pointer writes one")
    report = LatestReport(
        found.folder.path, None, None, tuple(passed), notes=tuple(notes), repaired=tuple(judge.repaired)
    )
    if chosen is None:
        return report
    if not component and chosen.parts & {Part.WEIGHTS, Part.OPTIMIZER} == {Part.OPTIMIZER} and found.other_files:
        beside = some_of(found.other_files)
        raise UsageError(f"{chosen.path} holds no weights, and {beside} lie beside it; give each save a folder")
    report = replace(report, path=chosen.path, step=chosen.step)
    report = _with_warnings(report, found, chosen)
    if set_pointer and component:
        read_save(_entry(found, chosen).locate(), ReadOptions(resolve=False), component)  # raises if it has none
        report = replace(
            report, notes=(f"the job loads whole saves, so they were checked with all that lies beside {component}",)
        )
    return _with_pointer_set(report, found, chosen, judge) if set_pointer else _with_notes(report, found, chosen)


def _entry(run: Run, report: SaveReport) -> RunEntry:
    return next(save for save in run.saves if save.path == report.path)


def _again(run: Run) -> Run:
    return read_run(run.folder.path, [place.path for place in run.folder.places[1:]])


def _with_new_nodes(run: Run, chosen: SaveReport) -> tuple[Run, SaveReport]:
    """Lists the run again after a repair, since a node that had lost the save and the pointer has them now."""
    run, name = _again(run), os.path.basename(chosen.path)
    return run, replace(chosen, path=next(save.path for save in run.saves if save.name == name))


def _lost(run: Run, chosen: SaveReport | None, passed: Sequence[SaveReport]) -> list[list[str]]:
    is_undecided = chosen is None and any(save.state is SaveState.NOT_CHECKED for save in passed)
    if is_undecided or not any(name.endswith(PARITY) for name in run.folder.files):
        return []
    from ckpttool.operations.runs.lost_files import lost_after  # parity is slow to import

    return lost_after(run, None if chosen is None else _entry(run, chosen))


def _of_model_runs(top: Run, judge: Judge, set_pointer: bool) -> LatestReport:
    """Finds the newest step that is good in every model's run. The job is given the folder around those runs."""
    runs = [read_run(folder.path, [place.path for place in folder.places[1:]]) for folder in top.model_runs]
    report = LatestReport(top.folder.path, None, None, ())
    for run in runs:
        run.require_understood()
    by_name = [{save.name: save for save in run.saves if save.position is not None} for run in runs]
    for name in reversed([name for name in by_name[0] if all(name in saves for saves in by_name)]):
        checked = [judge.report(saves[name], run.saves) for saves, run in zip(by_name, runs, strict=True)]
        report = replace(report, passed_over=(*report.passed_over, *(save for save in checked if not save.ok)))
        if any(save.state is SaveState.NOT_CHECKED for save in checked):
            break
        if all(checked):
            report = replace(report, path=top.folder.path, step=checked[0].step)
            pairs = zip(runs, checked, strict=True)
            for run, chosen in starmap(_with_new_nodes, pairs) if judge.repaired else pairs:
                report = _with_warnings(report, run, chosen)
                report = (
                    _with_pointer_set(report, run, chosen, judge) if set_pointer else _with_notes(report, run, chosen)
                )
            break
    if not (report.ok or report.passed_over) and any(by_name):
        raise UsageError(f"the runs in {top.folder.path} have no step in common; --component picks one")
    return replace(report, repaired=tuple(judge.repaired))


def _with_warnings(report: LatestReport, run: Run, chosen: SaveReport) -> LatestReport:
    warnings = (*report.warnings, *rollback_warnings(run, _entry(run, chosen), chosen))
    return replace(report, warnings=tuple(dict.fromkeys(warnings)))


def _with_notes(report: LatestReport, run: Run, chosen: SaveReport) -> LatestReport:
    """Says where a pointer file would send the job instead."""
    astray = {name: target for name, target in run.pointers.items() if target != os.path.basename(chosen.path)}
    below = os.path.relpath(run.folder.path, report.run)
    notes = (f"{os.path.normpath(f'{below}/{name}')} names {target or 'no step'}" for name, target in astray.items())
    return replace(report, notes=(*report.notes, *notes))


def _search(run: Run, judge: Judge) -> tuple[SaveReport | None, list[SaveReport]]:
    passed: list[SaveReport] = []
    unplaced: list[SaveReport] = []
    for save in reversed(run.saves):
        report = judge.report(save, run.saves)
        may_be_newest = save.position is not None or save.name in run.pointers.values()
        # An older save is no answer: the job would lose the steps since.
        if report.denied or (report.state is SaveState.NOT_CHECKED and may_be_newest):
            return None, [*passed, report]
        if not report.ok:
            passed.append(report)
        elif save.position is None and save.step is not None and len(run.saves) > 1:
            raise UsageError(f"epochs and steps in {run.folder.path} disagree, so no save is known to be the newest")
        elif save.position is None and report.step is not None and len(run.saves) > 1:
            raise StorageError(f"the step of {save.path} could not be read at first; try again")
        elif save.position is None:
            unplaced.append(report)
        else:
            return report, [*(replace(other, reason="it records no step") for other in unplaced), *passed]
    if len(unplaced) > 1:
        raise UsageError(f"{_names(unplaced)} record no step, so none is known to be the newest; name one of them")
    return next(iter(unplaced), None), passed


def _with_pointer_set(report: LatestReport, run: Run, chosen: SaveReport, judge: Judge) -> LatestReport:
    save = _entry(run, chosen)
    name, located = save.name, locate(save.path, save.parts)
    format = pointing_format(run.folder) or located.format
    if located.place.run or not format.can_point_at(name):
        if newer := [save for save in report.passed_over if not save.ok]:
            raise UsageError(
                f"no pointer file can name {chosen.path}, the newest good save, and the job would try a newer one; "
                f"give the job that path, or move {_names(newer)} out of the run"
            )
        return replace(
            report, notes=(*report.notes, "this kind of run has no pointer file, and its newest save is good")
        )
    if unknown := [save for save in report.passed_over if save.state is SaveState.NOT_CHECKED]:
        raise UsageError(
            f"{unknown[0].path} may be good, so the pointer is not moved back to {name}; "
            f"move it out of the run, or mend this: {unknown[0].reason}"
        )
    judge.abandon(save.path for save in report.passed_over)
    written, removed = [*report.pointers_written], [*report.pointers_removed]
    for pointer, content in format.pointer_contents(run.folder, located.place.folder).items():
        for place in [place for place in run.folder.places if pointer in place.files] or [run.folder]:
            path, old = place.path_of(pointer), place.files.get(pointer)
            if content is None:
                remove_file(path)
                removed.append(path)
            elif old is None or old.size != len(content) or read_bytes(old) != content or has_leftovers(path):
                amend(path, content)
                written.append(path)
    return replace(report, pointers_written=tuple(written), pointers_removed=tuple(removed))


def _names(saves: Sequence[SaveReport]) -> str:
    return some_of(os.path.basename(save.path) for save in saves)

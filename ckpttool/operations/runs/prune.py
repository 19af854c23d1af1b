"""Deletes old saves. Only one that verifies is ever deleted, and only where enough newer ones verify too."""

from __future__ import annotations

import os
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import PureWindowsPath
from typing import TYPE_CHECKING

from ckpttool.containers.seal import SEAL
from ckpttool.containers.text import read_json
from ckpttool.core.errors import DamagedError, NotACheckpointError, StorageError, UnsupportedError, UsageError
from ckpttool.core.findings import Code, some_of
from ckpttool.core.state import Part
from ckpttool.discovery.locate import Parts, locate
from ckpttool.discovery.runs.listing import Run, RunEntry, run_of
from ckpttool.discovery.runs.names import is_numbered, is_rolling, named_job, named_step, series_of
from ckpttool.discovery.runs.pointers import MARKERS, POINTER_FILES, pointer_targets
from ckpttool.discovery.saves.file_kinds import is_rank_file
from ckpttool.engine.workers import Progress, Workers
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common import trainer_files
from ckpttool.operations.given_files import ParamOrder
from ckpttool.operations.opening import closing_files
from ckpttool.operations.repair.parity import renew
from ckpttool.operations.results import PathLike, Result
from ckpttool.operations.runs.judge import Judge
from ckpttool.operations.runs.prune_rules import Witnesses, needed_for_grouping, possible_model, reduced_model
from ckpttool.operations.runs.removals import Removal, removals_of
from ckpttool.operations.runs.rollbacks import since_rollback
from ckpttool.operations.runs.save_state import Checking, SaveReport, SaveState, Stamp, but_logs, listed_stamp
from ckpttool.storage.commit.renaming import being_replaced
from ckpttool.storage.commit.staging import tidy
from ckpttool.storage.commit.trash import deleting
from ckpttool.storage.files import DeniedError, File, Folder, ancestry, entry_at, folder_at, storage_errors
from ckpttool.storage.urls import is_url, joined, real_path

if TYPE_CHECKING:
    from ckpttool.operations.runs.slim import Slimming

_LOST_STATE = (Code.MOMENTS_ALL_ZERO, Code.OPTIMIZER_STATE_PARTIAL)


class Action(str, Enum):
    KEEP = "keep"
    REMOVE = "remove"
    SLIM = "slim"
    """Rewritten as its weights alone."""
    LEAVE = "leave"
    """Neither counted nor removed."""


_FREEING = (Action.REMOVE, Action.SLIM)


@dataclass(frozen=True)
class Decision:
    path: str
    step: int | None
    state: SaveState
    bytes: int
    action: Action
    reason: str
    bytes_left: int = 0
    """Of a save that is slimmed."""


@dataclass(frozen=True)
class PruneReport(Result):
    run: str
    saves: tuple[Decision, ...]
    """Oldest first."""
    others: tuple[str, ...]
    """Names of the folders that are no saves of this run, and are left."""
    deleted: bool
    component: str | None = None
    """What is removed from each save, if not all of it. The sizes are then this component's."""

    _derived = ("bytes_freed",)

    @property
    def bytes_freed(self) -> int:
        """Counts the bytes that were freed, or that would be."""
        return sum(save.bytes - save.bytes_left for save in self.saves if save.action in _FREEING)


@closing_files()
def prune(
    run: PathLike,
    keep: int,
    *,
    keep_every: int | None = None,
    yes: bool = False,
    resumable: bool = False,
    healthy: bool = False,
    slim: bool = False,
    component: str | None = None,
    parts: Parts = (),
    param_order: ParamOrder = None,
    device: str = "auto",
    workers: int | None = None,
    progress: Progress | None = None,
) -> PruneReport:
    """Keeps the newest `keep` saves that verify, and those at multiples of `keep_every`. Only `yes` deletes.

    With `component`, only that is removed from the older saves, and only the saves that have it count.
    With `healthy`, the saves from the one on at which training went wrong are neither counted nor removed.
    With `slim`, a save that would be removed is rewritten as its weights alone.
    """
    if keep < 1 or (keep_every is not None and keep_every < 1):
        raise UsageError("--keep and --keep-every must be at least 1: the last good checkpoint is never removed")
    checking = Checking(resumable=resumable, param_order=param_order, device=device, workers=workers, progress=progress)
    if slim and yes and not is_url(top := os.fspath(run)) and isinstance(entry_at(top), Folder):
        with storage_errors("read", top):
            for path in being_replaced(top):  # a save that a kill has left under a hidden name comes back
                tidy(path)
    found, component = run_of(run, parts, component)
    if component and (slim or len(found.folder.places) > 1):
        raise UsageError("--component goes with neither --slim nor --part")
    if component and any(save.beside for save in found.saves):
        raise UsageError("--component needs a folder for each save, in which to note what was removed")
    found.require_run_folder()
    found.require_understood()
    if not found.saves:
        raise NotACheckpointError(f"{found.folder.path} holds no saves")

    own = [save for save in found.saves if not any(map(os.path.islink, (save.path, *save.beside)))]
    stamps = {save.path: listed_stamp(save) for save in own}
    judge = Judge(checking, healthy)
    reports = {save: _permitted(judge.report(save, found.saves)) for save in own}
    # Entries of one series at one step may be shards of one save, such as `step9_rank0.pt`: they share its fate.
    unsound = {_slot(save) for save, report in reports.items() if not report.ok}
    sound = {save: report for save, report in reports.items() if _slot(save) not in unsound}
    removals = (
        removals_of(component, sound) if component else {s: _whole(s, r, stamps[s.path]) for s, r in sound.items()}
    )
    counted = {save: sound[save] for save in removals}
    kept = since_rollback(counted, stamps, keep) | _by_policy(counted, keep, keep_every)
    usual = {(series_of(save.name), series_of(relative)) for save in kept for relative in stamps[save.path] or ()}
    referenced = _referenced(found) | _best(found, kept)
    vouching = Witnesses({save: reports[save] for save in kept})
    witnesses: dict[str, str] = {}
    slimmings: dict[str, Slimming] = {}

    def decide(save: RunEntry) -> Decision:
        if (report := reports.get(save)) is None:
            return Decision(save.path, save.step, SaveState.NOT_CHECKED, 0, Action.LEAVE, "it is a link")
        if not report.ok or save.position is None:
            unplaced = "it records no step" if save.step is None else "the run's epochs and steps disagree"
            action, reason = Action.LEAVE, report.reason or unplaced
        elif _slot(save) in unsound:
            action, reason = Action.LEAVE, "another save of the same step is not good"
        elif save not in removals:
            action, reason = Action.LEAVE, f"it has no {component}"
        elif reason := kept.get(save) or _any_of(referenced, save):
            action = Action.KEEP
        else:
            reduced = reduced_model(save)
            witness, unvouched = vouching.vouching_for(save, report, bool(reduced))
            witnesses[save.path] = witness
            reason = unvouched or removals[save].obstacle
            reason = reason or _reason_to_leave(
                save, report, [p for p in stamps[save.path] or () if p not in reduced], usual
            )
            if model := possible_model(found, save, report):
                reason = reason or f"{model} may be its model"
            if slim and save.path in save.bare:
                reason = reason or "its number may be no step"
            action = Action.LEAVE if reason else Action.REMOVE
        if slim and action is Action.REMOVE:
            from ckpttool.operations.runs.slim import Slimming  # it loads every writer

            slimming = slimmings[save.path] = Slimming(save, checking)
            action, reason = (Action.LEAVE, slimming.obstacle) if slimming.obstacle else (Action.SLIM, "")
            return Decision(save.path, report.step, report.state, report.bytes, action, reason, slimming.size)
        size = removals[save].size if save in removals else 0 if component else report.bytes
        return Decision(save.path, report.step, report.state, size, action, reason)

    decisions = tuple(_keeping_the_grouping(found, list(map(decide, found.saves))))
    if yes:
        removed = {decision.path for decision in decisions if decision.action is Action.REMOVE}
        doomed = {save.path: removal for save, removal in removals.items() if save.path in removed}
        with _deleting(found, [path for removal in doomed.values() for path in removal.paths]) as delete:

            def free(path: str) -> None:
                slimmings[path].carry_out() if slim else doomed[path].carry_out(delete)
                if component:  # the old parity would be spent on what is gone
                    renew(locate(path).home, SEAL, Workers.within(None, workers, progress))

            decisions = tuple(_carry_out(found, decisions, stamps, witnesses, free))
    # A line names a file that its action applies to.
    named = (min((save.path, *save.beside), key=save.bare.__contains__) for save in found.saves)
    decisions = tuple(replace(decision, path=path) for decision, path in zip(decisions, named, strict=True))
    return PruneReport(found.folder.path, decisions, found.others, yes, component)


def _keeping_the_grouping(run: Run, decisions: Sequence[Decision]) -> Iterator[Decision]:
    """Leaves the saves that `latest` needs in order to find what it finds now."""
    actions = {save: decision.action for save, decision in zip(run.saves, decisions, strict=True)}
    kept = [save for save in run.saves if actions[save] is Action.KEEP and is_numbered(save.numbered)]
    doomed = [save for save in run.saves if actions[save] is Action.REMOVE and save.name in run.folder.files]
    needed = needed_for_grouping(run, doomed, kept[-1]) if kept and doomed else set()
    reason = "without it, the files of the newest saves would be grouped otherwise"
    for save, decision in zip(run.saves, decisions, strict=True):
        yield replace(decision, action=Action.LEAVE, reason=reason) if save in needed else decision


def _whole(save: RunEntry, report: SaveReport, stamp: Stamp | None) -> Removal:
    """A file with a bare number stays. It may be an export that is meant to outlive its optimizer."""
    staying = sum(file.size for file in (stamp or {}).values() if file.path.startswith(save.bare))
    return Removal([path for path in save.paths if path not in save.bare], report.bytes - staying)


@contextmanager
def _deleting(run: Run, paths: Sequence[str]) -> Iterator[Callable[[str], None]]:
    """Gives a function that deletes a path by way of the hidden folder on its own node."""
    places = [place.path for place in run.folder.places]
    place_of = {path: next((own for own in places if os.path.dirname(path) == own), places[0]) for path in paths}
    with ExitStack() as stack:
        delete = {
            own: stack.enter_context(deleting(own, [p for p in paths if place_of[p] == own], MARKERS)) for own in places
        }
        yield lambda path: delete[place_of.get(path, places[0])](path)


def _permitted(report: SaveReport) -> SaveReport:
    if report.denied:
        raise DeniedError(f"{report.reason}; nothing was removed")
    return report


def _slot(save: RunEntry) -> tuple[str, int | None]:
    return series_of(save.name), save.position


def _by_policy(reports: Mapping[RunEntry, SaveReport], keep: int, keep_every: int | None) -> dict[RunEntry, str]:
    """Each series of names is counted apart, so that a save named `best` is neither counted nor removed."""
    kept: dict[RunEntry, str] = {}
    positions: dict[tuple[str, tuple[int, ...]], set[int]] = defaultdict(set)
    covered: set[tuple[str, Part]] = set()
    is_mixed = len({series_of(save.name) for save in reports}) > 1
    for save, report in reversed(list(reports.items())):
        if save.position is None:
            continue
        series = series_of(save.name)
        (counted := positions[series, named_job(save.numbered)]).add(save.position)
        # torchtitan's last save holds weights only, and must not displace the last that can be resumed.
        # Nor must a save whose optimizer has lost its state.
        parts = report.parts - {Part.OPTIMIZER for finding in report.findings if finding.code in _LOST_STATE}
        only_here = [part for part in Part if part in parts and (series, part) not in covered]
        covered.update((series, part) for part in only_here)
        if len(counted) <= keep:
            kept[save] = "the newest good save" if keep == 1 else f"among the newest {keep} good saves"
            kept[save] += f" named {series}" * is_mixed
        elif keep_every and (report.step is None or report.step % keep_every == 0):
            kept[save] = "its step is unknown" if report.step is None else f"a multiple of {keep_every}"
        elif keep_every and _has_borrowed_step(save):
            kept[save] = "only a file with a bare number tells its step"
        elif only_here:
            kept[save] = f"the newest with {', '.join(part.label for part in only_here)}"
    by_slot = {_slot(save): reason for save, reason in kept.items()}
    return {save: by_slot[_slot(save)] for save in reports if _slot(save) in by_slot}


def _has_borrowed_step(save: RunEntry) -> bool:
    """Such a step may be another's, or a count of updates that lags, and must not cost `keep_every` a save."""
    if not save.bare or named_step(save.numbered) is not None:
        return False
    return save.step is None or save.path in save.bare


def _best(run: Run, kept: Iterable[RunEntry]) -> dict[str, str]:
    """Returns the saves that a Trainer would load at its end. It goes by their names, as the run may have moved."""
    recorded: dict[str, str] = {}
    for path in {run.folder.path, run.saves[-1].path, *(save.path for save in kept)}:
        with suppress(DamagedError, NotACheckpointError, UnsupportedError):
            if path.endswith(".ckpt"):  # Lightning's Trainer keeps it in the state of a callback
                other = locate(path).read(ReadOptions(resolve=False)).state.other
                recorded |= {str(best): "best_model_path" for key, best in other.items() if "best_model_path" in key}
            elif isinstance(state := entry_at(joined(path, trainer_files.STATE)), File):
                recorded[str(read_json(state).get("best_model_checkpoint"))] = "best_model_checkpoint"
    keys = {PureWindowsPath(best).name: key for best, key in recorded.items()}  # it takes either separator
    paths = {os.path.basename(path): path for save in run.saves for path in (save.path, *save.beside)}
    return {real_path(path): f"the Trainer's {keys[name]}" for name, path in paths.items() if name in keys}


def _pointed_at(run: str) -> dict[str, str]:
    return {
        path: f"{name} names it"
        for name, target in pointer_targets(folder_at(run)).items()
        if target
        for path in ancestry(real_path(os.path.join(run, target)))
    }


def _referenced(run: Run) -> dict[str, str]:
    """Returns the real paths that a pointer file leads to or into, or a link from elsewhere in the run."""
    top, reasons = real_path(run.folder.path), {}
    for folder, folders, files in (each for place in run.folder.places for each in os.walk(real_path(place.path))):
        for link in filter(os.path.islink, (os.path.join(folder, name) for name in (*folders, *files))):
            first_hop = os.path.normpath(os.path.join(folder, os.readlink(link)))
            for path in {*ancestry(first_hop), *ancestry(os.path.realpath(link))} - set(ancestry(link)):
                reasons[path] = f"{os.path.relpath(link, top)} links to it"
    return reasons | {p: why for place in run.folder.places for p, why in _pointed_at(real_path(place.path)).items()}


def _any_of(reasons: Mapping[str, str], save: RunEntry) -> str:
    return next(filter(None, (reasons.get(real_path(path)) for path in save.paths)), "")


def _reason_to_leave(save: RunEntry, report: SaveReport, files: Iterable[str], usual: set[tuple[str, str]]) -> str:
    if any(os.path.ismount(folder) for path in (save.path, *save.parts) for folder, _, _ in os.walk(path)):
        return "it holds a mount point"
    # What the job writes beside every save goes with it. What someone put into this one does not.
    # The names of the ranks' own files change with a conversion, a ZeRO stage or a release.
    others = (path for path in files if not (report.verified and is_rank_file(path, report.verified.format)))
    if unusual := [path for path in others if (series_of(save.name), series_of(path)) not in usual]:
        return f"it holds files that the kept saves do not: {some_of(unusual)}"
    return ""


def _carry_out(
    run: Run,
    decisions: Sequence[Decision],
    stamps: Mapping[str, Stamp | None],
    witnesses: Mapping[str, str],
    delete: Callable[[str], None],
) -> Iterator[Decision]:
    """Verifying can take hours, and the job goes on meanwhile, so each deletion looks again."""
    # `last.ckpt` changes all the time, and vouches for no other save.
    unseen = [own.path for own in decisions if own.action is Action.KEEP and not is_rolling(os.path.basename(own.path))]
    entries = {save.path: save for save in run.saves}
    pointers: object = None
    pointed: Mapping[str, str] = {}
    for decision in decisions:
        path = decision.path
        if decision.action not in _FREEING:
            yield decision
            continue
        # All kept saves before the first deletion, and before each the one on whose word it is made.
        for other in dict.fromkeys([*unseen, witnesses[path]]):
            if but_logs(listed_stamp(entries[other])) != but_logs(stamps[other]):
                raise StorageError(f"{other} has changed since it was verified, so {path} and later saves are left")
        unseen = []
        if (now := [entry_at(run.folder.path_of(name)) for name in POINTER_FILES]) != pointers:
            pointers, pointed = now, _pointed_at(run.folder.path)
        found, verified = listed_stamp(entries[path]) or {}, stamps[path] or {}
        if but_logs(found) != but_logs(verified) or found.keys() != verified.keys():  # a new log may be someone's own
            yield replace(decision, action=Action.LEAVE, state=SaveState.WRITING, reason="its files are changing")
        elif reason := pointed.get(real_path(path)):
            yield replace(decision, action=Action.KEEP, reason=reason)
        else:
            delete(path)
            yield decision

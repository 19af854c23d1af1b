"""Lists the saves in a run folder in the order of their steps. File times and the order of names play no part."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise

from ckpttool.containers.seal import seal_name
from ckpttool.core.errors import CkpttoolError, StorageError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.state import TrainingState
from ckpttool.discovery.locate import Located, Parts, locate
from ckpttool.discovery.parts import in_parts, part_paths
from ckpttool.discovery.runs.members import (
    format_in,
    has_trainer_name,
    is_closed,
    is_trainers,
    members_of,
    possible_saves,
    saves_of_files,
    unreadable_members,
)
from ckpttool.discovery.runs.names import (
    NUMBER,
    is_numbered,
    is_role,
    is_rolling,
    named_epoch,
    named_job,
    named_step,
    series_of,
    step_number,
)
from ckpttool.discovery.runs.pointers import pointer_targets, pointing_format
from ckpttool.discovery.runs.step_files import StepFiles
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.distributed.team import ALONE
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common import trainer_files
from ckpttool.formats.registry import format_by_suffix
from ckpttool.storage.files import DeniedError, File, Folder, folder_at
from ckpttool.storage.urls import joined

_UNREAD = TrainingState()


@dataclass(frozen=True)
class RunEntry:
    """An entry is one save of a run, as far as names tell."""

    path: str
    step: int | None = None
    position: int | None = None
    """Its step, or its number where the saves only count up. None if nothing places it among the others."""
    last_file: str | None = None
    """A file that the trainer around the format writes last."""
    parts: tuple[str, ...] = ()
    """Its folders on other nodes."""
    before: tuple[str, ...] | None = None
    """The one or two saves of its series that came before it, the nearest first. None if that is not known."""
    files: StepFiles | None = None
    """Set in a run whose saves are several files each. `path` is then the main one."""

    @property
    def beside(self) -> tuple[str, ...]:
        """Returns the paths of its other files."""
        folder = self.path.removesuffix(self.name)
        return tuple(folder + name for name in self.files.beside) if self.files else ()

    @property
    def paths(self) -> tuple[str, ...]:
        """Returns all that it consists of. The main file comes after those that are nothing without it."""
        return (*self.beside, self.path, *self.parts)

    @property
    def bare(self) -> tuple[str, ...]:
        """Returns those of its several files whose names do not say that their number is a step."""
        return tuple(path for path in self.paths if self.files and not is_numbered(os.path.basename(path)))

    @property
    def numbered(self) -> str:
        """Returns the name that tells its place in the run, which that of a `model_5.pt` does not."""
        return self.files.numbered if self.files else self.name

    def locate(self) -> Located:
        return locate(self.path, self.parts, beside=self.beside)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)


@dataclass(frozen=True)
class Run:
    folder: Folder
    saves: tuple[RunEntry, ...]
    """Oldest first, then those without a position."""
    others: tuple[str, ...]
    """Names of the folders that are no saves of this run."""
    pointers: Mapping[str, str | None]
    is_one_save: bool = False

    @property
    def model_runs(self) -> list[Folder]:
        """Returns the folders that are the run of one model each, as OpenRLHF gives its actor and its critic."""
        folders = self.folder.folders.items() if not self.is_one_save else ()
        return [folder for name, folder in folders if is_role(name) and pointing_format(folder)]

    @property
    def other_files(self) -> list[str]:
        """Names the files of tensors that were not taken for saves."""
        taken = {os.path.basename(path) for save in self.saves for path in save.paths}
        files = {} if self.is_one_save else self.folder.files
        return [name for name, file in files.items() if name not in taken and format_by_suffix(file)]

    def require_understood(self) -> None:
        """Refuses a run that is laid out in an unknown way, so that to find no save means that there is none."""
        if names := [folder.name for folder in self.model_runs]:
            raise UsageError(f"{self.folder.path} has a run for each model ({some_of(names)}); --component picks one")
        for pointer, target in self.pointers.items():
            if target and _is_out_of_sight(self.folder, target):
                raise UsageError(
                    f"{self.folder.path_of(pointer)} names {target}, and a hidden or nested folder is not taken for "
                    "a save of the run; verify it by itself, or move it"
                )
        if self.saves:
            return
        if closed := some_of(name for name in self.others if is_closed(self.folder.folders[name])):
            raise DeniedError(f"cannot tell whether {closed} in {self.folder.path} are saves: Permission denied")
        if unknown := some_of(possible_saves(self.folder, self.others)):
            raise UsageError(f"cannot tell whether {unknown} in {self.folder.path} are saves; verify each")

    def require_run_folder(self) -> None:
        if self.is_one_save:
            raise UsageError(f"{self.folder.path} is one checkpoint; name the run folder that holds it")


def _is_out_of_sight(run: Folder, target: str) -> bool:
    """Tells whether a pointer names a hidden or nested folder. A tag may be any text, such as `epoch1/step300`."""
    return ("/" in target or target.startswith(".")) and run.find_folder(target) is not None


def _parts_of(entry: File | Folder) -> tuple[str, ...]:
    return tuple(place.path for place in entry.places[1:]) if isinstance(entry, Folder) else ()


def read_run(path: str | os.PathLike[str], parts: Parts = (), mixed: bool = False) -> Run:
    folder, file = in_parts([os.fspath(path), *part_paths(parts)], ALONE)
    if file:
        raise UsageError(f"{path} is a file; name the run folder")
    if (entries := members_of(folder, mixed)) is None:
        only = RunEntry(folder.path, named_step(folder.name), parts=_parts_of(folder))
        return Run(folder, (only,), (), {}, is_one_save=True)
    pointers, names = pointer_targets(folder), {entry.name for entry in entries}
    others = tuple(name for name in folder.folders if name not in names and not name.startswith("."))
    entries += unreadable_members(folder, has_others=bool(entries))
    several = saves_of_files(folder) if names & folder.files.keys() else {}
    saves = _ordered(entries, set(pointers.values()), several)
    if rolling := _rolling_files(folder, saves):
        saves = _ordered([*entries, *rolling], set(pointers.values()), several)
    if not (mixed or pointers):
        _require_jobs_in_turn(folder, saves)
    return Run(folder, saves, others, pointers)


def _require_jobs_in_turn(run: Folder, saves: Iterable[RunEntry]) -> None:
    """A stage may go on where the one before it ended. Folds and seeds go over the same steps, and have no newest."""
    for one, other in pairwise(save for save in saves if save.position is not None and named_job(save.numbered)):
        if named_job(one.numbered) > named_job(other.numbered):
            names = f"{one.name}, {other.name}"
            raise UsageError(f"{run.path} holds the saves of several runs ({names}); give each a folder")


def _rolling_files(run: Folder, saves: Iterable[RunEntry]) -> list[File]:
    """Returns files such as `last.ckpt`, unless their step shows them to be a mere copy of a numbered file."""
    steps = {save.step for save in saves if save.name in run.files} - {None}
    files = (file for name, file in run.files.items() if steps and is_rolling(name) and format_by_suffix(file))
    return [file for file in files if _recorded(file).step not in steps]


def run_of(
    path: str | os.PathLike[str], parts: Parts, component: str | None, mixed: bool = False
) -> tuple[Run, str | None]:
    """Returns the run, and the component to pick in each save. A component's own run is picked instead."""
    run = read_run(path, parts, mixed)
    own = run.folder.find_folder(component.strip("/")) if component else None
    if own and not run.is_one_save and own.name not in {save.name for save in run.saves if save.step is not None}:
        return read_run(own.path, _parts_of(own)), None
    return run, component


def in_one_order(saves: Iterable[RunEntry]) -> list[RunEntry]:
    """Orders the saves of runs that follow one another. Two whose steps interleave are different jobs."""
    placed = [
        replace(s, position=s.step or _recorded(folder_at(s.path)).step) if s.position is None else s for s in saves
    ]
    ordered = sorted(placed, key=lambda save: (save.position is None, save.position or 0))
    series = grouped((s for s in ordered if s.position is not None), lambda s: joined(s.path, "..", series_of(s.name)))
    for (name, own), (other, theirs) in pairwise(pair for pair in series.items() if len(pair[1]) > 1):
        if (theirs[0].position or 0) < (own[-1].position or 0):
            raise UsageError(f"the steps of {name} and {other} interleave, so they are two jobs; name the saves of one")
    return ordered


def saves_in(path: str) -> tuple[str, ...]:
    """Returns the saves that replacing a folder would delete. A model that was exported there is none."""
    with suppress(CkpttoolError):
        run = read_run(path)
        format = format_in(run.folder) if run.is_one_save and not is_trainers(run.folder) else None
        return () if format and format.is_export else tuple(save.path for save in run.saves)
    return ()


def saves_before(save: Located) -> tuple[str, ...]:
    """Returns the one or two saves of its series that lie beside it and came before it, the nearest first."""
    file, home = save.place.file, save.home
    file = file if file and is_numbered(file.name) else None  # `step_100/model.pt` goes by its folder
    if save.place.file and not file and len(home.files.keys() - {seal_name(save.place.file.name)}) > 1:
        return ()  # one file of a save was named
    name = (file or home).name
    if (own := step_number(name)) is None or not is_numbered(name) or len(home.places) > 1:
        return ()
    with suppress(StorageError):
        entries: Mapping[str, File | Folder] = home.files if file else home.parent.folders
        beside = {step_number(n) or 0: entry.path for n, entry in entries.items() if series_of(n) == series_of(name)}
        return tuple(beside[step] for step in sorted(beside, reverse=True) if step < own)[:2]
    return ()


def run_around(path: str) -> str | None:
    """Returns the run folder that a path is, or is a save of."""
    with suppress(CkpttoolError):
        if (run := read_run(path)).pointers or (run.saves and not run.is_one_save):
            return path
    with suppress(CkpttoolError):
        above = os.path.dirname(path) or os.curdir
        return above if is_numbered(os.path.basename(path)) or pointing_format(folder_at(above)) else None
    return None


def _ordered(
    entries: Iterable[File | Folder], pointed: set[str | None], several: Mapping[str, StepFiles]
) -> tuple[RunEntry, ...]:
    by_name = {entry.name: entry for entry in entries}
    counts = {name: _counts_of(entry, several.get(name)) for name, entry in by_name.items()}
    steps = {name: step for name, (_, step) in counts.items()}
    sizes = Counter(series_of(name) for name in by_name if name not in several or several[name].has_model)
    positions = _across_epochs(counts, by_name) or steps
    if None in steps.values() and len(sizes) == 1 and next(iter(sizes)).count("#") == 1:
        positions = {name: int(digits) for name in by_name if (digits := NUMBER.findall(name)[0]).isdecimal()}

    def order(save: RunEntry) -> tuple[object, ...]:
        numbers = [float(number) for number in NUMBER.findall(save.name)]
        epoch = counts[save.name][0] or 0  # a step that starts again in each epoch is the same at the end of each
        return save.position is None, save.position, save.name in pointed, sizes[series_of(save.name)], epoch, numbers

    trainer = any(map(is_trainers, by_name.values()))
    last = {name: trainer_files.STATE for name, entry in by_name.items() if trainer and has_trainer_name(entry)}
    saves = (RunEntry(e.path, steps[n], positions.get(n), last.get(n), _parts_of(e)) for n, e in by_name.items())
    ordered: list[RunEntry] = []
    before: dict[str, tuple[str, ...]] = {}
    for save in sorted(saves, key=order):
        earlier = before.get(series_of(save.name), ())
        ordered.append(
            replace(save, before=() if save.parts or save.position is None else earlier, files=several.get(save.name))
        )
        before[series_of(save.name)] = (save.path, *earlier[:1])
    return tuple(ordered)


def _recorded(entry: File | Folder) -> TrainingState:
    try:
        return read_save(locate(entry.path, _parts_of(entry)), ReadOptions(resolve=False)).main.checkpoint.state
    except CkpttoolError:
        return _UNREAD


def _counts_of(entry: File | Folder, files: StepFiles | None) -> tuple[int | None, int | None]:
    """Returns the epoch and the step. A save whose name has its step is not opened."""
    name = files.numbered if files else entry.name
    epoch, step = named_epoch(name), named_step(name)
    if step is not None:
        return epoch, step
    state = _recorded(entry)
    return own if type(own := state.other.get("epoch")) is int else epoch, state.step


def _across_epochs(
    counts: Mapping[str, tuple[int | None, int | None]], entries: Mapping[str, File | Folder]
) -> dict[str, int | None]:
    """Places the saves if a later epoch has a lower step. One of the two began again, and the optimizer tells which."""
    known = {name: (epoch, step) for name, (epoch, step) in counts.items() if epoch is not None and step is not None}
    if _steps_rise(sorted(known.values())):
        return {}
    states = {name: state for name in known if (state := _recorded(entries[name])) is not _UNREAD}
    if _steps_rise(sorted(known[name] for name in states)):  # only a torn save disagrees, and it gets no place
        return {name: step for name, (_, step) in counts.items() if name in states or name not in known}
    in_turn = [
        own for _, own in sorted((state.updates, known[name]) for name, state in states.items() if state.updates)
    ]
    if (by_epoch := in_turn == sorted(in_turn)) == _steps_rise(in_turn):
        return dict.fromkeys(counts)
    length = max(step for _, step in known.values()) + 1
    return {name: epoch * length + step for name, (epoch, step) in known.items()} if by_epoch else {}


def _steps_rise(counts: Iterable[tuple[int, int]]) -> bool:
    return all(earlier <= later for (_, earlier), (_, later) in pairwise(counts))

"""Finds the path that a restarted job must load: the run's newest good save, resharded if the job needs that.

Each save and set of options gets a folder in WORKDIR. It holds the save, as a link or resharded, and the pointer file
that the framework looks for. On many ranks all verify and reshard; rank 0 alone looks at WORKDIR, and tells the others.
"""

from __future__ import annotations

import errno
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

from typing_extensions import Unpack

from ckpttool import __version__
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.digests import digest
from ckpttool.core.errors import CkpttoolError, DamagedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.discovery.locate import Located, locate
from ckpttool.discovery.parts import part_paths
from ckpttool.discovery.runs.listing import Run, RunEntry, run_of
from ckpttool.discovery.runs.loadable import loads_as_it_is
from ckpttool.discovery.runs.pointers import pointing_format
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.distributed.nodes import wait_for
from ckpttool.engine.distributed.team import CURRENT, Team
from ckpttool.formats.base import Format
from ckpttool.operations.given_files import read_options
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike, Result, as_json
from ckpttool.operations.runs.latest import LatestReport, latest
from ckpttool.operations.runs.save_state import SaveReport, state_of
from ckpttool.operations.verify.save import verify
from ckpttool.operations.write.options import WriteOptions, request_of, shaping_options
from ckpttool.operations.write.pipeline import reshard
from ckpttool.storage.commit.staging import amend
from ckpttool.storage.files import File, Folder, ancestry, entry_at, folder_at, storage_errors
from ckpttool.storage.urls import is_url, joined, plain_path, real_path

RECORD = "ckpttool-prepared.json"
_NO_LINKS = (errno.EPERM, errno.ENOSYS, errno.EOPNOTSUPP)
_FILE_OPTIONS = ("like", "config", "family", "param_order")


@dataclass(frozen=True)
class PrepareReport(Result):
    run: str
    path: str | None = None
    """What the framework must be given. None if the run is empty."""
    save: str | None = None
    step: int | None = None
    action: Literal["unchanged", "resharded", "reused"] | None = None
    dry_run: bool = False
    passed_over: tuple[SaveReport, ...] = ()
    """Newest first."""
    launch: Mapping[str, Any] = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    """What the reshard assumed, and each part of the resume that it did not simply keep."""

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        return self.path is not None


@closing_files()
def prepare(
    run: PathLike, workdir: PathLike, *, component: str | None = None, **options: Unpack[WriteOptions]
) -> PrepareReport:
    """Makes a run's newest good resumable save ready for a job of the given topology. The run is never changed.

    The result is false only for a run without any save. Every error has exit code 2, since 1 tells a script to start
    afresh; so damage is no `DamagedError` here.
    """
    try:
        with (team := CURRENT.get()).together():
            return _prepare(team, plain_path(run), plain_path(workdir), component, options)
    except DamagedError as error:
        raise CkpttoolError(f"damaged: {error}") from error


def _prepare(team: Team, path: str, workdir: str, component: str | None, options: WriteOptions) -> PrepareReport:
    request, parts = request_of(options), part_paths(options.get("parts", ()))
    _ensure_outside(workdir, [path, *parts])
    run, inner = run_of(path, parts, component)
    run.require_understood()
    found = latest(path, resumable=True, component=component, parts=parts, **_checking(options, "param_order"))
    report = PrepareReport(
        found.run, None, found.path, found.step, None, bool(options.get("dry_run")), found.passed_over
    )
    report = replace(report, notes=found.warnings)
    team.agree("the newest good save", found.path and os.path.basename(found.path))
    if found.path is None:
        _require_empty(run, found)
        return report

    entry = next(save for save in run.saves if save.path == found.path)
    located = locate(entry.path, entry.parts, team, entry.beside)
    slot = _Slot.of(
        run, located, entry, found.step, workdir, team.told("origin", lambda: _origin(entry, inner, options))
    )
    writing: WriteOptions = {**options, "parts": entry.parts, "force": not is_url(workdir)}
    write = partial(reshard, entry.path, component=inner)
    save = read_save(located, read_options(False, options.get("param_order")), inner)
    planning: WriteOptions = {**writing, "dry_run": True}
    if not entry.parts and loads_as_it_is(save, request, lambda: write(f"{slot.save}.planned", **planning).resume):
        if slot.pointing is None:
            return replace(report, path=entry.path, action="unchanged")
        if team.told("the run's pointer", lambda: set(run.pointers.values()) == {entry.name} == {slot.name}):
            return replace(report, path=run.folder.path, action="unchanged")
        may_link = not (is_url(entry.path) or is_url(workdir))
        if may_link and (report.dry_run or team.told("the link", lambda: slot.link_to(entry.path))):
            return _published(replace(report, action="unchanged"), slot, run, team)

    if entry.beside:
        raise UsageError(f"{entry.path} is one of several files of its save; to reshard it, give each save a folder")
    record = team.told("an earlier result", slot.record)
    if record and not options.get("force") and verify(slot.save, previous=(), **_checking(options)):
        return _published(replace(report, action="reused", **_from_record(record, found.warnings)), slot, run, team)
    if not report.dry_run:
        team.told("the old link", slot.unlink)
    written = write(slot.save, **writing)
    changed = (f"{part.label} {o.fate.value}: {o.note}" for part, o in written.resume.items() if o.note)
    record = {"source": real_path(entry.path), "launch": as_json(written.launch)}
    record["notes"] = [*changed, *written.assumptions]
    if not report.dry_run:
        team.told("the record", lambda: slot.leave(record))
    return _published(replace(report, action="resharded", **_from_record(record, found.warnings)), slot, run, team)


def _checking(options: Mapping[str, Any], *more: str) -> dict[str, Any]:
    return {name: options[name] for name in ("device", "workers", "progress", *more) if name in options}


def _from_record(record: Mapping[str, Any], warnings: tuple[str, ...] = ()) -> dict[str, Any]:
    return {"launch": record["launch"], "notes": (*warnings, *record["notes"])}


def _ensure_outside(workdir: str, runs: list[str]) -> None:
    if not workdir:
        raise UsageError("the work folder is an empty path")
    for run in (run for run in runs if real_path(run) in ancestry(real_path(workdir))):
        raise UsageError(f"{workdir} is part of the run {run}, which is never changed; name a work folder outside it")


def _require_empty(run: Run, found: LatestReport) -> None:
    """A job must not start afresh over saves that someone could still mend."""
    if found.passed_over:
        reasons = [f"{save.path}: {save.state.value}: {save.reason}" for save in found.passed_over]
        advice = "mend these, or move them out of the run to go on without them"
        raise CkpttoolError("\n".join([*reasons, f"{found.run} has saves, and none to resume from; {advice}"]))
    if run.pointers:
        raise CkpttoolError(f"{found.run} has {some_of(run.pointers)} and no save; to start afresh, delete that file")


def _published(report: PrepareReport, slot: _Slot, run: Run, team: Team) -> PrepareReport:
    if not report.dry_run:
        # The job starts on these nodes next, and takes a pointer file that it does not see for a new run.
        for path in team.told("the pointer", lambda: slot.point(run)):
            wait_for(path)
    return replace(report, path=slot.folder if slot.pointing else slot.save)


def _origin(save: RunEntry, component: str | None, options: WriteOptions) -> str:
    """Returns a digest of all that a result is made from: the save's files, the options, and the files they name."""
    named = [state_of(RunEntry(path)) for path in _named_files(options)]
    shaping = shaping_options({**options, "settings": dict(sorted((options.get("settings") or {}).items()))})
    return digest(__version__, real_path(save.path), state_of(save), component, shaping, named)[:16]


def _named_files(options: Mapping[str, Any]) -> Iterator[str]:
    for name in _FILE_OPTIONS:
        if isinstance(given := options.get(name), str | os.PathLike):
            yield os.fspath(given)
        elif name == "family":
            yield from part_paths(given or ())


@dataclass(frozen=True)
class _Slot:
    """The folder in WORKDIR for one save and one set of options."""

    folder: str
    name: str
    """Of the save in it."""
    pointing: Format | None
    """The framework, if it must be given the folder around a save."""

    @staticmethod
    def of(run: Run, located: Located, save: RunEntry, step: int | None, workdir: str, origin: str) -> _Slot:
        name = os.path.basename(real_path(save.path)) if run.is_one_save else save.name
        # A save such as a Trainer's `checkpoint-N` has the framework's folder and its pointer inside.
        format = pointing_format(run.folder) or located.format
        pointed = None if located.place.run else format.pointed_name(name, step or 0)
        name, pointing = (pointed, format) if pointed else (name, None)
        return _Slot(joined(workdir, f"{name}-{origin}"), name, pointing)

    @property
    def save(self) -> str:
        return joined(self.folder, self.name)

    def record(self) -> dict[str, Any] | None:
        """Returns the record of an earlier reshard, if nothing has touched its files since."""
        self._require_own()
        file = entry_at(joined(self.folder, RECORD))
        with suppress(ValueError, LookupError, TypeError):
            if isinstance(file, File) and (found := json.loads(read_bytes(file)))["files"] == self._state():
                return _from_record(found)
        return None

    def leave(self, record: Mapping[str, Any]) -> None:
        amend(joined(self.folder, RECORD), json.dumps({**record, "files": self._state()}, indent=2).encode())

    def link_to(self, save: str) -> bool:
        """Links to the save. Returns False where there are no links, as on a mounted bucket."""
        self._require_own()
        if os.path.realpath(self.save) == os.path.realpath(save):
            return True
        self.unlink()
        with storage_errors("create", self.save):
            os.makedirs(self.folder, exist_ok=True)
            try:
                os.symlink(os.path.realpath(save), self.save)
            except OSError as error:
                if error.errno not in (errno.EEXIST, *_NO_LINKS):
                    raise
                return False
        return True

    def unlink(self) -> None:
        """Removes an earlier link, since a write would follow it into the run."""
        if not is_url(self.save) and os.path.islink(self.save):
            with storage_errors("remove", self.save):
                os.unlink(self.save)

    def point(self, run: Run) -> list[str]:
        """Writes the pointer files. Returns the paths that the job will look for."""
        contents = self.pointing.pointer_contents(run.folder, folder_at(self.save)) if self.pointing else {}
        wanted = {joined(self.folder, name): content for name, content in contents.items() if content is not None}
        for path, content in wanted.items():
            if not (isinstance(old := entry_at(path), File) and read_bytes(old) == content):
                amend(path, content)
        return [self.save, *wanted]

    def _state(self) -> str:
        return state_of(RunEntry(self.save))

    def _require_own(self) -> None:
        """Pointing back at our save would silently undo the steps of a job that saves where it loads."""
        found = entry_at(self.folder)
        folders = found.folders if isinstance(found, Folder) else ()
        if others := [name for name in folders if name != self.name and not name.startswith(".")]:
            raise UsageError(
                f"{self.folder} also holds {some_of(others)}; move any save there into the run, and make the job "
                "save into the run"
            )

"""Mends a save in place. Every file is proved to be the original before any is replaced."""

from __future__ import annotations

import os
import statistics
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from functools import partial

from ckpttool.containers.seal import SEAL
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import DamagedError, NotACheckpointError, StorageError, UsageError
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.discovery.locate import Parts, locate
from ckpttool.discovery.parts import in_parts, part_paths
from ckpttool.discovery.runs.pointers import MARKERS
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.engine.distributed.team import ALONE
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.workers import Progress, Workers
from ckpttool.engine.write import digests_of, write_files
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.opening import closing_files
from ckpttool.operations.repair.drafts import Draft
from ckpttool.operations.repair.evidence import Home
from ckpttool.operations.repair.nodes import Nodes, is_vacant, lost_pointers, vacant_in
from ckpttool.operations.repair.parity import parity_files, protected_name, renew
from ckpttool.operations.repair.plan import Mending
from ckpttool.operations.results import PathLike, Result
from ckpttool.operations.verify.save import verify
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.staging import amend, replacing, tidy
from ckpttool.storage.files import File, Folder, entry_at, folder_of, storage_errors
from ckpttool.storage.urls import is_url, plain_path


@dataclass(frozen=True)
class RepairedFile:
    path: str
    bytes: int
    sources: tuple[str, ...]
    proved_by: str


@dataclass(frozen=True)
class RepairReport(Result):
    path: str
    damage: tuple[Finding, ...]
    """The failures of the save as it was, lost logs and the like that can come back, and its parity's faults."""
    files: tuple[RepairedFile, ...]
    """Those that can be mended. None is, unless all can."""
    beyond_repair: tuple[Finding, ...]
    repaired: bool
    parity_written: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    _derived = ("ok", "repairable")

    @property
    def repairable(self) -> bool:
        return bool(self.damage) and not self.beyond_repair

    @property
    def ok(self) -> bool:
        """Says whether the save is sound, or can be made so."""
        return not self.beyond_repair


@closing_files()
def repair(
    path: PathLike,
    *,
    copies: PathLike | Iterable[PathLike] = (),
    yes: bool = False,
    parts: Parts = (),
    param_order: ParamOrder = None,
    workers: int | None = None,
    progress: Progress | None = None,
) -> RepairReport:
    """Works out a repair from the save's own redundancy, `copies` of it, and its parity. `yes` carries it out."""
    given, copies = part_paths(parts), part_paths(copies)
    parts = tuple(part for part in given if not is_vacant(part, plain_path(path)))
    pool = Workers.within(None, workers, progress, paths=[path, *copies])
    home = home_of(plain_path(path), parts)
    vacant = [*(part for part in given if part not in parts), *vacant_in(home.run, home.folder.path)]
    shown = home.folder.path_of(home.only) if home.only else home.folder.path
    found = findings_of(path, parts, param_order, workers, progress)
    if home.only and (several := _blamed_files(plain_path(path), parts, found)):
        each = partial(repair, param_order=param_order, workers=workers, progress=progress)
        return _file_by_file(shown, several, found, copies, yes, each)
    mending = Mending(home, [_copy_of(home, copy) for copy in copies], read_options(True, param_order), pool)
    failures, of_parity = tuple(f for f in found if f.failed), tuple(f for f in found if f.code is Code.PARITY_DAMAGED)
    left, drafts = tuple(mending.run(found)), mending.drafts
    left = left or (() if drafts else failures)  # it shows only against the run, as a stale file does
    brought_back = [f for f in found if f.code is Code.SEAL_CONFIG_EDITED and home.paths_of([f]) & drafts.keys()]
    renewed: Sequence[str] = ()
    pointers = lost_pointers(home.folder, vacant, drafts.keys() - home.files.keys())
    if yes and not left:
        _replace(home, vacant, drafts, pool)
        for target, copy in pointers.items():
            amend(target, read_bytes(copy))
        for file in home.files.values():
            tidy(file.path)
        if of_parity:
            home = home_of(plain_path(path), tuple(filter(entry_at, given)))
            renewed = renew(home.folder, home.seal_name, pool)
    files = (
        RepairedFile(d.file.path, d.file.size, tuple(d.origins), d.proved_by) for d in drafts.values() if not d.unmet
    )
    copied = (RepairedFile(to, copy.size, (copy.path,), "the other nodes' copies") for to, copy in pointers.items())
    unmet = [f"nothing brings back {path}, which is no part of the checkpoint" for path in mending.still_lost]
    if edited := home.paths_of(f for f in found if f.code is Code.SEAL_CONFIG_EDITED) & home.files.keys() - set(drafts):
        unmet.append(f"{some_of(sorted(edited))}: changed, and taken for edited; move one away to get the sealed one")
    repaired, notes = bool(yes and not left and (drafts or renewed)), (mending.notes if left else unmet)
    damage = (*failures, *brought_back, *of_parity)
    return RepairReport(shown, damage, (*files, *copied), left, repaired, tuple(renewed), tuple(dict.fromkeys(notes)))


def _blamed_files(path: str, parts: Parts, found: Sequence[Finding]) -> dict[str, bool]:
    """Tells which are damaged of a save's several files. It is empty if none but the model's is."""
    try:
        located = locate(path, parts)
    except (DamagedError, NotACheckpointError):
        return {}
    named = {_blamed(finding) for finding in found if finding.failed or finding.code is Code.PARITY_DAMAGED}
    beside = {file.path: file.path in named for file in located.beside}
    return {located.path: located.path in named, **beside} if any(beside.values()) else {}


def _blamed(finding: Finding) -> str | None:
    """Returns the file that a finding names, or the one whose seal or parity that is."""
    return finding.file and (protected_name(finding.file) or finding.file.removesuffix(f".{SEAL}"))


def _file_by_file(
    shown: str,
    files: Mapping[str, bool],
    found: Sequence[Finding],
    copies: Sequence[str],
    yes: bool,
    each: Callable[..., RepairReport],
) -> RepairReport:
    """Mends a save that has no folder. Each file has its own seal and parity, and a copy of one is none of another."""

    def mend(path: str, yes: bool) -> RepairReport:
        others = {os.path.basename(other) for other in files if other != path}
        return each(path, copies=[copy for copy in copies if os.path.basename(copy) not in others], yes=yes)

    damaged = [path for path, is_blamed in files.items() if is_blamed]
    reports = [mend(path, False) for path in damaged]
    # A file may be sound alone and disagree with the others, and a scheduler's is proved only beside a sound model.
    mendable = {path for path, report in zip(damaged, reports, strict=True) if report.repairable}
    left = tuple(finding for finding in found if finding.failed and _blamed(finding) not in mendable)
    if yes and not left:
        reports = [mend(path, True) for path in damaged]
    notes = [note for report in reports for note in report.notes]
    notes += (f"{path} can be mended if it is named alone" for path in damaged if left and path in mendable)
    return RepairReport(
        shown,
        tuple(finding for finding in found if finding.failed or finding.code is Code.PARITY_DAMAGED),
        tuple(file for report in reports for file in report.files),
        left or tuple(finding for report in reports for finding in report.beyond_repair),
        any(report.repaired for report in reports),
        tuple(path for report in reports for path in report.parity_written),
        tuple(dict.fromkeys(notes)),
    )


def findings_of(
    path: PathLike, parts: Parts, param_order: ParamOrder, workers: int | None, progress: Progress | None
) -> tuple[Finding, ...]:
    try:
        return verify(path, parts=parts, param_order=param_order, workers=workers, progress=progress).findings
    except NotACheckpointError as error:  # it is sealed, and has lost all that it is known by
        return (Finding(Code.FILE_MISSING, str(error)),)


def home_of(path: str, parts: tuple[str, ...] = ()) -> Home:
    try:
        located = locate(path, parts)
    except DamagedError as error:
        if SEAL in (folder := in_parts([path, *parts], ALONE)[0]).files:  # a Trainer's pointer is a part of its save
            return Home(folder)
        if any(finding.code is Code.COMPONENT_MISSING for finding in error.findings):
            raise UsageError(f"{error}; name the lost file, or let `latest --repair` bring it back") from error
        raise UsageError(
            f"{error}; name the save's own folder, or let `latest --set-pointer` mend the pointer"
        ) from error
    except NotACheckpointError:
        if isinstance(seal := entry_at(f"{path}.{SEAL}"), File):
            return Home(folder_of(seal), os.path.basename(path))
        above, name = os.path.split(path)
        around = entry_at(above or os.curdir)
        if name and isinstance(around, Folder) and name in map(protected_name, around.files):  # its seal is lost too
            return Home(around, name)
        folder, file = in_parts([path, *parts], ALONE)
        if file or not any(name.endswith(OUR_FILES) for name in folder.files):
            raise
        # A folder around one file has that file's seal, and none of its own.
        alone = [name.removesuffix(f".{SEAL}") for name in folder.files if name.endswith(f".{SEAL}")]
        return Home(folder, alone[0] if len(alone) == 1 and SEAL not in folder.files else None)
    file, home = located.place.file, located.home
    only = file.name if file and SEAL not in home.files else None
    return Home(home, only) if home is located.place.run else Home(home, only, located.place.run, located.place.pointer)


def _copy_of(home: Home, path: str) -> Home:
    """Finds the same save in `path`. In a run that is the one of the same name, whichever its pointer names."""
    if (entry := entry_at(path)) is None:
        raise UsageError(f"--from {path}: no such file or folder")
    if isinstance(entry, File):
        return Home(folder_of(entry), entry.name)
    if home.only or home.folder.name in entry.folders:
        return Home(entry, home.only) if home.only else Home(entry.folders[home.folder.name])
    with suppress(NotACheckpointError, UsageError):
        return home_of(plain_path(path))
    return Home(entry)  # it may hold only the files that are wanted


def _replace(home: Home, vacant: Sequence[str], drafts: Mapping[str, Draft], workers: Workers) -> None:
    """Writes all files before the first is renamed, since one may be made from another. Markers are renamed last."""
    present, gatherer = home.files, Gatherer(summing=False)
    nodes, others = Nodes(home.folder, vacant), list(present.values()) or parity_files(home.folder, home.seal_name)
    with ExitStack() as stack:
        for path, draft in sorted(drafts.items(), key=lambda item: item[1].file.name not in MARKERS):
            target = draft.file.path if path in present else nodes.place_for(path)
            staging, output = stack.enter_context(replacing(target)), [OutputFile.copy("", draft.file)]
            written = write_files(output, staging, gatherer, workers)[""].digests
            # What was proved has been read from a doubtful disk, so what was written must be proved too.
            if written != digests_of(output, gatherer, workers)[""] or not draft.is_proved():
                raise StorageError(
                    f"{target} reads differently each time; copy the save to another disk, and repair that"
                )
            if not (is_url(target) or staging.in_place):
                with storage_errors("write", target):
                    _dress(staging.output, present.get(path), others, draft.file.name in MARKERS)


def _dress(path: str, old: File | None, others: Iterable[File], is_marker: bool) -> None:
    """Gives a file the mode and the time of its save, since a newer one would pass for a sign of a mixed save."""
    own = [file for file in others if not file.name.endswith(OUR_FILES)] or list(others)
    times = [file.modified_ns for file in own]
    time = max(times) if is_marker else statistics.median_low(times)
    disk.take_mode_and_time(path, os.stat((old or own[0]).path), time)

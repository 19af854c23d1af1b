"""Verifies one save of a run that may still be going. No outcome is an exception: each is a state."""

from __future__ import annotations

import time
from collections.abc import Mapping
from dataclasses import dataclass, replace
from enum import Enum
from typing import TypedDict

from ckpttool.core.digests import digest
from ckpttool.core.errors import CkpttoolError, StorageError
from ckpttool.core.findings import Check, Code, Finding, some_of
from ckpttool.core.state import Part
from ckpttool.discovery.recognition import holds_a_save
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.discovery.saves.file_kinds import NO_STATE_FOLDERS, FileKind, kind_of
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.engine.checksums.digests import XXH3
from ckpttool.engine.workers import Progress, Workers
from ckpttool.operations.given_files import ParamOrder, read_options
from ckpttool.operations.results import Result
from ckpttool.operations.verify.save import VerifyReport, verify
from ckpttool.operations.verify.sealing import check_seal_options
from ckpttool.storage.files import DeniedError, File, dangling_link, entry_at, folder_at
from ckpttool.storage.parts import merged_folder
from ckpttool.storage.urls import is_url, joined

SETTLE = 60.0
"""Seconds without a write after which an incomplete save counts as abandoned."""
_NO_TENSORS = (FileKind.DOCUMENT, FileKind.NO_STATE, FileKind.LEFTOVER)
_MENDED_BY_WRITING = (Check.FILES, Check.FORMAT, Check.COVERAGE, Check.RESUME)

Stamp = Mapping[str, File]
"""A save's files by relative path. Two stamps are equal if nothing was written between them."""


class SaveState(str, Enum):
    GOOD = "good"
    DAMAGED = "damaged"
    NOT_RESUMABLE = "not resumable"
    UNHEALTHY = "unhealthy"
    WRITING = "being written"
    NOT_CHECKED = "not checked"


@dataclass(frozen=True)
class SaveReport(Result):
    path: str
    step: int | None
    state: SaveState
    reason: str
    """Why it is not good, in one line."""
    bytes: int
    modified: float | None
    """When its newest file other than a log was written, in seconds since 1970."""
    findings: tuple[Finding, ...] = ()
    verified: VerifyReport | None = None
    denied: bool = False
    """It was not checked for want of a permission."""

    _derived = ("ok",)

    @property
    def ok(self) -> bool:
        return self.state is SaveState.GOOD

    @property
    def failed(self) -> bool:
        return self.state in (SaveState.DAMAGED, SaveState.NOT_RESUMABLE, SaveState.UNHEALTHY)

    @property
    def exit_code(self) -> int:
        return 0 if self.ok else 1 if self.failed else 2

    @property
    def parts(self) -> frozenset[Part]:
        """Returns the parts of a resume that it is known to have."""
        resume = self.verified.resume if self.verified is not None else None
        return frozenset(part for part, there in (resume or {}).items() if there)

    @property
    def may_be_unfinished(self) -> bool:
        """Says whether further writes could make it good. They cannot mend a NaN or a failed checksum."""
        failures = [finding for finding in self.findings if finding.failed]
        return not self.ok and (not failures or any(f.code.check in _MENDED_BY_WRITING for f in failures))


class CheckOptions(TypedDict, total=False):
    """The fields of `Checking`, as the keywords of a public function."""

    quick: bool
    resumable: bool
    seal: bool
    hash: str
    parity: int | None
    ranks_per_node: int | None
    component: str | None
    param_order: ParamOrder
    device: str
    workers: int | None
    progress: Progress | None


@dataclass(frozen=True)
class Checking:
    """The options of `verify`. A bad one is refused here, so that it is not blamed on each save."""

    quick: bool = False
    resumable: bool = False
    seal: bool = False
    hash: str = XXH3
    param_order: ParamOrder = None
    device: str = "auto"
    workers: int | None = None
    progress: Progress | None = None
    component: str | None = None
    parity: int | None = None
    ranks_per_node: int | None = None

    def __post_init__(self) -> None:
        check_seal_options(self.seal, self.quick, self.hash, self.parity, self.ranks_per_node, self.component)
        read_options(False, self.param_order)
        Workers.within(None, self.workers, None, self.device)


def stamp_of(save: RunEntry) -> Stamp | None:
    """Lists the files that show whether a save is being written. Returns None if it is gone or cannot be listed."""
    try:
        stamp = listed_stamp(save)
        return but_logs(stamp) or stamp  # a folder with nothing but a growing log is a save that is still to come
    except StorageError:
        return None


def listed_stamp(save: RunEntry) -> Stamp | None:
    """Lists a save's files but for our own, such as a seal. Returns None if it is gone."""
    entry = entry_at(save.path)
    if entry is None:
        return None
    if isinstance(entry, File):
        return {file.name: file for file in (entry, *map(entry_at, save.beside)) if isinstance(file, File)}
    files = merged_folder([entry, *map(folder_at, save.parts)]).walk()
    return {relative: file for relative, file in files if not relative.endswith(OUR_FILES)}


def state_of(save: RunEntry) -> str:
    """Digests a save's listing. Each inode's time shows a save that was replaced by a like copy."""
    files = (listed_stamp(save) or {}).items()
    return digest(sorted((path, f.size, f.stamp, f.changed_ns) for path, f in files))


def last_write(stamp: Stamp | None) -> float | None:
    return max(file.modified_ns for file in stamp.values()) / 1e9 if stamp else None


def examine(save: RunEntry, checking: Checking) -> SaveReport:
    report = SaveReport(save.path, save.step, SaveState.NOT_CHECKED, "", 0, None)
    try:
        before = listed_stamp(save)
        report = replace(
            report, bytes=sum(file.size for file in (before or {}).values()), modified=last_write(but_logs(before))
        )
        checked = _checked(report, save, before, checking)
        return checked if but_logs(listed_stamp(save)) == but_logs(before) else still_being_written(checked)
    except StorageError as error:
        return _not_checked(report, error)


def but_logs(stamp: Stamp | None) -> Stamp | None:
    """Leaves out what a job may go on writing long after the save is done."""
    return stamp and {p: f for p, f in stamp.items() if not f.is_log and NO_STATE_FOLDERS.isdisjoint(p.split("/"))}


def _checked(report: SaveReport, save: RunEntry, stamp: Stamp | None, checking: Checking) -> SaveReport:
    if stamp is None and not is_url(save.path) and (link := dangling_link(save.path)):
        return _not_checked(report, StorageError(f"it {link}"))
    if unfinished := _unfinished(save, stamp):
        return _judged(report, (unfinished,))
    try:
        verified = verify(save.path, parts=save.parts, beside=save.beside, previous=save.before, **vars(checking))
    except CkpttoolError as error:
        return _not_checked(report, error)
    failures = [finding for finding in verified.findings if finding.failed]
    if failures and all(f.code is Code.FILE_MISSING and f.file and dangling_link(f.file) for f in failures):
        return _not_checked(report, StorageError(str(failures[0])))  # as when a tier is not mounted
    step = verified.step if save.step is None else save.step
    return _judged(replace(report, step=step, verified=verified), verified.findings)


def _not_checked(report: SaveReport, error: CkpttoolError) -> SaveReport:
    return replace(report, reason=" ".join(str(error).split("\n")), denied=isinstance(error, DeniedError))


def still_being_written(report: SaveReport) -> SaveReport:
    """Drops a report's findings, which mean nothing in files that are changing."""
    return replace(report, state=SaveState.WRITING, reason="its files are changing", findings=(), verified=None)


def with_recency(report: SaveReport) -> SaveReport:
    """Adds the age of a fresh, incomplete save: one look cannot tell a paused writer from a dead one."""
    age = SETTLE if report.modified is None else time.time() - report.modified
    if report.state is SaveState.DAMAGED and report.may_be_unfinished and age < SETTLE:
        return replace(report, reason=f"{report.reason}; written {max(age, 0):.0f} s ago, so perhaps not finished")
    return report


def _unfinished(save: RunEntry, stamp: Stamp | None) -> Finding | None:
    if save.files and save.files.lacks:
        return next(save.files.faults())
    if stamp == {}:
        return Finding(Code.SAVE_INCOMPLETE, "holds no files")
    if (
        stamp
        and all(kind_of(file) in _NO_TENSORS for file in stamp.values())
        and not holds_a_save(folder_at(save.path))
    ):
        return Finding(Code.SAVE_INCOMPLETE, f"holds only {some_of(stamp)}")
    if stamp and save.last_file and save.last_file not in stamp:
        message = "is missing, and the Trainer cannot resume without it"
        return Finding(Code.SAVE_INCOMPLETE, message, joined(save.path, save.last_file))
    return None


def _judged(report: SaveReport, findings: tuple[Finding, ...]) -> SaveReport:
    failures = [finding for finding in findings if finding.failed]
    if not failures:
        return replace(report, state=SaveState.GOOD, findings=findings)
    damage = [finding for finding in failures if finding.code.check is not Check.RESUME]
    first, *rest = damage or failures
    reason = f"{str(first).replace(joined(report.path) + '/', '')} [{first.code.value}]"
    reason += f", and {len(rest)} more" * bool(rest)
    state = SaveState.DAMAGED if damage else SaveState.NOT_RESUMABLE
    return replace(report, state=state, reason=reason, findings=findings)

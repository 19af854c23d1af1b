"""Looks after each save of a running job, in processes that share no GIL, GPU or process group with it."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import partial
from itertools import dropwhile
from types import ModuleType
from typing import TypeVar

from ckpttool.containers.seal import SEAL, seal_name
from ckpttool.core.durations import Duration, seconds
from ckpttool.core.errors import CkpttoolError, DamagedError, StorageError, UsageError
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.discovery.locate import locate
from ckpttool.discovery.runs.listing import read_run
from ckpttool.discovery.runs.names import is_rolling, series_of
from ckpttool.discovery.runs.pointers import POINTER_FILES
from ckpttool.discovery.saves.pruned import OUR_FILES
from ckpttool.operations.diagnose.history import Health
from ckpttool.operations.results import PathLike
from ckpttool.operations.runs.latest import latest
from ckpttool.operations.verify.background import BackgroundResult, run_command
from ckpttool.storage.commit.staging import remove_file
from ckpttool.storage.files import File, Folder, entry_at
from ckpttool.storage.urls import is_url

T = TypeVar("T")
_Found = tuple[str | None, int | None]
_NONE: _Found = None, None
_FAILED, _NOT_CHECKED = 1, 2


@dataclass
class CheckpointGuard:
    """Verifies and seals each save, and prunes only after a good verdict. Every rank makes one, and calls it alike."""

    run: PathLike
    _: KW_ONLY
    keep: int | None = None
    """How many good saves stay. None prunes nothing."""
    keep_every: int | None = None
    parity: int | None = None
    diagnose: bool = False
    resumable: bool = False
    """A save must have the step, the scheduler and the optimizer's state."""
    stop_on_failure: bool = False
    on_failure: Callable[[BackgroundResult], object] | None = None
    """It is called on rank 0, from another thread."""
    logger: logging.Logger = field(default_factory=lambda: logging.getLogger("ckpttool"))
    workers: int = 2

    def __post_init__(self) -> None:
        if any(count is not None and count < 1 for count in (self.keep, self.keep_every, self.parity)):
            raise UsageError("keep, keep_every and parity must be at least 1")
        self._run = _absolute(self.run)
        self._in_turn = ThreadPoolExecutor(1, "ckpttool-guard")
        self._checks: list[Future[BackgroundResult]] = []
        self._pruned: set[str] = set()
        self._found: _Found | None = None

    def resume_path(self) -> str | None:
        """Returns the newest good save, or None for a first start. A run whose saves are all bad raises.

        The framework's pointer file is set to it, since some load nothing else.
        """
        return self._resume_from()[0]

    def resume_step(self) -> int | None:
        """Returns the step of that save, for a framework that is told a step, as torchtitan is."""
        return self._resume_from()[1]

    def saved(self, path: PathLike, wait: Duration = 0) -> None:
        """Starts the check, and returns at once. `wait` gives an asynchronous save time to finish."""
        self._found = None
        if group := _group():
            group.barrier()
        if _rank() == 0:
            self._checks.append(
                self._in_turn.submit(self._look_after, _absolute(path), seconds(wait, "wait", bare=True))
            )

    def should_stop(self) -> bool:
        """Gives every rank the same answer, without waiting for a check that is under way."""
        has_failed = any(check.done() and check.result().exit_code == _FAILED for check in self._checks)
        return self.stop_on_failure and _from_first_rank(has_failed)

    def wait(self) -> list[BackgroundResult]:
        """Returns the verdicts on all saves so far. Only rank 0 has any."""
        return [check.result() for check in self._checks]

    def _resume_from(self) -> _Found:
        if self._found is None:
            found: _Found | Exception
            try:
                found = self._latest() if _rank() == 0 else _NONE
            except Exception as error:  # the other ranks are waiting
                found = error
            if isinstance(found := _from_first_rank(found), Exception):
                raise found
            self._found = found
        return self._found

    def _latest(self) -> _Found:
        if not isinstance(folder := entry_at(self._run), Folder) or not (folder.files or folder.folders):
            return _NONE
        search = partial(latest, self._run, resumable=self.resumable, healthy=self.diagnose, repair=bool(self.parity))
        has_pointer = any(name in folder.files for name in POINTER_FILES)
        report = search(set_pointer=has_pointer)
        if report.path and not has_pointer and _is_found_by_pointer(report.path):
            report = search(set_pointer=True)  # the job died before its first one, and would start from scratch
        for save in report.passed_over:
            self.logger.warning("passed over %s: %s", save.path, save.reason)
        for warning in report.warnings:
            self.logger.warning("%s", warning)
        if report.exit_code == _NOT_CHECKED:
            save = next(save for save in reversed(report.passed_over) if save.exit_code == _NOT_CHECKED)
            raise StorageError(f"{save.path} may be good, and could not be checked: {save.reason}")
        if report.path is None and report.passed_over:
            raise DamagedError(
                Finding(Code.SAVE_INCOMPLETE, "has saves, and none is good; move them away to start anew", self._run)
            )
        return report.path, report.step

    def _look_after(self, path: str, wait: float) -> BackgroundResult:
        if path in self._pruned and not entry_at(path):  # checks lag behind the saves, and prune has verified it
            return BackgroundResult(path, 0, "", {})
        with suppress(StorageError):  # the check will meet the same error, and report it
            _remove_earlier_seal(path)
        common = [f"--workers={self.workers}", *["--resumable"] * self.resumable, "--device=cpu"]
        parity = [f"--parity={self.parity}"] * bool(self.parity)
        result = run_command(["verify", "--seal", f"--wait={wait:f}", *parity, *common], path)
        if result and self.diagnose:
            result = _diagnosed(result, run_command(["diagnose", f"--workers={self.workers}"], self._run))
        if result:
            self.logger.info("%s is good, and sealed", path)
            if self.keep:
                self._prune(path, common)
        elif result.exit_code == _FAILED:
            self.logger.error("%s is not good: %s", path, result.reason)
            self._call_back(result)
        else:
            self.logger.error("%s could not be checked, so nothing is pruned: %s", path, result.reason)
        return result

    def _call_back(self, result: BackgroundResult) -> None:
        try:
            if self.on_failure:
                self.on_failure(result)
        except Exception:  # raised on rank 0 alone, it would leave the others waiting
            self.logger.exception("on_failure failed")

    def _prune(self, path: str, options: list[str]) -> None:
        rules = [f"--keep={self.keep}", *[f"--keep-every={self.keep_every}"] * bool(self.keep_every)]
        command = ["prune", *rules, *["--healthy"] * self.diagnose, *options]
        # After a rollback, the abandoned saves would count as the newest, and the job's own would go. Torn ones do not.
        if ahead := _left_ahead(self._run, path):
            planned = run_command(command, self._run).report.get("saves", ())
            if ahead := ahead - {os.path.basename(save["path"]) for save in planned if save["action"] == "leave"}:
                message = "nothing is pruned: %s is newer than %s, with higher steps; move abandoned saves away"
                self.logger.warning(message, path, some_of(sorted(ahead)))
                return
        if not (pruned := run_command([*command, "--yes"], self._run)):
            self.logger.warning("pruning stopped: %s", pruned.reason)
        self._pruned |= {save["path"] for save in pruned.report.get("saves", ()) if save["action"] == "remove"}


def _is_found_by_pointer(save: str) -> bool:
    located = locate(save)
    return not located.place.run and located.format.can_point_at(os.path.basename(save))


def _left_ahead(run: str, path: str) -> set[str]:
    """Names the saves of its series that are ordered after this one, and were written before it."""
    name = os.path.basename(path)
    with suppress(CkpttoolError):  # prune will meet the same error, and report it
        series = (save for save in read_run(run).saves if series_of(save.name) == series_of(name))
        later = list(dropwhile(lambda save: save.name != name, series))[1:]
        return {save.name for save in later if 0 < _written_at(save.path) < _written_at(path)}
    return set()


def _written_at(save: str) -> int:
    if isinstance(entry := entry_at(save), Folder):
        return max((file.modified_ns for name, file in entry.walk() if not name.endswith(OUR_FILES)), default=0)
    return entry.modified_ns if entry else 0


def _remove_earlier_seal(save: str) -> None:
    """A job that goes over the same steps again may save the same large files, and then the old seal would apply."""
    entry = entry_at(save)
    seal = entry.files.get(SEAL) if isinstance(entry, Folder) else entry_at(seal_name(save))
    if isinstance(seal, File) and _written_at(save) > seal.modified_ns:
        remove_file(seal.path)


def _diagnosed(verified: BackgroundResult, diagnosis: BackgroundResult) -> BackgroundResult:
    """Only this save's health counts. The run may also hold an old torn save, or one that is being written."""
    name = os.path.basename(verified.path)
    own = next((save for save in diagnosis.report.get("saves", ()) if os.path.basename(save["path"]) == name), None)
    # `last.ckpt` is not listed while it repeats a numbered save, which gets a verdict of its own.
    is_copy = not own and is_rolling(name) and "saves" in diagnosis.report
    if is_copy or (own and own["health"] == Health.HEALTHY):
        return verified
    has_failed = own and own["health"] in (Health.UNHEALTHY, Health.TAINTED, Health.DAMAGED)
    reason = own["reason"] if own else diagnosis.reason or "it is no save of the run"
    return replace(diagnosis, path=verified.path, exit_code=_FAILED if has_failed else _NOT_CHECKED, reason=reason)


def _absolute(path: PathLike) -> str:
    return os.fspath(path) if is_url(os.fspath(path)) else os.path.abspath(path)


def _group() -> ModuleType | None:
    """Returns `torch.distributed` if the job uses it."""
    module = sys.modules.get("torch.distributed")
    return module if module and module.is_available() and module.is_initialized() else None


def _rank() -> int:
    return int(group.get_rank()) if (group := _group()) else 0


def _from_first_rank(value: T) -> T:
    held = [value]
    if group := _group():
        group.broadcast_object_list(held, 0)
    return held[0]

"""Looks after each save of a running job, in processes that share no GIL, GPU or process group with it."""

from __future__ import annotations

import logging
import os
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import KW_ONLY, dataclass, field, replace
from types import ModuleType
from typing import TypeVar

from ckpttool.core.durations import Duration, seconds
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.discovery.runs.pointers import POINTER_FILES
from ckpttool.operations.results import PathLike
from ckpttool.operations.runs.latest import latest
from ckpttool.operations.verify.background import BackgroundResult, run_command
from ckpttool.storage.files import Folder, entry_at
from ckpttool.storage.urls import is_url

T = TypeVar("T")
_Found = tuple[str | None, int | None]
_NONE: _Found = None, None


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
        has_failed = any(check.done() and not check.result() for check in self._checks)
        return self.stop_on_failure and _from_first_rank(has_failed)

    def wait(self) -> list[BackgroundResult]:
        """Returns the verdicts on all saves so far. Only rank 0 has any."""
        return [check.result() for check in self._checks]

    def _resume_from(self) -> _Found:
        if self._found is None:
            if isinstance(found := _from_first_rank(self._latest() if _rank() == 0 else _NONE), Exception):
                raise found
            self._found = found
        return self._found

    def _latest(self) -> _Found | Exception:
        try:
            if not isinstance(folder := entry_at(self._run), Folder) or not (folder.files or folder.folders):
                return _NONE
            has_pointer, mends = any(name in folder.files for name in POINTER_FILES), bool(self.parity)
            report = latest(
                self._run, resumable=self.resumable, healthy=self.diagnose, repair=mends, set_pointer=has_pointer
            )
        except Exception as error:  # the other ranks are waiting
            return error
        for save in report.passed_over:
            self.logger.warning("passed over %s: %s", save.path, save.reason)
        if report.path is None and report.passed_over:
            return DamagedError(
                Finding(Code.SAVE_INCOMPLETE, "has saves, and none is good; move them away to start anew", self._run)
            )
        return report.path, report.step

    def _look_after(self, path: str, wait: float) -> BackgroundResult:
        if path in self._pruned and not entry_at(path):  # checks lag behind the saves, and prune has verified it
            return BackgroundResult(path, 0, "", {})
        common = [f"--workers={self.workers}", *["--resumable"] * self.resumable, "--device=cpu"]
        parity = [f"--parity={self.parity}"] * bool(self.parity)
        result = run_command(["verify", "--seal", f"--wait={wait:f}", *parity, *common], path)
        if result and self.diagnose and not (health := run_command(["diagnose", common[0]], self._run)):
            messages = [finding["message"] for finding in health.report.get("findings", ())]
            result = replace(health, path=path, reason=health.reason or "; ".join(messages[:3]))
        if not result:
            self.logger.error("%s is not good: %s", path, result.reason)
            if self.on_failure:
                self.on_failure(result)
            return result
        self.logger.info("%s is good, and sealed", path)
        if self.keep:
            self._prune(common)
        return result

    def _prune(self, options: list[str]) -> None:
        rules = [f"--keep={self.keep}", *[f"--keep-every={self.keep_every}"] * bool(self.keep_every)]
        if not (pruned := run_command(["prune", "--yes", *rules, *["--healthy"] * self.diagnose, *options], self._run)):
            self.logger.warning("pruning stopped: %s", pruned.reason)
        self._pruned |= {save["path"] for save in pruned.report.get("saves", ()) if save["action"] == "remove"}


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

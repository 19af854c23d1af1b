"""Verifies each save of a running job once, when it has come to rest."""

from __future__ import annotations

import logging
import os
import shlex
import shutil
import subprocess
import threading
import time
from collections.abc import Generator, Iterator, Sequence
from dataclasses import dataclass, replace

from typing_extensions import Unpack

from ckpttool.core.durations import Duration, seconds
from ckpttool.core.errors import CkpttoolError, UsageError
from ckpttool.core.state import Part
from ckpttool.discovery.locate import Parts
from ckpttool.discovery.parts import part_paths
from ckpttool.discovery.runs.listing import RunEntry, read_run, run_of
from ckpttool.operations.opening import closing_files
from ckpttool.operations.results import PathLike
from ckpttool.operations.runs.judge import Judge
from ckpttool.operations.runs.metrics import Metrics
from ckpttool.operations.runs.save_state import (
    SETTLE,
    Checking,
    CheckOptions,
    SaveReport,
    SaveState,
    Stamp,
    examine,
    last_write,
    stamp_of,
)
from ckpttool.storage.urls import is_url

_COMMAND_LIMIT = 600
_SHELL_WORDS = frozenset({"|", "||", "&", "&&", ";", ">", ">>", "<", "2>&1"})
_log = logging.getLogger("ckpttool")


@dataclass
class _Seen:
    """What is known of a save since its files last changed."""

    stamp: Stamp | None
    still_since: float
    looked_at: float
    verdict: SaveReport | None = None
    done: bool = False


class Watcher:
    """Each call of `look` lists the run once, and yields the saves on which there is a verdict now."""

    def __init__(
        self,
        run: PathLike,
        checking: Checking,
        settle: float,
        new_only: bool = False,
        parts: Parts = (),
        diagnose: bool = False,
    ) -> None:
        self._folders = part_paths(parts)
        found = read_run(run, self._folders)
        found.require_run_folder()
        if found.model_runs:
            found.require_understood()
        self._run, self._checking, self._settle = run, checking, settle
        self._judge = Judge(checking, diagnose)
        self._seen: dict[str, _Seen] = {}
        self._parts: frozenset[Part] = frozenset()
        now = time.monotonic()
        for save in found.saves:
            stamp = stamp_of(save)
            idle = max(0.0, time.time() - (last_write(stamp) or time.time()))
            self._seen[save.path] = _Seen(stamp, now - idle, now, done=new_only)

    def look(self) -> Iterator[SaveReport]:
        saves = read_run(self._run, self._folders).saves
        self._seen = {save.path: self._seen[save.path] for save in saves if save.path in self._seen}
        for count, save in enumerate(saves, 1):
            seen, now = self._seen.get(save.path), time.monotonic()
            # A job that was rolled back writes a step again. That is rare, and listing every save is not free.
            if seen and seen.done and now - seen.looked_at < self._settle:
                continue
            stamp = stamp_of(save)
            if seen is None or stamp != seen.stamp:
                self._seen[save.path] = _Seen(stamp, now, now)
                continue
            seen.looked_at = now
            if (report := self._verdict(save, seen, now - seen.still_since >= self._settle)) is not None:
                yield self._judge.arrived(report, saves[:count])

    def _verdict(self, save: RunEntry, seen: _Seen, settled: bool) -> SaveReport | None:
        earlier = seen.verdict
        retry = earlier is not None and earlier.state is SaveState.NOT_CHECKED
        if (seen.done and not retry) or (earlier is not None and not settled):
            return None
        if earlier is None and not settled:
            # The index shows whether it is complete, and sealing one that is not would do harm.
            glance = examine(save, replace(self._checking, quick=True, seal=False, parity=None, ranks_per_node=None))
            if glance.may_be_unfinished or not glance.parts >= self._parts:
                seen.verdict = glance
                return None
        report = seen.verdict = examine(save, self._checking)
        if report.state is SaveState.WRITING or (report.may_be_unfinished and not settled):
            return None
        if seen.done and report.state is SaveState.NOT_CHECKED:
            return None
        seen.done = True
        if report.ok:
            self._parts = report.parts
        return report


def watch(
    run: PathLike,
    *,
    on_failure: str | Sequence[str] | None = None,
    metrics: PathLike | None = None,
    poll: Duration = 2,
    settle: Duration = SETTLE,
    new_only: bool = False,
    diagnose: bool = False,
    stop: threading.Event | None = None,
    parts: Parts = (),
    **options: Unpack[CheckOptions],
) -> Generator[SaveReport, None, None]:
    """Yields a report on each save of a run, until `stop` is set. `options` are those of `verify`.

    An incomplete save counts as damaged once nothing has been written to it for `settle`. With `diagnose`, each is also
    compared with the one before.
    """
    pause, stop = seconds(poll, "--poll", bare=True), stop or threading.Event()
    if not pause:
        raise UsageError("--poll must be more than zero")
    command = None if on_failure is None else _command(on_failure)
    found, options["component"] = run_of(run, parts, options.get("component"))
    top, *others = (place.path for place in found.folder.places)
    watcher = Watcher(top, Checking(**options), seconds(settle, "--settle", bare=True), new_only, others, diagnose)
    tally = Metrics(_absolute(os.fspath(run)), None if metrics is None else os.fspath(metrics), diagnose)
    tally.write()
    trouble = ""
    while not stop.wait(pause):
        try:
            with closing_files():
                for report in watcher.look():
                    tally.count(report)
                    try:
                        yield report
                    finally:  # also for a caller that stops at the first failure
                        if command and report.failed:
                            _run_command(command, report)
                    if stop.is_set():
                        break
            tally.write()
            trouble = ""
        except CkpttoolError as error:  # a file server's hiccup must not end the watch
            if str(error) != trouble:
                _log.warning("%s; still watching", trouble := str(error))


def _absolute(path: str) -> str:
    return path if is_url(path) else os.path.abspath(path)


def _command(given: str | Sequence[str]) -> list[str]:
    try:
        words = shlex.split(given) if isinstance(given, str) else list(given)
    except ValueError as error:
        raise UsageError(f"--on-failure: {error}") from error
    if not words or shutil.which(words[0]) is None:
        raise UsageError(f"--on-failure: no program named {''.join(words[:1])!r}")
    if isinstance(given, str) and _SHELL_WORDS.intersection(words):
        raise UsageError("--on-failure runs no shell; use sh -c '...', in which $CKPTTOOL_PATH is the save")
    return words


def _run_command(command: Sequence[str], report: SaveReport) -> None:
    path = _absolute(report.path)
    variables = {
        "CKPTTOOL_PATH": path,
        "CKPTTOOL_STEP": "" if report.step is None else str(report.step),
        "CKPTTOOL_REASON": ascii(report.reason[:2000])[1:-1],
    }
    try:
        # Its output goes to stderr, where it cannot break a stream of JSON lines.
        status = subprocess.call(
            [*command, path], env=os.environ | variables, stdin=subprocess.DEVNULL, stdout=2, timeout=_COMMAND_LIMIT
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        _log.warning("--on-failure: %s", error)
    else:
        if status:
            _log.warning("--on-failure: %s exited with %d", command[0], status)

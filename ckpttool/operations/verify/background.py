"""Verifies a save from training code, in a process that shares no GIL, GPU or process group with the job."""

from __future__ import annotations

import json
import logging
import os
import subprocess
import sys
import threading
from collections.abc import Mapping
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ckpttool.core.durations import Duration, seconds
from ckpttool.engine.distributed.launch import SWITCH
from ckpttool.operations.results import PathLike
from ckpttool.storage.urls import is_url


@dataclass(frozen=True)
class BackgroundResult:
    path: str
    exit_code: int
    """0: good. 1: damaged. 2: it could not be checked, or was still being written."""
    reason: str
    report: Mapping[str, Any]
    """What `verify --wait --json` printed."""

    @property
    def ok(self) -> bool:
        return self.exit_code == 0

    def __bool__(self) -> bool:
        return self.ok


def verify_in_background(
    path: PathLike, *, seal: bool = False, resumable: bool = False, wait: Duration = 0, workers: int = 2
) -> Future[BackgroundResult]:
    """Starts `ckpttool verify` and returns at once. Call it on one rank, after every rank has saved, or give `wait`.

    A failure is logged to the `ckpttool` logger, and never raised. Python waits for the check before it exits.
    """
    target = os.fspath(path) if is_url(os.fspath(path)) else os.path.abspath(path)
    command = ["verify", "--device=cpu", f"--workers={workers}"]
    command += [f"--wait={seconds(wait, 'wait', bare=True):f}", *["--seal"] * seal, *["--resumable"] * resumable]
    future: Future[BackgroundResult] = Future()
    future.set_running_or_notify_cancel()

    def check() -> None:
        result = run_command(command, target)
        if not result.ok:
            logging.getLogger("ckpttool").error("checkpoint %r did not verify: %r", target, result.reason)
        future.set_result(result)

    threading.Thread(target=check, name="ckpttool-verify").start()
    return future


def run_command(words: list[str], path: str) -> BackgroundResult:
    command = [sys.executable, "-m", "ckpttool", *words, "--json", "--", path]
    environment = os.environ | {SWITCH: "alone"}  # it inherits a rank's variables, and is no rank
    try:
        done = subprocess.run(command, env=environment, stdin=subprocess.DEVNULL, capture_output=True, check=False)
    except (OSError, ValueError) as error:
        return BackgroundResult(path, 2, f"cannot start the check: {error}", {})
    try:
        report = json.loads(done.stdout)
    except ValueError:  # killed, or Python itself failed, whose exit status 1 must not pass for damage
        last_words = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        return BackgroundResult(path, 2, f"the check ended with status {done.returncode}: {last_words}", {})
    return BackgroundResult(path, done.returncode, report.get("reason") or report.get("error", ""), report)

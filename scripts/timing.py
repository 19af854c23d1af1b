"""Time whole processes, and print the rows of Markdown tables."""

from __future__ import annotations

import os
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from operator import truediv
from pathlib import Path
from statistics import median

ROOT = Path(__file__).resolve().parent.parent
ORACLES = Path(os.environ.get("CKPTTOOL_ORACLES", ROOT / ".oracles"))
OURS = f"{shlex.quote(sys.executable)} -m ckpttool"


@dataclass(frozen=True)
class Run:
    seconds: float
    peak_mib: float
    bytes_read: int

    @property
    def time(self) -> str:
        return f"{self.seconds:.2f} s"

    @property
    def peak(self) -> str:
        return f"{self.peak_mib:.0f} MiB"


def run(command: str) -> Run:
    """Peak memory is that of the largest process; bytes are those that all of them asked the kernel for."""
    # An installed package has its bytecode, and so must this one.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    with tempfile.TemporaryFile("w+") as log:
        started = time.perf_counter()
        process = subprocess.Popen(command, shell=True, stdout=subprocess.DEVNULL, stderr=log, env=environment)
        os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOWAIT)
        seconds, counters = time.perf_counter() - started, Path(f"/proc/{process.pid}/io").read_text().split()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = status
        if status:
            log.seek(0)
            sys.exit(f"failed: {command}\n{log.read()[-2000:]}")
    return Run(seconds, usage.ru_maxrss / 1024, int(counters[counters.index("rchar:") + 1]))


def files_of(folder: str) -> list[Path]:
    return [path for path in Path(folder).rglob("*") if path.is_file()]


def size_of(folder: str) -> int:
    return sum(path.stat().st_size for path in files_of(folder))


def warm(folder: str) -> None:
    run(f"find {folder} -type f -exec cat {{}} +")


def evict(folder: str) -> None:
    for path in files_of(folder):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def best(commands: list[str], source: str, repeat: int, prepare: Callable[[str], None] = warm) -> list[Run]:
    """The fastest run of each command. They take turns, so that a slow spell of the machine hits them all."""
    runs: list[list[Run]] = [[] for _ in commands]
    for _ in range(repeat):
        for command, found in zip(commands, runs, strict=True):
            run("rm -rf out; sync")
            prepare(source)
            found.append(run(command))
    run("rm -rf out")
    return [min(found, key=lambda each: each.seconds) for found in runs]


def paired(ours: str, theirs: str, count: int, prepare: Callable[[], object]) -> tuple[str, str, str]:
    """Returns the median of each command's time, and of the pairs' ratios. That shows costs near the noise."""
    times: dict[str, list[float]] = {ours: [], theirs: []}
    for turn in range(count):
        for command in (ours, theirs) if turn % 2 else (theirs, ours):
            prepare()
            times[command].append(run(command).seconds)
    ratio = median(map(truediv, times[ours], times[theirs]))
    return f"{median(times[ours]):.2f} s", f"{median(times[theirs]):.2f} s", f"{ratio:.2f}"


def cat(source: str) -> tuple[str, str]:
    return "`cat`", f"find {source} -type f -exec cat {{}} +"


def copy(source: str) -> tuple[str, str]:
    return "`cp -r`, `sync`", f"cp -r {source} out && sync"


def script(name: str) -> str:
    return shlex.join([sys.executable, str(ROOT / "scripts" / name)])


def row(*cells: str) -> str:
    return f"| {' | '.join(cells)} |"


def heading(*cells: str) -> str:
    return f"{row(*cells)}\n{'|---' * len(cells)}|"

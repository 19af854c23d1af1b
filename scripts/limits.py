"""The parts of the benchmark that show what bounds ckpttool on large machines, many ranks and distant stores."""

from __future__ import annotations

import os
import shlex
import socket
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from timing import OURS, ROOT, best, cat, files_of, heading, row, run, script, size_of, warm

LATENCY, LONG_LATENCY = 0.03, 1.0
"""Under the long one, the server's and the client's own time no longer put requests in sequence."""


def generated(*arguments: object) -> str:
    if not Path(name := "-".join(map(str, ("synthetic", *arguments)))).exists():
        run(f"{script('synthetic.py')} {name} {' '.join(map(str, arguments))}")
    return name


def limits(repeat: int) -> Iterator[str]:
    yield heading("Work", "Time", "Against", "Its time", "Ratio", "Target")
    for label, folder, target in (
        ("ZeRO-2", generated(4), "ratio 2"),
        ("57,000 chunks", generated("narrow", "dcp", 64), "2 s"),
    ):
        name, other = cat(folder)
        ours, its = best([f"{OURS} verify {folder}", other], folder, repeat)
        work = f"`verify` of {label}, {size_of(folder) / 1e9:.1f} GB"
        yield row(work, ours.time, name, its.time, f"{ours.seconds / its.seconds:.2f}", target)
    small = str(ROOT / "fixtures/dcp/fsdp2-dp3/checkpoint")
    for work, command, libraries, target in (
        ("`--help`", "--help", "click", "0.1 s"),
        ("`inspect` of a small save", f"inspect {small}", "click, numpy, ml_dtypes, msgspec", "0.2 s"),
    ):
        imports = f"OPENBLAS_NUM_THREADS=1 {shlex.quote(sys.executable)} -c 'import {libraries}'"
        ours, its = best([f"{OURS} {command}", imports], small, 3 * repeat)
        yield row(work, ours.time, f"`import {libraries}`", its.time, f"{ours.seconds / its.seconds:.2f}", target)


def gil(repeat: int) -> Iterator[str]:
    """Samples the one worker of a command twice: whenever it runs, and whenever it holds the GIL."""
    yield heading("Command", "Input", "Samples", "With the GIL", "Share", "Target")
    spy = f"{shlex.quote(str(Path(sys.executable).with_name('py-spy')))} record -r 500 -f raw -o stacks --nonblocking"
    for label, folder in (("ZeRO-2", generated(1)), ("DCP", generated(1, "dcp", 4))):
        for command in ("verify {}", "reshard {} out --dp 3"):
            counts = [0, 0]
            for at, option in [*enumerate(("", "--gil"))] * repeat:
                warm(folder)
                # py-spy can lose the race for its child's exit status.
                run(f"rm -rf out; {spy} {option} -- {OURS} {command.format(folder)} --workers 1; test -s stacks")
                stacks = (line.rpartition(" ") for line in Path("stacks").read_text().splitlines())
                counts[at] += sum(int(count) for stack, _, count in stacks if "work_and_report" in stack)
            shown = f"`{command.replace(' {}', '').replace(' out', '')}`"
            yield row(shown, label, *map(str, counts), f"{counts[1] / counts[0]:.0%}", "5%")


def _on_ranks(command: str, count: int) -> list[int]:
    """Returns the bytes that each rank read."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        place = f"MASTER_ADDR=127.0.0.1 MASTER_PORT={probe.getsockname()[1]} WORLD_SIZE={count} CKPTTOOL_RANKS=join"
    with ThreadPoolExecutor(count) as threads:
        commands = (f"{place} RANK={rank} LOCAL_RANK={rank} {OURS} {command}" for rank in range(count))
        return [each.bytes_read for each in threads.map(run, commands)]


def ranks(repeat: int) -> Iterator[str]:
    """Holds the most that one of 4 ranks reads against a quarter of the input, and of what one process reads."""
    yield heading("Command", "Against the input", "Against one process", "Target")
    large, narrow = generated(1, "dcp", 4), generated("narrow", "dcp", 64)
    for shown, command, folder in (
        ("`verify`", "verify {}", large),
        ("`verify` of 57,000 chunks", "verify {}", narrow),
        ("`reshard --tp 4 --dp 4`", "reshard {} out --tp 4 --dp 4", large),
        ("`reshard --tp 4 --dp 1`", "reshard {} out --tp 4 --dp 1", large),
    ):
        alone = run(f"rm -rf out; {OURS} {command.format(folder)}; rm -rf out").bytes_read
        most = max(_on_ranks(command.format(folder), 4))
        yield row(shown, f"{4 * most / size_of(folder):.2f}", f"{4 * most / alone:.2f}", "1.2")
    run("rm -rf out")


def _in_sequence(spans: list[tuple[float, float]]) -> int:
    """Counts the longest chain of requests of which each began after the one before had ended."""
    count, free = 0, 0.0
    for stop, start in sorted((stop, start) for start, stop in spans):
        count, free = (count + 1, stop) if start >= free else (count, free)
    return count


def store(repeat: int) -> Iterator[str]:
    """Uses the tests' S3 on loopback, which waits before each answer."""
    sys.path.append(str(ROOT))
    import pytest

    from tests.storage.backends.s3_server import Server, point_at

    class Distant(Server):
        latency = 0.0

        def _answer(self, environ: Any, start_response: Any) -> Iterator[bytes]:
            start = time.monotonic()
            time.sleep(self.latency)
            answer = list(super()._answer(environ, start_response))
            spans.append((start, time.monotonic()))
            yield from answer

    yield heading("Command", "Input", "Files", "Time", "Requests", "For each file", "In sequence", "Target")
    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    spans: list[tuple[float, float]] = []
    with pytest.MonkeyPatch.context() as patch:
        point_at((server := Distant()).endpoint, patch, "no-such-file")
        server.client.create_bucket(Bucket="runs")
        for command, label, to, target in (
            ("inspect", "ZeRO-2", "deepspeed", "30 in sequence"),
            ("verify", "DCP", "dcp", "3 for each file"),
        ):
            for size in ("tiny", "small"):
                files = len(files_of(folder := generated(size, to, 200)))
                url = server.upload(Path(folder), f"s3://runs/{folder}/save")
                times = []
                for server.latency in (LATENCY, LONG_LATENCY):
                    spans.clear()
                    times.append(run(f"{OURS} {command} {url}").time)
                server.latency = 0
                counts = files, times[0], len(spans), f"{len(spans) / files:.1f}", _in_sequence(spans)
                yield row(f"`{command}`", f"{label}, {size_of(folder) / 1e6:.0f} MB", *map(str, counts), target)
        server.stop()

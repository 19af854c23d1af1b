"""Change one value in a fixture's metadata, or one number in its file names, and run the commands on the result.

    fuzz_checkpoints.py [--seconds N] [--seed N] [--only GLOB] [--numbers]

A command may end with 0, 1 or 2. It may not crash, nor take more than 4 GiB or ten CPU-seconds. Each other ending is
printed once, with the seed that repeats it. With `--unexpected`, so is each exception that the command line catches
last of all. The exit status is 1 if anything was printed.
"""

from __future__ import annotations

import argparse
import importlib
import json
import os
import pkgutil
import random
import re
import resource
import shutil
import signal
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

import yaml
from scale_index import as_bytes

import ckpttool
from ckpttool.containers.pickle.inert import Inert, Size
from ckpttool.containers.pickle.read import unpickle
from ckpttool.containers.pickle.write import pickled
from ckpttool.containers.torch.read import is_torch_file, read_torch
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import InMemory

FIXTURES = Path(__file__).resolve().parent.parent / "fixtures"
MEMORY, CPU_SECONDS = 4 << 30, 10
NUMBERS = (10**12, 10**12, 1 << 31, 200_000, 4000, 10**30)
ODDITIES = (-1, 0, 1, None, True, 0.5, float("nan"), "", "x", "../x", "\x1b[2J", "t*99999999", [], {}, [[]], [10**12])
Slot = tuple[str, Any, Callable[[Any], None]]
"""What a value is called, the value, and how to replace it."""


def slots(value: Any, name: str, put: Callable[[Any], None], seen: set[int]) -> Iterator[Slot]:
    yield name, value, put
    if id(value) in seen or isinstance(value, Array):
        return
    seen.add(id(value))
    if isinstance(value, Inert):
        yield from slots(value.state, name, lambda new: setattr(value, "state", new), seen)
        yield from slots(value.args, name, lambda new: setattr(value, "args", tuple(new)), seen)
    elif isinstance(value, dict):
        for key in list(value):
            label = re.sub(r".*\..*", "(name)", key) if isinstance(key, str) else name
            yield from slots(value[key], label, lambda new, key=key: value.__setitem__(key, new), seen)
            yield from slots(key, f"key in {name}", lambda new, key=key: value.update({new: value.pop(key)}), seen)
    elif isinstance(value, list | tuple):
        kind = Size if isinstance(value, Size) else tuple if isinstance(value, tuple) else list
        for at, inner in enumerate(value[:8]):
            yield from slots(
                inner, f"{name}[]", lambda new, at=at: put(kind([*value[:at], new, *value[at + 1 :]])), seen
            )


def changed(value: Any, rng: random.Random, numbers: bool) -> tuple[Any, str]:
    """Each name is as likely as any other, however often it occurs."""
    root, by_name = [value], {}
    for slot in slots(value, "", lambda new: root.__setitem__(0, new), set()):
        if not numbers or type(slot[1]) is int or (type(slot[1]) is str and re.search(r"\d", slot[1])):
            by_name.setdefault(slot[0], []).append(slot)
    name, old, put = rng.choice(by_name[rng.choice(sorted(by_name))])
    new = rng.choice(NUMBERS if numbers or rng.random() < 0.2 else ODDITIES)
    if isinstance(old, str) and new in NUMBERS:
        new = renumbered(old, rng, new)
    put(new)
    return root[0], f"{name}: {old!r:.60} -> {new!r:.60}"


def renumbered(text: str, rng: random.Random, number: int) -> str:
    match = rng.choice([*re.finditer(r"\d+|$", text)][:-1] or [re.search("$", text)])
    return f"{text[: match.start()]}{number}{text[match.end() :]}"


def change_file(path: Path, rng: random.Random, numbers: bool) -> str:
    data = path.read_bytes()
    if path.suffix in (".json", ".yaml"):
        load, dump = (json.loads, json.dumps) if path.suffix == ".json" else (yaml.safe_load, yaml.safe_dump)
        value, what = changed(load(data), rng, numbers)
        data = dump(value).encode()
    elif path.suffix == ".safetensors":
        stop = 8 + int.from_bytes(data[:8], "little")
        value, what = changed(json.loads(data[8:stop]), rng, numbers)
        header = json.dumps(value).encode()
        data = len(header).to_bytes(8, "little") + header + data[stop:]
    elif path.name.endswith(".metadata"):
        value, what = changed(unpickle(data, path.name), rng, numbers)
        data = pickled(value)
    elif path.suffix != ".distcp" and is_torch_file(InMemory(data)):
        value, what = changed(read_torch(InMemory(data)).value, rng, numbers)
        data = as_bytes(torch_segments(value))
    else:
        raise LookupError("no metadata")
    path.write_bytes(data)
    return what


def change(checkpoint: Path, rng: random.Random, numbers: bool) -> str:
    """Files whose names differ only in digits are changed alike, half of the time, so that the ranks still agree."""
    kinds: dict[str, list[Path]] = {}
    for path in sorted(checkpoint.rglob("*")):
        if path.is_file():
            kinds.setdefault(re.sub(r"\d+", "", path.name), []).append(path)
    paths = kinds[rng.choice(sorted(kinds))]
    paths, seed = paths if rng.random() < 0.5 else [rng.choice(paths)], rng.random()
    if rng.random() < 0.15:
        old = str(paths[0].relative_to(checkpoint))
        new = checkpoint / renumbered(old, rng, rng.choice(NUMBERS))
        new.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(paths[0], new) if rng.random() < 0.5 else paths[0].rename(new)
        return f"{old} -> {new.relative_to(checkpoint)}"
    return f"{paths[0].name}, " + [change_file(path, random.Random(seed), numbers) for path in paths][0]  # noqa: RUF015


def commands(checkpoint: Path, scratch: Path, rng: random.Random) -> list[Callable[[], object]]:
    target = rng.choice(("hf", "safetensors", "dcp", "megatron", "deepspeed", "nanotron"))
    return [
        lambda: ckpttool.inspect(checkpoint, tensors=True).to_json(),
        lambda: ckpttool.verify(checkpoint, workers=1).to_json(),
        lambda: ckpttool.reshard(checkpoint, scratch / "resharded", dp=1, dry_run=True),
        lambda: ckpttool.convert(checkpoint, scratch / "converted", to=target, allow_loss=["all"], dry_run=True),
    ]


def place(frames: traceback.StackSummary) -> str:
    ours = [frame for frame in frames if "/ckpttool/" in frame.filename]
    return " < ".join(f"{frame.filename.rpartition('/ckpttool/')[2]}:{frame.lineno}" for frame in ours[:-5:-1])


def endings(run: list[Callable[[], object]], unexpected: bool) -> list[str]:
    """What went wrong, in a process of its own."""
    reader, writer = os.pipe()
    if not (child := os.fork()):

        def too_slow(number: int, frame: Any) -> None:
            os.write(writer, f"too slow at {place(traceback.extract_stack(frame))}\n".encode())
            os._exit(0)

        signal.signal(signal.SIGXCPU, too_slow)
        resource.setrlimit(resource.RLIMIT_AS, (MEMORY, MEMORY))
        resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS + 5))
        for command in run:
            try:
                with suppress(ckpttool.CkpttoolError):
                    command()
            except Exception as error:
                if unexpected or isinstance(error, MemoryError):
                    where = place(traceback.extract_tb(error.__traceback__))
                    os.write(writer, f"{type(error).__name__} at {where}\n".encode())
        os._exit(0)
    os.close(writer)
    with os.fdopen(reader) as pipe:
        found = pipe.read().splitlines()
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    return found + [f"ended with status {status}"] * bool(status)


def trial(seed: int, only: str, numbers: bool, unexpected: bool) -> tuple[str, list[str]]:
    rng, cases = random.Random(seed), sorted(path.parent for path in FIXTURES.glob(f"{only}/case.json"))
    family = rng.choice(sorted({case.parent for case in cases}))
    case = rng.choice([case for case in cases if case.parent == family])
    with tempfile.TemporaryDirectory() as scratch:
        checkpoint = shutil.copytree(case / "checkpoint", Path(scratch, "checkpoint"), copy_function=shutil.copyfile)
        for folder, _, _ in os.walk(checkpoint):
            os.chmod(folder, 0o755)
        try:
            what = change(checkpoint, rng, numbers)
        except (LookupError, TypeError, ValueError, AttributeError, yaml.YAMLError):  # a change that cannot be written
            return "", []
        return f"{family.name}/{case.name}: {what}", endings(commands(checkpoint, Path(scratch), rng), unexpected)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--trials", type=int, help="stop after this many")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--only", default="*/*", help="cases below fixtures/, such as 'megatron/*'")
    parser.add_argument("--numbers", action="store_true", help="only make numbers huge")
    parser.add_argument("--unexpected", action="store_true")
    args = parser.parse_args()
    for module in pkgutil.walk_packages(ckpttool.__path__, "ckpttool."):  # once, and not in each child
        if module.name.startswith(("ckpttool.formats", "ckpttool.operations")):
            importlib.import_module(module.name)
    deadline, seen, done = time.monotonic() + args.seconds, set(), 0
    for seed in count(args.seed):
        if done == args.trials or time.monotonic() > deadline:
            break
        what, found = trial(seed, args.only, args.numbers, args.unexpected)
        done += bool(what)
        for ending in sorted(set(found) - seen):
            print(f"seed {seed}: {what}\n    {ending}", flush=True)
        seen.update(found)
    print(f"{done} checkpoints, {len(seen)} kinds of bad ending")
    raise SystemExit(bool(seen))


if __name__ == "__main__":
    main()

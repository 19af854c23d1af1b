"""Trains with a save every few steps, and then repeats the last stretch once for each fault, made in live memory.

Each script takes a JSON file with a list of `Course`s. `out/run` gets the healthy saves. The save with fault N goes to
`out/fault-N`, in place of the last healthy one, which is in `out/last`.
"""

from __future__ import annotations

import json
import random
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist

VOCAB, USED_VOCAB, SEQUENCE, BATCH = 64, 48, 16, 12
VICTIM = 1


@dataclass(frozen=True)
class Course:
    out: str
    ranks: int = 2
    every: int = 10
    saves: int = 3
    options: dict[str, Any] = field(default_factory=dict)
    """Each script says which it takes."""
    faults: list[dict[str, Any]] = field(default_factory=list)
    """The fields of `Fault`."""


@dataclass(frozen=True)
class Fault:
    kind: str
    slot: str = ""
    """`weight`, `exp_avg` or `exp_avg_sq`. Empty stands for all three."""
    bit: int = 0
    delay: int = 0
    """Steps between the fault and the save."""
    seed: int = 0


class Job(Protocol):
    step: int
    optimizers: list[torch.optim.Optimizer]
    """Those that hold this rank's shards."""

    def train(self) -> None: ...

    def save(self, run: Path) -> None: ...

    def load(self, run: Path) -> None:
        """Loads the only save there."""


def use_reference(*folders: str) -> None:
    sys.path += [str(Path(__file__).resolve().parent.parent / folder) for folder in folders]


def batch(step: int) -> torch.Tensor:
    """Tokens that count upwards by 1 or 2. Some never occur, so their embedding rows get no gradient."""
    generator = torch.Generator().manual_seed(step)
    strides = torch.randint(1, 3, (BATCH, SEQUENCE + 1), generator=generator)
    return (torch.randint(USED_VOCAB, (BATCH, 1), generator=generator) + strides.cumsum(1)) % USED_VOCAB


def groups(job: Job) -> list[dict[str, Any]]:
    return [group for optimizer in job.optimizers for group in optimizer.param_groups]


def shards(job: Job, slot: str) -> list[torch.Tensor]:
    """Returns flat views of this rank's memory."""
    states = [(p, own.state[p]) for own in job.optimizers for group in own.param_groups for p in group["params"]]
    names = [slot] if slot else ["weight", "exp_avg", "exp_avg_sq"]
    found = (weight if name == "weight" else state[name] for name in names for weight, state in states if state)
    return [getattr(tensor, "_local_tensor", tensor).detach().view(-1) for tensor in found]


def _flip(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    chance, own = random.Random(fault.seed), shards(job, fault.slot)
    (shard,) = chance.choices(own, [len(shard) for shard in own])
    if dist.get_rank() == VICTIM:
        shard.view(torch.int32)[chance.randrange(len(shard))] ^= (1 << fault.bit) - (1 << 32) * (fault.bit == 31)


def _zero(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    for shard in shards(job, fault.slot) if dist.get_rank() == VICTIM else ():
        shard.zero_()


def _stale(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    for shard, old in zip(shards(job, fault.slot), earlier[fault.slot], strict=True):
        if dist.get_rank() == VICTIM:
            shard.copy_(old)


def _swap(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    for slot in [fault.slot] if fault.slot else ["weight", "exp_avg", "exp_avg_sq"]:
        dist.all_gather_object(both := [None] * dist.get_world_size(), [own.clone() for own in shards(job, slot)])
        theirs, at = torch.cat(both[1 - dist.get_rank()]), 0
        for shard in shards(job, slot):
            part, at = theirs[at : at + len(shard)], at + len(shard)
            shard[: len(part)] = part


def _lose_moments(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    for shard in (*shards(job, "exp_avg"), *shards(job, "exp_avg_sq")):
        shard.zero_()


def _lose_optimizer(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    _lose_moments(job, fault, earlier)
    for holder in (*groups(job), *(state for optimizer in job.optimizers for state in optimizer.state.values())):
        if "step" in holder:
            holder["step"] = holder["step"] * 0


def _stop(job: Job, fault: Fault, earlier: dict[str, Any]) -> None:
    """Only where the optimizer holds whole parameters."""
    groups(job)[0]["params"][2].requires_grad_(False)


INJECT = {"flip": _flip, "zero": _zero, "stale": _stale, "swap": _swap, "stop": _stop}
INJECT |= {"lose moments": _lose_moments, "lose optimizer": _lose_optimizer}


def _train(job: Job, steps: int, rate_factor: float = 1) -> None:
    for _ in range(steps):
        for group in groups(job):
            group["lr"] *= rate_factor
        job.train()


def follow(course: Course, start: Callable[[Course], Job]) -> bool:
    out, job, faults = Path(course.out), start(course), [Fault(**fields) for fields in course.faults]
    for _ in range(course.saves - bool(faults)):
        _train(job, course.every)
        job.save(out / "run")
    if not faults:
        return True
    earlier = {slot: [own.clone() for own in shards(job, slot)] for slot in ("", "weight", "exp_avg", "exp_avg_sq")}
    for delay in range(course.every, -1, -1):
        if any(fault.delay == delay for fault in faults):
            job.save(out / f"before-{delay}")
        _train(job, min(1, delay))
    job.save(out / "last")
    for number, fault in enumerate(faults):
        job.load(out / f"before-{fault.delay}")
        with torch.no_grad():
            INJECT.get(fault.kind, lambda *_: None)(job, fault, earlier)
        if fault.kind == "repeat":
            job.step += fault.delay
        else:
            _train(job, fault.delay, 1000 if fault.kind == "diverge" else 1)
        for parameter in groups(job)[0]["params"] if fault.kind == "stop" else ():
            parameter.requires_grad_(True)
        job.save(out / f"fault-{number}")
    return True


def main(launch: Callable[[Course], bool]) -> None:
    courses = [Course(**fields) for fields in json.loads(Path(sys.argv[1]).read_text())]
    failed = [course.out for course in courses if not launch(course)]
    sys.exit(f"failed: {', '.join(failed)}" if failed else 0)

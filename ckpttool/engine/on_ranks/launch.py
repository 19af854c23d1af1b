"""Whether a launcher started this very process as one of several ranks.

Rank variables do not say so: everything that a training job starts inherits them, and joining that job's group would
hang both. So the launcher itself must be seen, as the parent process or through Slurm's record of the task's pid.
"""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from ckpttool.shards.errors import UsageError

SWITCH = "CKPTTOOL_RANKS"
_TORCHRUN = re.compile(rb"(.*/)?torchrun|torch\.distributed\.(run|launch)")
_FIRST_PORT, _PORTS = 20000, 10000


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    rendezvous: str
    """An `init_method` of torch.distributed."""


def launch_of(environment: Mapping[str, str]) -> Launch | None:
    choice = environment.get(SWITCH) or "auto"
    if choice not in ("auto", "join", "alone"):
        raise UsageError(f"{SWITCH}={choice}: use auto, join or alone")
    try:
        if choice == "alone":
            return None
        if environment.get("SLURM_TASK_PID") == str(os.getpid()):
            return _of_srun(environment)
        if choice == "join":
            return _of_torchrun(environment) if "RANK" in environment else _of_srun(environment)
        return _of_torchrun(environment) if "RANK" in environment and _is_torchrun(os.getppid()) else None
    except (KeyError, ValueError) as error:
        raise UsageError(f"the launcher's variables are incomplete ({error}); {SWITCH}=alone ignores them") from error


def _is_torchrun(process: int) -> bool:
    try:
        with open(f"/proc/{process}/cmdline", "rb") as command, open(f"/proc/{process}/environ", "rb") as environment:
            words, variables = command.read().split(b"\0"), environment.read().split(b"\0")
    except OSError:
        return False
    is_a_worker = any(variable.startswith(b"TORCHELASTIC_RUN_ID=") for variable in variables)
    return not is_a_worker and any(map(_TORCHRUN.fullmatch, words[:5]))


def _of_torchrun(environment: Mapping[str, str]) -> Launch | None:
    rank, size = int(environment["RANK"]), int(environment["WORLD_SIZE"])
    return Launch(rank, size, int(environment.get("LOCAL_RANK", 0)), "env://") if size > 1 else None


def _of_srun(environment: Mapping[str, str]) -> Launch | None:
    """Not `MASTER_PORT`: a training step of the same job may be listening there."""
    size = int(environment.get("SLURM_STEP_NUM_TASKS", 1))  # a batch script has SLURM_NTASKS too, and is no step
    if size == 1:
        return None
    step = int(environment["SLURM_JOB_ID"]) * 97 + int(environment["SLURM_STEP_ID"])
    port = int(environment.get("CKPTTOOL_PORT", _FIRST_PORT + step % _PORTS))
    host = first_host(environment["SLURM_STEP_NODELIST"])
    return Launch(int(environment["SLURM_PROCID"]), size, int(environment["SLURM_LOCALID"]), f"tcp://{host}:{port}")


def first_host(hosts: str) -> str:
    """`gpu017` of `gpu[017-020,031],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]

"""Tells whether a launcher started this very process as one of several ranks.

Rank variables do not say so: everything that a training job starts inherits them, and joining that job's group would
hang both. So the launcher itself must be seen, as the parent process or through Slurm's record of the task's pid.

A shell hands its pid to its last command, so under `srun bash -c '...'` this process may be the task on some ranks,
while others run something else. Such a launch is tentative.
"""

from __future__ import annotations

import hashlib
import os
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass, replace

from ckpttool.core.errors import UsageError

SWITCH = "CKPTTOOL_RANKS"
_TORCHRUN = re.compile(rb"(.*/)?torchrun|torch\.distributed\.(run|launch)")
_FIRST_PORT, _PORTS = 20000, 10000
WAIT = "CKPTTOOL_JOIN_SECONDS"
_PATIENCE, _TENTATIVE_PATIENCE = 120.0, 15.0


@dataclass(frozen=True)
class Launch:
    rank: int
    size: int
    local_rank: int
    host: str
    port: int
    """Where rank 0 is found."""
    key: str = ""
    """Tells this team from another that meets at the same port."""
    is_one_node: bool = False
    port_is_a_store: bool = False
    patience: float = _PATIENCE
    """Seconds to wait for the next rank."""
    is_tentative: bool = False
    """The user may not have meant the ranks to join. Unless all come, with the same command, each runs alone."""


def launch_of(environment: Mapping[str, str]) -> Launch | None:
    choice = environment.get(SWITCH) or "auto"
    if choice not in ("auto", "join", "alone"):
        raise UsageError(f"{SWITCH}={choice}: use auto, join or alone")
    try:
        launch = None if choice == "alone" else _seen(environment, choice == "join")
    except (KeyError, ValueError) as error:
        raise UsageError(f"the launcher's variables are incomplete ({error}); {SWITCH}=alone ignores them") from error
    if launch and (seconds := environment.get(WAIT)):
        if not re.fullmatch(r"\d{1,6}(\.\d+)?", seconds) or not float(seconds):
            raise UsageError(f"{WAIT}={seconds}: give a positive number of seconds")
        return replace(launch, patience=float(seconds))
    return launch


def _seen(environment: Mapping[str, str], must_join: bool) -> Launch | None:
    if environment.get("SLURM_TASK_PID") == str(os.getpid()):
        launch = _of_srun(environment)
        if launch and not must_join and _took_a_shell_s_place(environment):
            command = hashlib.sha256(ascii(sys.argv[1:]).encode()).hexdigest()
            return replace(launch, key=f"{launch.key} {command}", patience=_TENTATIVE_PATIENCE, is_tentative=True)
        return launch
    if must_join:
        return _of_torchrun(environment) if "RANK" in environment else _of_srun(environment)
    return _of_torchrun(environment) if "RANK" in environment and _is_torchrun(os.getppid()) else None


def _took_a_shell_s_place(environment: Mapping[str, str]) -> bool:
    """Tells by `_`, in which bash and zsh name the program that they start, after the variables that they were given.

    Where srun starts it, `_` is inherited, and names srun or whatever started that.
    """
    names, programs = list(environment), {os.path.realpath(path) for path in (sys.executable, sys.argv[0])}
    return "_" in names[names.index("SLURM_TASK_PID") :] and os.path.realpath(environment["_"]) in programs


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
    if size == 1:
        return None
    return Launch(
        rank,
        size,
        int(environment.get("LOCAL_RANK", 0)),
        environment["MASTER_ADDR"],
        int(environment["MASTER_PORT"]),
        key=f"torchrun {size}",
        is_one_node=environment.get("LOCAL_WORLD_SIZE") == str(size),
        port_is_a_store=environment.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
    )


def _of_srun(environment: Mapping[str, str]) -> Launch | None:
    """Reads srun's variables. It avoids `MASTER_PORT`, where a training step of the same job may be listening."""
    size = int(environment.get("SLURM_STEP_NUM_TASKS", 1))  # a batch script has SLURM_NTASKS too, and is no step
    if size == 1:
        return None
    job, step = int(environment["SLURM_JOB_ID"]), int(environment["SLURM_STEP_ID"])
    return Launch(
        int(environment["SLURM_PROCID"]),
        size,
        int(environment["SLURM_LOCALID"]),
        first_host(environment["SLURM_STEP_NODELIST"]),
        int(environment.get("CKPTTOOL_PORT", _FIRST_PORT + (job * 97 + step) % _PORTS)),
        key=f"srun {job}.{step}",
        is_one_node=environment.get("SLURM_STEP_NUM_NODES") == "1",
    )


def first_host(hosts: str) -> str:
    """Returns `gpu017` for `gpu[017-020,031],login1`."""
    return re.sub(r"\[(\w+)[^\]]*\]", r"\1", hosts).partition(",")[0]

"""Read the small files of each rank: `lr_scheduler/` and `random/`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.core.checkpoint import Container
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code, Finding
from ckpttool.formats.common.agreement import disagreements, missing_ranks
from ckpttool.formats.nanotron.layout.names import Grid, Naming, Rank, random_path
from ckpttool.formats.nanotron.read.optimizer import Optimizer
from ckpttool.storage.files import File, Folder

RATES = {"base_lrs": "initial_lr", "_last_lr": "lr"}
"""A scheduler's lists of one rate for each group, and the key under which the group itself has that rate."""
LAMBDAS = "lr_lambdas"


@dataclass
class RankState:
    """The files of one folder, and what they hold together."""

    files: dict[Rank, File] = field(default_factory=dict)
    containers: list[Container] = field(default_factory=list)
    value: Any = None

    def read(
        self, folder: Folder, grid: Grid, paths: Mapping[Rank, str], findings: list[Finding]
    ) -> Iterator[tuple[Rank, TorchFile]]:
        """No tensor depends on these files, so a fault in them does not stop the reader."""
        missing = []
        for rank, path in paths.items():
            if not (file := folder.find(path)):
                missing.append((grid.number(rank), folder.path_of(path)))
                continue
            self.files[rank] = file
            try:
                stored = read_torch(file)
            except DamagedError as error:
                findings += error.findings
            else:
                self.containers.append(stored.named_records.values)
                yield rank, stored
        findings += missing_ranks(missing, grid.size)


def read_scheduler(
    folder: Folder, grid: Grid, naming: Naming, optimizer: Optimizer, findings: list[Finding]
) -> RankState:
    """The value is a `LambdaLR` state in which each list by group is cut down to its distinct entries."""
    result = RankState()
    counters: dict[str, dict[str, Any]] = {}
    lists: dict[str, list[Any]] = {key: [] for key in (*RATES, LAMBDAS)}
    for rank, stored in result.read(folder, grid, naming.schedulers(grid), findings):
        state, path = stored.value, stored.source.path
        if not (isinstance(state, dict) and "last_epoch" in state and all(type(state.get(k)) is list for k in lists)):
            findings.append(Finding(Code.LAYOUT_MISMATCH, "is not the state of a LambdaLR scheduler", path))
            continue
        # One shared file was loaded by every stage, whatever its length.
        groups = len(optimizer.ranks[rank].group_sizes) if optimizer.ranks and not naming.shared_scheduler else None
        if groups is not None and (rates := len(state["base_lrs"])) != groups:
            findings.append(Finding(Code.LAYOUT_MISMATCH, f"has {rates} rates for {groups} parameter groups", path))
        counters[path] = {key: state.get(key) for key in ("last_epoch", "_step_count")}
        for key, distinct in lists.items():
            for entry in state[key]:
                if entry not in distinct:
                    distinct.append(entry)
        result.value = result.value or {**state, **lists}
    findings += disagreements("scheduler position", counters)
    return result


def read_random(folder: Folder, grid: Grid, findings: list[Finding]) -> RankState:
    """The value is the first rank's states. Ranks may differ, and nanotron's trainer never reads them back."""
    result = RankState()
    for _, stored in result.read(folder, grid, {rank: random_path(grid, rank) for rank in grid.ranks()}, findings):
        if not isinstance(stored.value, Inert) or stored.value.origin.name != "RandomStates":
            findings.append(Finding(Code.LAYOUT_MISMATCH, "holds no random states", stored.source.path))
        elif result.value is None:
            result.value = plain(stored.value)
    return result

"""Reads the small files of each rank: `lr_scheduler/` and `random/`."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.torch.read import TorchFile
from ckpttool.core.arrays.records import Source
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Code
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.reading import Reading, missing_rank_files
from ckpttool.formats.nanotron.layout.names import Grid, Naming, Rank, random_path
from ckpttool.formats.nanotron.read.optimizer import Optimizer

RATES = {"base_lrs": "initial_lr", "_last_lr": "lr"}
"""A scheduler's lists of one rate for each group, and the key under which the group itself has that rate."""
LAMBDAS = "lr_lambdas"


def _opened(reading: Reading, grid: Grid, paths: Mapping[Rank, str]) -> Iterator[tuple[Rank, TorchFile]]:
    """No tensor depends on these files, so a fault in them does not stop the reader."""
    for rank, path in paths.items():
        try:
            if file := reading.folder.find(path):
                yield rank, reading.open(file)
        except DamagedError as error:
            reading.findings += error.findings
    reading.findings += missing_rank_files(reading.folder, grid.numbered(paths), grid.size)


def read_scheduler(reading: Reading, grid: Grid, naming: Naming, optimizer: Optimizer) -> dict[str, Any] | None:
    """Returns a `LambdaLR` state in which each list by group is cut down to its distinct entries."""
    result = None
    counters: dict[str, dict[str, Any]] = {}
    lists: dict[str, list[Any]] = {key: [] for key in (*RATES, LAMBDAS)}
    for rank, stored in _opened(reading, grid, naming.schedulers(grid)):
        state, path = stored.value, stored.source.path
        if not (isinstance(state, dict) and "last_epoch" in state and all(type(state.get(k)) is list for k in lists)):
            reading.report(Code.LAYOUT_MISMATCH, "is not the state of a LambdaLR scheduler", path)
            continue
        # One shared file was loaded by every stage, whatever its length.
        groups = len(optimizer.ranks[rank].group_sizes) if optimizer.ranks and not naming.shared_scheduler else None
        if groups is not None and (rates := len(state["base_lrs"])) != groups:
            reading.report(Code.LAYOUT_MISMATCH, f"has {rates} rates for {groups} parameter groups", path)
        counters[path] = {key: state.get(key) for key in ("last_epoch", "_step_count")}
        for key, distinct in lists.items():
            for entry in state[key]:
                if entry not in distinct:
                    distinct.append(entry)
        result = result or {**state, **lists}
    reading.findings += disagreements("scheduler position", counters)
    return result


def read_random(reading: Reading, grid: Grid) -> tuple[dict[Rank, Source], Any]:
    """Returns each rank's file, and the first rank's states. Ranks may differ; nanotron never reads them back."""
    files, first = {}, None
    for rank, stored in _opened(reading, grid, {rank: random_path(grid, rank) for rank in grid.ranks()}):
        files[rank] = stored.source
        if not isinstance(stored.value, Inert) or stored.value.origin.name != "RandomStates":
            reading.report(Code.LAYOUT_MISMATCH, "holds no random states", stored.source.path)
        elif first is None:
            first = plain(stored.value)
    return files, first

"""Makes and parses file names, which are the only index that a nanotron checkpoint has."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from ckpttool.core.errors import UnsupportedError

SHARED_SCHEDULER = "lr_scheduler/lr_scheduler.pt"

_WEIGHT = re.compile(
    r"model_(?:model_(?P<doubled>[^.]+)\.safetensors|(?P<leaf>[^.]+?))"
    r"(?:_pp-rank-(?P<stage>\d+)-of-(?P<pp>[1-9]\d*)_tp-rank-(?P<rank>\d+)-of-(?P<tp>[1-9]\d*)"
    r"(?P<expert>_exp-rank-\d+-of-\d+)?)?\.safetensors"
)
_OPTIMIZER = re.compile(
    r"optimizer_pp-\d+-of-(?P<pp>[1-9]\d*)(?:_dp-\d+-of-(?P<dp>[1-9]\d*))?_tp-\d+-of-(?P<tp>[1-9]\d*)"
    r"(?:_exp-\d+-of-(?P<ep>\d+))?\.pt"
)


class Rank(NamedTuple):
    pp: int
    dp: int
    tp: int


@dataclass(frozen=True)
class Grid:
    tp: int
    pp: int
    dp: int
    zero: bool = False

    def __str__(self) -> str:
        return f"TP {self.tp} x PP {self.pp} x DP {self.dp}{' with ZeRO-1' * self.zero}"

    @property
    def size(self) -> int:
        return self.tp * self.pp * self.dp

    @property
    def optimizer_parts(self) -> int:
        """Into how many runs the optimizer cuts each TP shard."""
        return self.dp if self.zero else 1

    def ranks(self, dp: int | None = None) -> Iterator[Rank]:
        """In global order; with `dp`, only those of the first `dp` replicas."""
        return itertools.starmap(Rank, itertools.product(range(self.pp), range(dp or self.dp), range(self.tp)))

    def numbered(self, paths: Mapping[Rank, str]) -> list[tuple[int, str]]:
        """Pairs each path with the global number of its rank."""
        return [((rank.pp * self.dp + rank.dp) * self.tp + rank.tp, path) for rank, path in paths.items()]


@dataclass(frozen=True)
class Naming:
    """The spellings that changed between nanotron's commits, not always together with the version."""

    doubled_prefix: bool = False
    """Shards are `model_model_weight.safetensors_pp-rank-...`."""
    expert_suffix: bool = True
    shared_scheduler: bool = False

    def weight(self, name: str, grid: Grid, shard: tuple[int, int] | None) -> str:
        """`shard` is (stage, TP rank), or None for a parameter that TP does not cut."""
        *folders, leaf = name.split(".")
        if shard is not None:
            leaf = f"model_{leaf}.safetensors" if self.doubled_prefix else leaf
            leaf += f"_pp-rank-{shard[0]}-of-{grid.pp}_tp-rank-{shard[1]}-of-{grid.tp}"
        return "/".join(("model", *folders, f"model_{leaf}.safetensors"))

    def optimizer(self, grid: Grid, rank: Rank) -> str:
        dp = f"_dp-{rank.dp}-of-{grid.dp}" if grid.zero else ""
        expert = "_exp-0-of-1" if self.expert_suffix else ""
        return f"optimizer/optimizer_pp-{rank.pp}-of-{grid.pp}{dp}_tp-{rank.tp}-of-{grid.tp}{expert}.pt"

    def schedulers(self, grid: Grid) -> dict[Rank, str]:
        if self.shared_scheduler:
            return {Rank(0, 0, 0): SHARED_SCHEDULER}
        return {
            rank: f"lr_scheduler/lr_scheduler_pp-{rank.pp}-of-{grid.pp}_tp-{rank.tp}-of-{grid.tp}_exp-0-of-1.pt"
            for rank in grid.ranks(dp=1)
        }


def random_path(grid: Grid, rank: Rank) -> str:
    return f"random/tp-{rank.tp}-of-{grid.tp}_dp-{rank.dp}-of-{grid.dp}_pp-{rank.pp}-of-{grid.pp}.pt"


class WeightName(NamedTuple):
    parameter: str
    shard: tuple[int, int] | None
    """(stage, TP rank)"""
    degrees: tuple[int, int] | None
    """(TP, PP)"""
    doubled_prefix: bool


def parse_weight(relative: str) -> WeightName | None:
    """From a path below `model/`."""
    *folders, file = relative.split("/")
    match = _WEIGHT.fullmatch(file)
    if not match or any("." in folder for folder in folders):
        return None
    if match["expert"]:
        raise UnsupportedError(f"model/{relative}: nanotron's expert parallelism is not supported")
    name = ".".join((*folders, match["doubled"] or match["leaf"]))
    if match["tp"] is None:
        return None if match["doubled"] else WeightName(name, None, None, False)
    shard, degrees = (int(match["stage"]), int(match["rank"])), (int(match["tp"]), int(match["pp"]))
    return WeightName(name, shard, degrees, bool(match["doubled"]))


def parse_optimizer(file: str) -> tuple[Grid, bool] | None:
    """Returns the grid, whose DP is named only under ZeRO-1, and whether the name has the experts' suffix."""
    match = _OPTIMIZER.fullmatch(file)
    if not match:
        return None
    if match["ep"] not in (None, "1"):
        raise UnsupportedError(f"optimizer/{file}: nanotron's expert parallelism is not supported")
    return Grid(int(match["tp"]), int(match["pp"]), int(match["dp"] or 1), bool(match["dp"])), bool(match["ep"])

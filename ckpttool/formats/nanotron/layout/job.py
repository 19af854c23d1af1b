"""Describes all that one save holds, and lays out the files that nanotron would write for it."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from math import prod
from typing import Any

import yaml

from ckpttool.containers.safetensors import safetensors_segments
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.containers.torch.write import torch_file, torch_segments
from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import Source
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.views import narrow
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.core.tensors import Role
from ckpttool.formats.nanotron import METADATA, MODEL_CONFIG, OPTIMIZER_CONFIG, RUN_CONFIG
from ckpttool.formats.nanotron.layout.architecture import Arrangement
from ckpttool.formats.nanotron.layout.documents import ZERO_OPTIMIZER, Document
from ckpttool.formats.nanotron.layout.names import Grid, Naming, Rank, random_path
from ckpttool.formats.nanotron.read.optimizer import MASTERS, Trained
from ckpttool.formats.nanotron.read.rank_state import LAMBDAS, RATES
from ckpttool.formats.nanotron.read.weights import DATA
from ckpttool.formats.nanotron.schema import RunConfig
from ckpttool.training.optimizers.state import step_tensor


@dataclass(frozen=True)
class Job:
    """This is also `Checkpoint.native`, without arrays. A part that is None or empty is not written."""

    version: str
    grid: Grid
    naming: Naming
    group_per_parameter: bool
    """Otherwise all parameters share one group."""
    arrangement: Arrangement
    arrays: Mapping[str, Mapping[str, Array]]
    """Whole tensors, by parameter and then by role."""
    trained: Mapping[str, Trained]
    model_config: Document
    scheduler: Mapping[str, Any] | None = None
    """A `LambdaLR` state with the distinct entries of each list. Where rates differ, the groups have their own."""
    metadata: Document | None = None
    run_config: Document | None = None
    random: Mapping[Rank, Source] = field(default_factory=dict)
    obstacle: str | None = None
    """Why the saved optimizer cannot be written again, if it cannot."""

    @property
    def metas(self) -> Document:
        return dict(self.metadata["metas"]) if self.metadata else {}

    @cached_property
    def settings(self) -> RunConfig:
        return RunConfig.of(self.run_config)

    @cached_property
    def has_masters(self) -> bool:
        return any(Role.MASTER in roles for roles in self.arrays.values())

    @property
    def has_moments(self) -> bool:
        return any(roles.keys() - {Role.MODEL, Role.MASTER} for roles in self.arrays.values())

    def held(self, rank: Rank) -> list[str]:
        """Without an optimizer, the parameters that one would hold."""
        names = self.arrangement.held[rank.pp, rank.tp]
        return [name for name in names if name in self.trained or not self.trained]

    def shard(self, name: str, role: str, tp_rank: int) -> Array:
        array, sharding = self.arrays[name][role], self.arrangement.weights[name]
        return sharding.slices[tp_rank].shard_of(array) if sharding else array

    def shard_shape(self, name: str, tp_rank: int) -> tuple[int, ...]:
        sharding = self.arrangement.weights[name]
        return sharding.slices[tp_rank].shape if sharding else self.arrays[name][Role.MODEL].shape

    def groups(self, rank: Rank) -> list[list[str]]:
        return [[name] for name in self.held(rank)] if self.group_per_parameter else [self.held(rank)]


def job_files(job: Job) -> Iterator[OutputFile]:
    """Relative to the step's folder."""
    if job.run_config:
        yield OutputFile.text(RUN_CONFIG, yaml.safe_dump(job.run_config))
    yield from _weight_files(job)
    if job.trained:
        yield OutputFile.text(OPTIMIZER_CONFIG, json.dumps(_optimizer_config(job)))
        for rank in job.grid.ranks(job.grid.optimizer_parts):
            yield OutputFile.lazy(job.naming.optimizer(job.grid, rank), partial(_optimizer_segments, job, rank))
    if job.scheduler:
        for rank, path in job.naming.schedulers(job.grid).items():
            yield torch_file(path, _scheduler_state(job, job.scheduler, rank))
    if job.metadata:
        yield OutputFile.text(METADATA, json.dumps(job.metadata, indent=2, sort_keys=True))
    yield from (OutputFile.copy(random_path(job.grid, rank), source) for rank, source in job.random.items())
    yield OutputFile.text(MODEL_CONFIG, json.dumps(job.model_config), commits=True)


def _weight_files(job: Job) -> Iterator[OutputFile]:
    for name, sharding in job.arrangement.weights.items():
        for rank in range(job.grid.tp if sharding else 1):
            header = sharding.slices[rank].header(job.version) if sharding else None
            path = job.naming.weight(name, job.grid, (sharding.stage, rank) if sharding else None)
            yield OutputFile.of(path, safetensors_segments({DATA: job.shard(name, Role.MODEL, rank)}, header))


def _optimizer_segments(job: Job, rank: Rank) -> list[Segment]:
    def part(name: str, role: str) -> Array:
        shard = job.shard(name, role, rank.tp)
        return narrow(flatten(shard), 0, *even_split(shard.size, job.grid.dp, rank.dp)) if job.grid.zero else shard

    mine = [name for name in job.held(rank) if prod(job.shard_shape(name, rank.tp)) > rank.dp]
    index = {name: position for position, name in enumerate(mine)}
    states = {}
    for name in mine:
        step = job.trained[name].step
        state = {} if step is None else {"step": step_tensor(step)}
        # Each is a tensor of its own: one array written twice would load as one, and be updated twice.
        state |= {r: TorchTensor(part(name, r)) for r in job.arrays[name] if r not in (Role.MODEL, Role.MASTER)}
        if state:
            states[index[name]] = state
    groups = [{**job.trained[g[0]].group, "params": [index[n] for n in g if n in index]} for g in job.groups(rank)]
    saved = {"state": states, "param_groups": groups, "names": {position: mine[position] for position in states}}
    if job.has_masters:
        saved[MASTERS] = {name: TorchTensor(part(name, Role.MASTER), requires_grad=True) for name in mine}
    return torch_segments(saved)


def _optimizer_config(job: Job) -> Document:
    grid, tables = job.grid, {}
    if grid.zero:  # as in nanotron, these describe the first rank only
        shapes = {name: job.shard_shape(name, 0) for name in job.held(Rank(0, 0, 0))}
        tables = {
            "param_name_to_dp_rank_offsets": {name: _runs(prod(shape), grid.dp) for name, shape in shapes.items()},
            "orig_param_shapes": {name: list(map(str, shape)) for name, shape in shapes.items()},
        }
    sizes = {"tp_size": grid.tp, "dp_size": grid.dp, "pp_size": grid.pp, "expert_parallel_size": 1}
    unsharded = "OptimizerFromGradientAccumulator" if job.has_masters else "NamedOptimizer"
    return {
        "type": ZERO_OPTIMIZER if grid.zero else unsharded,
        "parallelism": {key: str(size) for key, size in sizes.items()},
        "configs": tables,
    }


def _runs(length: int, dp: int) -> dict[str, Sequence[str]]:
    return {str(rank): list(map(str, even_split(length, dp, rank))) for rank in range(min(dp, length))}


def _scheduler_state(job: Job, distinct: Mapping[str, Any], rank: Rank) -> dict[str, Any]:
    firsts = [names[0] for names in job.groups(rank)]
    state = {**distinct, LAMBDAS: distinct[LAMBDAS][:1] * len(firsts)}
    for key, group_key in RATES.items():
        uniform = len(distinct[key]) == 1
        state[key] = [distinct[key][0] if uniform else job.trained[name].group[group_key] for name in firsts]
    return state

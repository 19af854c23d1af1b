"""Cuts whole tensors into the model and optimizer files of every rank."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from ckpttool.containers.pickle.walk import subclass_name
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.tiling import concatenate, pad
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.formats.draft import Draft
from ckpttool.formats.fsdp import FACTS, MODEL, OPTIMIZER, rank_file_name
from ckpttool.formats.fsdp.optimizer import Packing
from ckpttool.formats.fsdp.reader import SavedModel
from ckpttool.formats.fsdp.shares import SHARDED_TENSOR, Cut
from ckpttool.formats.fsdp.wrapping import Grid, Wrapper
from ckpttool.formats.plan import require_divisor
from ckpttool.training.optimizers.low_bit import Coder
from ckpttool.training.settings import Count, Settings

_Place = Callable[[Array, Cut | None], Any]


class GridSettings(Settings, frozen=True):
    replicate: Count | None = None


def grid_for(job: SavedModel, draft: Draft[GridSettings], usual_dp: int) -> Grid:
    if job.shards is None:
        cause = "these weights are not placed by FSDP alone, as under TP or EP"
        raise UnsupportedError(f"{cause}; convert --to dcp instead")
    had = job.ranks.world // job.shards if any(share.wrapper for share in job.shares.values()) else 1
    world, replicas = draft.request.dp or usual_dp, draft.settle("replicate", source=had)
    if draft.given.replicate is None and world % replicas:
        raise UsageError(f"the job keeps {had} replicas, which --dp {world} cannot; choose with --set replicate=N")
    require_divisor("replicate", replicas, {"ranks": world})
    strategy, size = "fsdp" if job.version == 1 else "fsdp2", world // replicas if replicas > 1 else -1
    draft.launch = {"strategy": strategy, "world size": world, "fsdp_size": size}
    return Grid(replicas, world // replicas)


@dataclass(frozen=True)
class Target:
    saved: SavedModel
    """It gives the state dicts their order, and the moments their packing."""
    job: SavedModel
    """It gives the placements, and their pickled form."""
    grid: Grid
    tensors: Mapping[str, Tensor]
    optimizer: Mapping[str, Any] | None
    """A state dict. Each field that is a role in `tensors` is taken from there."""
    coder: Coder

    def files(self, prefix: str) -> Iterator[OutputFile]:
        for kind in (MODEL, OPTIMIZER) if self.optimizer else (MODEL,):
            for rank in range(self.grid.world):
                path = prefix + rank_file_name(kind, self.grid.world, rank)
                yield OutputFile.lazy(path, partial(self._segments, kind, rank))
        facts = {**self.job.ranks.facts, "FSDP_version": self.job.version, "world_size": self.grid.world}
        yield OutputFile.text(prefix + FACTS, json.dumps(facts, indent=4), commits=True)

    def _wrapper(self, rank: int) -> Wrapper | None:
        if self.job.version == 1 and self.grid.shards == 1:
            return None  # FSDP1 then shards nothing, and saves and loads plain tensors
        pattern = next(filter(subclass_name, self.job.ranks.first[MODEL].values()), None)
        if pattern is None and self.grid.shards > 1:
            cause = "the weights are not sharded, so the job's mesh is unknown"
            raise UsageError(f"{cause}; --like PATH names a sharded save")
        if self.grid.replicas > 1 and subclass_name(pattern) == SHARDED_TENSOR:
            cause = "HSDP is written for a job with a device mesh only"
            raise UnsupportedError(f"{cause}; use --set replicate=1, or --like")
        return Wrapper(pattern, self.grid, rank) if pattern else None

    def _segments(self, kind: str, rank: int) -> list[Segment]:
        wrapper, label = self._wrapper(rank), f"the shards of rank {rank}"
        spelled = partial(self.coder.tensor, label) if kind == OPTIMIZER else lambda local: local

        @cache  # tied weights share their storage
        def place(array: Array, cut: Cut | None) -> Any:
            return wrapper.wrap(array, cut.axis, spelled) if wrapper and cut else array

        if kind == OPTIMIZER and self.optimizer:
            saved = {**self.optimizer, "state": dict(self._states(place, rank % self.grid.shards))}
            return torch_segments(self.coder.state_dict(saved, label))
        state = copy.copy(self.saved.ranks.first[MODEL])  # with its record of modules
        for name in self.saved.shares:
            state[name] = place(self.tensors[tensor_key(Role.MODEL, name)].array, self.job.shares[name].cut)
        return torch_segments(state)

    def _states(self, place: _Place, index: int) -> Iterator[tuple[Any, dict[str, Any]]]:
        """Yields each slot's state on one shard."""
        assert self.optimizer and self.saved.optimizer
        saved, shards = self.saved.optimizer, self.grid.shards
        for slot, fields in self.optimizer["state"].items():
            names, state = saved.names.get(slot, (str(slot),)), dict(fields)
            roles = [role for role in fields if tensor_key(role, names[0]) in self.tensors]
            part = saved.spans[names[0]].slice_of(shards, index) if saved.spans and roles else None
            for role in roles:
                arrays = [self.tensors[tensor_key(role, name)].array for name in names]
                if saved.packing is Packing.FLAT:
                    length = -(-(flat := concatenate(list(map(flatten, arrays)))).size // shards)
                    state[role] = narrow(pad(flat, 0, length * shards), 0, index * length, (index + 1) * length)
                elif part:
                    state[role] = narrow(flatten(arrays[0]), 0, *part) if shards > 1 else arrays[0]
                else:
                    share = self.job.shares[names[0]] if slot in saved.names else saved.fields[slot][role]
                    state[role] = place(arrays[0], share.cut)
            if part is None or range(*part):  # a rank keeps no state for a parameter of which it has no element
                yield slot, state

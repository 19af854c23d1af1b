"""The model and optimizer files of every rank, from whole tensors."""

from __future__ import annotations

import copy
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.torch.write import torch_segments
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.tiling import concatenate, pad
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.output_files import OutputFile, Segment
from ckpttool.formats.draft import Draft
from ckpttool.formats.fsdp import FACTS, MODEL, OPTIMIZER, rank_file_name
from ckpttool.formats.fsdp.model import SavedModel
from ckpttool.formats.fsdp.naming import Slot
from ckpttool.formats.fsdp.optimizer import Packing
from ckpttool.formats.fsdp.shares import SHARDED_TENSOR, wrapper_of
from ckpttool.formats.fsdp.spans import Span
from ckpttool.formats.fsdp.wrapping import Grid, Wrapper
from ckpttool.formats.plan import require_divisor
from ckpttool.training.settings import Count, Settings


class GridSettings(Settings, frozen=True):
    replicate: Count | None = None


@dataclass(frozen=True)
class Sharded:
    """Stands in a state dict for a DTensor or a ShardedTensor."""

    array: Array
    axis: int


@dataclass(frozen=True)
class Flat:
    """Stands in a state dict for a rank's even slice of these arrays, joined."""

    arrays: Sequence[Array]


@dataclass(frozen=True)
class Sliced:
    """Stands in a state dict for what falls to a rank of one parameter within a flat one."""

    array: Array
    span: Span


def grid_for(job: SavedModel, draft: Draft[GridSettings], usual_dp: int) -> Grid:
    if job.shards is None:
        cause = "these weights are not placed by FSDP alone, as under TP or EP"
        raise UnsupportedError(f"{cause}; convert --to dcp instead")
    had = job.ranks.world // job.shards if any(share.wrapper for share in job.shares.values()) else 1
    world, replicas = draft.request.dp or usual_dp, draft.settle("replicate", source=had)
    if draft.given.replicate is None and world % replicas:
        raise UsageError(f"the job keeps {had} replicas, which --dp {world} cannot; choose with --set replicate=N")
    require_divisor("replicate", replicas, {"ranks": world})
    return Grid(replicas, world // replicas)


def launch_settings(job: SavedModel, grid: Grid) -> dict[str, Any]:
    strategy = "fsdp" if job.version == 1 else "fsdp2"
    return {"strategy": strategy, "world size": grid.world, "fsdp_size": grid.shards if grid.replicas > 1 else -1}


def weights_as(job: SavedModel, arrays: Mapping[str, Array], placed_as: SavedModel) -> Any:
    """The job's state dict, with its order and its record of modules, over these values."""
    state = copy.copy(job.ranks.first[MODEL])
    for name in job.shares:
        cut = placed_as.shares[name].cut
        state[name] = Sharded(arrays[name], cut.axis) if cut else arrays[name]
    return state


def moment_as(job: SavedModel, slot: Slot, role: str, arrays: Sequence[Array], placed_as: SavedModel) -> Any:
    assert job.optimizer is not None
    names, packing = job.optimizer.names.get(slot), job.optimizer.packing
    if packing is Packing.FLAT:
        return Flat(arrays)
    if names and job.optimizer.spans:
        return Sliced(arrays[0], job.optimizer.spans[names[0]])
    cut = (placed_as.shares[names[0]] if names else job.optimizer.fields[slot][role]).cut
    return Sharded(arrays[0], cut.axis) if cut else arrays[0]


def why_not_cut(job: SavedModel) -> str | None:
    """Why this job's optimizer state cannot be laid out anew, if it cannot."""
    if job.optimizer and job.version == 1 and job.optimizer.packing is not Packing.FLAT and not job.optimizer.spans:
        return "the files do not settle how use_orig_params aligns the parameters, though convert --to dcp keeps it"
    if job.optimizer and job.version == 1 and not job.optimizer.names:
        return "its flat parameters fit no wrapping of the model, so their padding is not known"
    return None


def model_files(prefix: str, states: Mapping[str, Any], job: SavedModel, grid: Grid) -> Iterator[OutputFile]:
    """`states` go by kind of file. `job` gives the pickled form."""
    pattern = _pattern(job, grid)
    for kind, state in states.items():
        for rank in range(grid.world):
            segments = partial(_segments, _held_by(state, grid, rank) if kind == OPTIMIZER else state, pattern)
            yield OutputFile.lazy(prefix + rank_file_name(kind, grid.world, rank), partial(segments, grid, rank))
    facts = {**job.ranks.facts, "FSDP_version": job.version, "world_size": grid.world}
    yield OutputFile.text(prefix + FACTS, json.dumps(facts, indent=4), commits=True)


def _pattern(job: SavedModel, grid: Grid) -> Inert | None:
    if job.version == 1 and grid.shards == 1:
        return None  # FSDP1 then shards nothing, and saves and loads plain tensors
    pattern: Inert | None = next(filter(wrapper_of, job.ranks.first[MODEL].values()), None)
    if pattern is None and grid.shards > 1:
        raise UsageError("the weights are not sharded, so the job's mesh is unknown; --like PATH names a sharded save")
    if grid.replicas > 1 and wrapper_of(pattern) == SHARDED_TENSOR:
        raise UnsupportedError("HSDP is written for a job with a device mesh only; use --set replicate=1, or --like")
    return pattern


def _held_by(optimizer: Mapping[str, Any], grid: Grid, rank: int) -> dict[str, Any]:
    """A rank keeps no state for a parameter of which it has no element."""

    def is_empty(value: Any) -> bool:
        return isinstance(value, Sliced) and not range(*value.span.slice_of(grid.shards, rank % grid.shards))

    state = {slot: fields for slot, fields in optimizer["state"].items() if not any(map(is_empty, fields.values()))}
    return {**optimizer, "state": state}


def _segments(state: Any, pattern: Inert | None, grid: Grid, rank: int) -> list[Segment]:
    wrapper = Wrapper(pattern, grid, rank) if pattern else None
    wrapped: dict[Sharded, Any] = {}  # tied weights share their storage

    def local(value: Any) -> Any:
        if isinstance(value, Flat):
            return _slice(value.arrays, grid.shards, rank % grid.shards)
        if isinstance(value, Sliced):
            part = value.span.slice_of(grid.shards, rank % grid.shards)
            return narrow(flatten(value.array), 0, *part) if grid.shards > 1 else value.array
        if not isinstance(value, Sharded):
            return value
        if value not in wrapped:
            wrapped[value] = wrapper.wrap(value.array, value.axis) if wrapper else value.array
        return wrapped[value]

    return torch_segments(_mapped(state, local))


def _slice(arrays: Sequence[Array], shards: int, index: int) -> Array:
    flat = concatenate([flatten(array) for array in arrays])
    length = -(-flat.size // shards)
    return narrow(pad(flat, 0, length * shards), 0, index * length, (index + 1) * length)


def _mapped(value: Any, change: Callable[[Any], Any]) -> Any:
    if not isinstance(value, dict):
        return change(value)
    changed = copy.copy(value)
    changed.update({key: _mapped(inner, change) for key, inner in value.items()})
    return changed

"""Reads `optimizer/`.

The files say nothing of slices: each tensor is laid out like the weight shard of the same name and TP rank. ZeRO-1
flattens that shard and cuts it into DP runs, and a rank whose run is empty leaves the parameter out.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from math import prod
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.containers.torch.tensors import TorchTensor
from ckpttool.core.arrays.boxes import Shape, even_split
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.engine.fetch import number
from ckpttool.formats.common.agreement import all_disagreements, disagreements
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT, UNREAD_ENTRIES, Unknown, other_entries
from ckpttool.formats.common.reading import Reading, as_damage, mismatch, missing_rank_files, stop_at
from ckpttool.formats.common.shards import as_tiles
from ckpttool.formats.nanotron.layout.architecture import Arrangement
from ckpttool.formats.nanotron.layout.names import Grid, Naming, Rank
from ckpttool.formats.nanotron.read.weights import Weight
from ckpttool.storage.files import File
from ckpttool.training.optimizers.registry import must_fit_weight

MASTERS = "gradient_accumulator"
"""Despite its name, this entry holds the fp32 master weights."""


@dataclass(frozen=True)
class Trained:
    """What the optimizer knows of one parameter, besides tensors."""

    group: Mapping[str, Any]
    """Its torch parameter group, without `params`."""
    step: int | None
    """None before the first update, and for an optimizer that does not count."""


@dataclass(frozen=True)
class RankFile:
    file: File
    trained: Mapping[str, Trained]
    """In the order of their indices."""
    arrays: Mapping[str, Mapping[str, Array]]
    """By parameter, then by role."""
    group_sizes: tuple[int, ...]

    @property
    def obstacle(self) -> str | None:
        """Says why the file cannot be laid out anew. A parameter that never had a gradient has no name in it."""
        if sum(self.group_sizes) > len(self.trained):
            return f"{self.file.path} has parameters that were never updated, and so have no name"
        is_mixed = len(self.group_sizes) > 1 and max(self.group_sizes) > 1
        return f"{self.file.path} has neither one parameter group nor one for each parameter" if is_mixed else None


@dataclass
class Optimizer:
    ranks: dict[Rank, RankFile] = field(default_factory=dict)
    trained: dict[str, Trained] = field(default_factory=dict)
    tensors: list[Tensor] = field(default_factory=list)


def read_optimizer(
    reading: Reading, grid: Grid, naming: Naming, weights: Mapping[str, Weight], expected: Arrangement | None
) -> Optimizer:
    """`expected` gives names to a file that was saved before the first step, which may have none."""
    folder, paths = reading.folder, {rank: naming.optimizer(grid, rank) for rank in grid.ranks(grid.optimizer_parts)}
    stop_at(missing_rank_files(folder, grid.numbered(paths), grid.size), *reading.findings)
    optimizer = Optimizer()
    for rank, path in paths.items():
        order = expected.held[rank.pp, rank.tp] if expected else ()
        order = tuple(name for name in order if prod(weights[name].shard_shape(rank.tp)) > rank.dp)
        optimizer.ranks[rank] = _read_file(reading, folder.require(path), order)
    holders = nested((name, rank, file) for rank, file in optimizer.ranks.items() for name in file.trained)

    message = "has no file of a weight that the optimizer trains"
    lost = {n: folder.path_of(naming.weight(n, grid, None).rpartition("/")[0]) for n in holders if n not in weights}
    faults = (Finding(Code.TENSOR_MISSING, message, at, (tensor_key(Role.MODEL, name),)) for name, at in lost.items())
    stop_at(faults, *reading.findings)
    reading.findings += _disagreements(optimizer.ranks, holders)
    roles = dict.fromkeys(role for file in optimizer.ranks.values() for held in file.arrays.values() for role in held)
    is_foreign = any(state.part is Part.OPTIMIZER for state in reading.unknown)
    for name in (name for name in weights if name in holders):
        optimizer.trained[name] = next(iter(holders[name].values())).trained[name]
        # An optimizer that is not known may keep other state for one parameter than for another.
        for role in next(iter(holders[name].values())).arrays[name] if is_foreign else roles:
            optimizer.tensors.append(_tensor(role, name, weights[name], list(holders[name]), optimizer.ranks, grid))
    return optimizer


def _read_file(reading: Reading, file: File, usual_order: Sequence[str]) -> RankFile:
    stored = reading.open(file)
    with as_damage("is not a nanotron optimizer's state", file.path):
        groups, states, masters = stored.value["param_groups"], stored.value["state"], stored.value.get(MASTERS) or {}
        settings = [{key: number(value) for key, value in group.items() if key != "params"} for group in groups]
        by_index = {index: own for group, own in zip(groups, settings, strict=True) for index in group["params"]}
        # `names` lists only parameters that have been updated.
        fallback = list(masters or (() if states else usual_order))
        names = {**(dict(enumerate(fallback)) if len(fallback) == len(by_index) else {}), **stored.value["names"]}
        if len(set(names.values())) < len(names) or states.keys() - names.keys() or masters.keys() - names.values():
            raise ValueError("its names, state and masters do not list the same parameters")
        trained, arrays, stem = {}, {}, file.name.removesuffix(".pt")
        reading.unknown += [
            Unknown(f"{stem}.{key}", value, UNREAD_ENTRIES, Part.OPTIMIZER)
            for key, value in other_entries(stored.value, ("param_groups", "state", "names", MASTERS)).items()
            if holds_tensors(value)
        ]
        for index, name in sorted(names.items()):
            state = {**({Role.MASTER: masters[name]} if name in masters else {}), **states.get(index, {})}
            step = state.pop("step", None)
            trained[str(name)] = Trained(by_index[index], None if step is None else int(number(step)))
            arrays[str(name)] = _by_element(state)
            rest = other_entries(state, arrays[str(name)])
            reading.unknown += [Unknown(f"{stem}.{name}.{k}", rest[k], NOT_BY_ELEMENT, Part.OPTIMIZER) for k in rest]
        return RankFile(file, trained, arrays, tuple(len(group["params"]) for group in groups))


def _by_element(state: Mapping[str, Any]) -> dict[str, Array]:
    """The tensors that are laid out like the weight. A master or a moment must be, and is otherwise damaged."""
    arrays = {role: value.data for role, value in state.items() if isinstance(value, TorchTensor)}
    usual = list(filter(must_fit_weight, arrays))
    shapes = {array.shape for array in arrays.values()}
    shapes = {arrays[usual[0]].shape} if usual else shapes - {()} if len(shapes - {()}) == 1 else set()
    return {role: array for role, array in arrays.items() if role in usual or array.shape in shapes}


def _tensor(
    role: str, name: str, weight: Weight, holders: Sequence[Rank], files: Mapping[Rank, RankFile], grid: Grid
) -> Tensor:
    key, sharding = tensor_key(role, name), weight.sharding

    def run(rank: Rank, shape: Shape) -> Array:
        array, file = files[rank].arrays.get(name, {}).get(role), files[rank].file
        if array is None:
            raise damaged(Code.TENSOR_MISSING, "lacks its part of a tensor", file.path, key)
        dtype = files[holders[0]].arrays[name].get(role, array).dtype
        if array.shape != shape or array.dtype is not dtype:
            raise mismatch(f"has {array.dtype} {list(array.shape)} where {dtype} {list(shape)} belongs", file, key)
        return array

    def shard(stage: int, tp_rank: int) -> Array:
        shape = weight.shard_shape(tp_rank)
        if not grid.zero:
            return run(Rank(stage, 0, tp_rank), shape)
        bounds = [even_split(prod(shape), grid.dp, dp_rank) for dp_rank in range(min(grid.dp, prod(shape)))]
        runs = [run(Rank(stage, dp_rank, tp_rank), (stop - start,)) for dp_rank, (start, stop) in enumerate(bounds)]
        return reshape(concatenate(runs), shape)

    if sharding is None:
        first, *copies = (shard(*place) for place in dict.fromkeys((rank.pp, rank.tp) for rank in holders))
    else:
        stages = dict.fromkeys((sharding.stage, *(rank.pp for rank in holders)))
        if sharding.stage >= grid.pp:
            raise mismatch("names a stage that does not exist", weight.file, key)
        first, *copies = (sharding.assembled([shard(stage, rank) for rank in range(grid.tp)]) for stage in stages)
    return Tensor(role, name, first, replicas=as_tiles(*copies))


def _disagreements(files: Mapping[Rank, RankFile], holders: Mapping[str, Mapping[Rank, RankFile]]) -> Iterator[Finding]:
    steps = {f.file.path: max(t.step or 0 for t in f.trained.values()) for f in files.values() if f.trained}
    if odd := list(disagreements("optimizer step", steps)):
        yield from odd  # such a file also has another learning rate, which would only repeat this
        return
    for name, held in holders.items():
        first, *others = (file.trained[name] for file in held.values())
        if any(other != first for other in others):
            values = {f.file.path: {"step": (t := f.trained[name]).step, **t.group} for f in held.values()}
            keys = [key for value in values.values() for key in value]
            found = all_disagreements({path: {k: plain(own.get(k)) for k in keys} for path, own in values.items()})
            yield from (replace(finding, tensors=(tensor_key(Role.MODEL, name),)) for finding in found)


def misordered(optimizer: Optimizer, expected: Arrangement, code: Code) -> Iterator[Finding]:
    """nanotron compares names as a set and then loads by position, so another order goes unnoticed there."""
    for rank, file in optimizer.ranks.items():
        wanted = [name for name in expected.held[rank.pp, rank.tp] if name in optimizer.trained]
        if rank.dp:
            wanted = [name for name in wanted if name in file.trained]
        if absent := [tensor_key(Role.MODEL, name) for name in wanted if name not in file.trained]:
            yield Finding(Code.TENSOR_MISSING, "lacks parameters of its stage", file.file.path, tuple(absent))
        elif wanted != list(file.trained):
            message = "lists parameters in another order than the model's, and nanotron assigns moments by position"
            yield Finding(code, message, file.file.path)

"""Joins the model-parallel ranks into one model."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from ckpttool.core.arrays.boxes import replaced
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Kind, Role, Tensor
from ckpttool.formats.common.reading import mismatch
from ckpttool.formats.common.shards import Assembled, as_tiles
from ckpttool.formats.deepspeed.layout.job import Group, Split, owner_of
from ckpttool.formats.deepspeed.layout.splits import UnknownSplitError, find_splits, placed, shard_name
from ckpttool.formats.deepspeed.read.context import Reading, comparable, looks_like
from ckpttool.formats.deepspeed.read.ranks import Rank
from ckpttool.training.optimizers.registry import moment_of
from ckpttool.training.schedules import group_schedules


def stage_copy(name: str, use: int) -> str:
    """The name of a tied module's parameter on a later stage, if DeepSpeed does not keep the two equal."""
    return f"{name}@{use}"


def merge_ranks(reading: Reading, ranks: Sequence[Rank], tp: int) -> tuple[dict[str, Tensor], dict[str, Split] | None]:
    stages = [ranks[first : first + tp] for first in range(0, len(ranks), tp)]
    splits = _splits(reading, stages) if tp > 1 else {}
    tensors: dict[str, Tensor] = {}
    uses: dict[str, int] = {}
    for stage in stages:
        joined = {tensor.key: tensor for tensor in _join_stage(stage, splits)}
        apart = _untied(reading, tensors, joined)
        for name in {tensor.name for tensor in joined.values()}:
            uses[name] = uses.get(name, -1) + 1
        for key, tensor in joined.items():
            if (held := tensors.setdefault(key, tensor)) is tensor or tensor.role == Role.MODEL:
                continue  # a tied weight comes from the same file on every stage
            if tensor.name in apart:
                copy = replace(tensor, name=stage_copy(tensor.name, uses[tensor.name]))
                tensors[copy.key] = copy
            else:
                copies = as_tiles(tensor.array) + tensor.replicas
                tensors[key] = replace(held, replicas=held.replicas + copies)
    return tensors, splits


def _splits(reading: Reading, stages: Sequence[Sequence[Rank]]) -> dict[str, Split] | None:
    splits: dict[str, Split] = {}
    try:
        for stage in stages:
            shards = collected((tensor.name, tensor) for rank in stage for tensor in rank.weights)
            for name in (name for name, by_rank in shards.items() if len(by_rank) < len(stage)):
                raise UnknownSplitError(name)
            splits |= find_splits(reading, stage[0].model.saved.get("universal_checkpoint_info"), shards)
    except UnknownSplitError as error:
        reading.assume(
            f"nothing records how tensor parallelism cut {error}, so each rank's shards are kept apart, "
            f"under names such as {shard_name(str(error), 0)}"
        )
        return None
    return splits


def _join_stage(stage: Sequence[Rank], splits: Mapping[str, Split] | None) -> Iterator[Tensor]:
    held = [{t.key: t for t in (*rank.weights, *(rank.optimizer.tensors if rank.optimizer else ()))} for rank in stage]
    if len(stage) == 1:
        yield from held[0].values()
        return
    if splits is None:
        for tp_rank, tensor in ((tp_rank, t) for tp_rank, own in enumerate(held) for t in own.values()):
            owner = tensor.alias_of and shard_name(tensor.alias_of, tp_rank)
            yield replace(tensor, name=shard_name(tensor.name, tp_rank), alias_of=owner)
        return
    joined: dict[tuple[str, str], Array] = {}
    for key, first in {key: tensor for own in reversed(held) for key, tensor in own.items()}.items():
        how = splits.get(first.alias_of or first.name)
        tiles: list[Tile] = []
        replicas: list[Tile] = []
        for tp_rank, own in enumerate(held):
            if how is not None and not how.runs[tp_rank]:
                continue
            if key not in own or own[key].dtype is not first.dtype:
                raise mismatch("lacks a tensor that other tensor-parallel ranks have", stage[tp_rank].model.file, key)
            tiles += placed(own[key].array, how, tp_rank)
            replicas += (tile for copy in own[key].replicas for tile in placed(copy.array, how, tp_rank))
        shape = first.shape if how is None else replaced(first.shape, how.axis, how.length)
        whole = Assembled.of(first.dtype, shape, tiles)
        # Buffers may rightly differ between ranks, and copies of a computed weight would only repeat its master's.
        kept = () if first.kind is Kind.BUFFER or not first.is_stored else (*whole.replicas, *replicas)
        array = joined.setdefault((first.role, first.alias_of or first.name), whole.array)
        yield replace(first, array=array, replicas=kept)


def _untied(reading: Reading, earlier: Mapping[str, Tensor], stage: Mapping[str, Tensor]) -> set[str]:
    """DeepSpeed keeps only the declared attributes of a tied module equal: its main weight, and perhaps more."""
    moments = (t for key, t in stage.items() if key in earlier and moment_of(t.role) == 1)
    pairs = {t.name: (t.array, earlier[t.key].array) for t in moments}
    main = {owner_of(name): name for name in sorted(pairs, key=lambda name: pairs[name][0].size)}
    doubtful = pairs.keys() - main.values()
    if doubtful and not reading.options.resolve:
        reading.unresolved = True
        return set()
    return {name for name in doubtful if not looks_like(*pairs[name])}


def merge_groups(ranks: Sequence[Rank], tp: int) -> tuple[Group, ...]:
    """A stage leaves out the groups in which it has no parameter, so they are matched by their settings."""
    stages = [_keyed_groups(rank) for rank in ranks[::tp]]
    order: list[Any] = []
    for groups in sorted(stages, key=len, reverse=True):
        at = min((order.index(key) for key in groups if key in order), default=len(order))
        for key in groups:
            if key not in order:
                order.insert(at, key)
            at = order.index(key) + 1
    merged = []
    for key in order:
        parts = [groups[key] for groups in stages if key in groups]
        merged.append(replace(parts[0], names=tuple(dict.fromkeys(name for part in parts for name in part.names))))
    return tuple(merged)


def _keyed_groups(rank: Rank) -> dict[tuple[str, int], Group]:
    groups = rank.optimizer.groups if rank.optimizer else []
    schedules = group_schedules(rank.model.saved.get("lr_scheduler"), len(groups))
    keys = [repr(comparable(group.settings)) for group in groups]
    return {(key, keys[:at].count(key)): replace(groups[at], schedule=schedules[at]) for at, key in enumerate(keys)}


def scheduler_of_groups(scheduler: Any, groups: Sequence[Group]) -> Any:
    """The scheduler's state in a job that has these groups."""
    keys = [key for key in groups[0].schedule if all(key in group.schedule for group in groups)] if groups else []
    return {**scheduler, **{key: [group.schedule[key] for group in groups] for key in keys}} if keys else scheduler

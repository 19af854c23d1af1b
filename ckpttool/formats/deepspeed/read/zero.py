"""Reads the optimizer files of one model-parallel rank: stages 1 to 3 and BF16_Optimizer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod
from typing import Any

import numpy as np

from ckpttool.containers.torch.read import in_turn
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Role
from ckpttool.formats.common.agreement import all_disagreements
from ckpttool.formats.common.opaque import OWN_SCALARS, other_entries
from ckpttool.formats.common.reading import mismatch, stop_at
from ckpttool.formats.deepspeed.layout import muon
from ckpttool.formats.deepspeed.layout.experts import expert_ranks, global_name
from ckpttool.formats.deepspeed.layout.job import Experts, Group, Wrapper
from ckpttool.formats.deepspeed.layout.optimizer_state import OptimizerState, StoredState, torch_groups, unread_entries
from ckpttool.formats.deepspeed.layout.partitions import FlatGroup, Gathered, share_of, undo_round_robin
from ckpttool.formats.deepspeed.read.context import Reading, comparable, entry
from ckpttool.formats.deepspeed.read.model_file import shapes_by_group
from ckpttool.storage.files import File
from ckpttool.training.optimizers.builtin import FOLLOW_THE_STEP, RECOMPUTED

Shapes = Sequence[Mapping[str, Shape]]


@dataclass(frozen=True)
class _Partition(StoredState):
    """One rank's flat tensors of one group, or at stage 3 of one sub-group."""

    master: Array
    padding: int | None
    listed: Sequence[str] | None
    """The parameters that its slice mapping names, in the optimizer's order."""


@dataclass(frozen=True)
class Shards:
    first: Mapping[str, Any]
    """Rank 0's file, whole."""
    wrapper: Wrapper
    groups: Sequence[tuple[Mapping[str, Any], int]]
    """Each group's settings, and how many flat tensors it has."""
    partitions: Sequence[Sequence[_Partition]]
    """By flat tensor, then by rank."""
    file: File

    @property
    def saved(self) -> Mapping[str, Any]:
        return entry(self.first, "optimizer_state_dict", dict, self.file)

    @property
    def param_shapes(self) -> Shapes | None:
        """Where early releases kept the names."""
        return shapes_by_group(self.first.get("param_shapes"), self.file)

    @property
    def counts(self) -> list[int]:
        """Into how many partitions each flat tensor is cut: fewer than there are ranks, if it holds experts."""
        dp = len(self.partitions[0]) if self.partitions else 1
        counts = self.saved.get("partition_count", dp)
        counts = counts if isinstance(counts, list) else [counts] * len(self.partitions)
        if len(counts) != len(self.partitions) or not all(type(n) is int and n > 0 and dp % n == 0 for n in counts):
            raise mismatch(f"is one of {counts} partitions, but the model file has {dp} ranks", self.file)
        return counts

    def around(self) -> OptimizerState:
        return OptimizerState.around(self.saved, self.wrapper, self.file)

    def joined_masters(self, experts: Experts | None) -> list[Array]:
        """Of a group of experts, the first ranks' own."""
        return [
            concatenate([by_rank[rank].master for rank in expert_ranks(experts, len(by_rank), len(by_rank) // n, 0)])
            for by_rank, n in zip(self.partitions, self.counts, strict=True)
        ]


def read_shards(reading: Reading, files: Sequence[File]) -> Shards:
    facts: dict[str, dict[str, Any]] = {}
    shards: list[Shards] = []
    partitions: list[list[_Partition]] = []
    for file in in_turn(files):
        shard = _read_shard(reading.load(file), file)
        beside = other_entries(shard.first, ("optimizer_state_dict", "ds_config", "param_shapes"))
        reading.unknown += (*unread_entries(shard.saved, file), *unread_entries(beside, file))
        if not shards:
            shards, partitions = [shard], [[] for _ in shard.partitions]
        if (shard.wrapper, len(shard.partitions)) != (shards[0].wrapper, len(partitions)):
            raise mismatch(f"was saved by another optimizer or with other groups than {files[0].name}", file)
        counts = shard.saved.get("partition_count", len(files))
        if max(counts if isinstance(counts, list) else [counts], default=len(files)) > len(files):
            raise mismatch(f"is one of {counts} partitions, but the model file has {len(files)} ranks", file)
        for by_rank, (partition,) in zip(partitions, shard.partitions, strict=True):
            by_rank.append(partition)
        facts[file.path] = _shared_facts(shard)
    reading.findings += all_disagreements(facts)
    return Shards(shards[0].first, shards[0].wrapper, shards[0].groups, partitions, files[0])


def _read_shard(whole: Mapping[str, Any], file: File) -> Shards:
    saved = entry(whole, "optimizer_state_dict", dict, file)
    if "ds_zero_partition_groups" in saved or "local_sub_partitions_of_fp32_groups" in saved:
        raise UnsupportedError(f"{file.path} was saved with AutoEP or by the first, retired ZeRO-1")
    if "fp32_flat_groups" in saved:
        wrapper, masters = Wrapper.STAGE3, entry(saved, "fp32_flat_groups", list, file)
        groups = torch_groups(saved.get("optimizer_state_dict"), file)
    elif isinstance(saved.get("base_optimizer_state"), list):
        wrapper, masters = Wrapper.ELASTIC, entry(saved, "single_partition_of_fp32_groups", list, file)
        groups = [({}, [state]) for state in saved["base_optimizer_state"]]
    else:
        wrapper = Wrapper.ZERO if "loss_scaler" in saved or "zero_stage" in saved else Wrapper.BF16
        masters = entry(saved, "single_partition_of_fp32_groups", list, file)
        groups = torch_groups(saved.get("base_optimizer_state"), file)
    states = [state for _, members in groups for state in members]
    if len(states) != len(masters) or not all(isinstance(flat, Array) and len(flat.shape) == 1 for flat in masters):
        raise mismatch(f"needs one flat master for each of its {len(states)} optimizer states", file)
    paddings = saved.get("group_paddings")
    paddings = paddings if isinstance(paddings, list) and len(paddings) == len(masters) else [None] * len(masters)
    mappings = saved.get("param_slice_mappings") or [None] * len(masters)
    listed = [None if mapping is None else list(mapping) for mapping in mappings]
    own = [settings for settings, members in groups for _ in members]
    columns = zip(own, states, masters, paddings, listed, strict=True)
    partitions = [[_Partition(file, number, *parts)] for number, parts in enumerate(columns)]
    return Shards(whole, wrapper, [(settings, len(members)) for settings, members in groups], partitions, file)


def _shared_facts(shard: Shards) -> dict[str, Any]:
    facts = {
        "Adam step": [comparable(part.state.get("step")) for (part,) in shard.partitions],
        "loss scale": comparable(shard.around().scaling.get("cur_scale")),
        "ds_version": comparable(shard.first.get("ds_version")),
        "partition_count": comparable(shard.saved.get("partition_count")),
    }
    for index, (settings, _) in enumerate(shard.groups):
        facts |= {f"{key} of group {index}": value for key, value in comparable(settings).items()}
    return facts


def name_stage3(shards: Shards, shapes: Shapes) -> OptimizerState:
    _require_one_table_each(shards, shapes)
    optimizer = shards.around()
    flats = iter(zip(shards.partitions, shapes, strict=True))
    for settings, count in shards.groups:
        cut = []
        for by_rank, table in (next(flats) for _ in range(count)):
            length = sum(share_of(prod(shape), len(by_rank)) for shape in table.values())
            arrays, scalars = _by_role(optimizer, by_rank, table, lambda _, n=length: (n,))  # type: ignore[misc]
            offset = 0
            for name, shape in table.items():
                whole = {role: reshape(Gathered(parts, offset, prod(shape)), shape) for role, parts in arrays.items()}
                optimizer.add(name, whole, scalars)
                offset += share_of(prod(shape), len(by_rank))
            cut.append(list(table))
        optimizer.groups.append(Group(settings, tuple(name for names in cut for name in names)))
        optimizer.sub_groups.append(cut)
    return optimizer


def name_flat(
    shards: Shards, shapes: Shapes, module_order: Sequence[str], experts: Experts | None, asked: bool
) -> OptimizerState:
    """`asked` says that the job's configuration, if it was saved, asks for round robin."""
    _require_one_table_each(shards, shapes)
    saved, dp = shards.saved, len(shards.partitions[0]) if shapes else 1
    optimizer, counts = shards.around(), shards.counts
    gaps = saved.get("param_alignment_paddings") or []
    optimizer.has_gaps = any(map(any, gaps))
    gaps = gaps if optimizer.has_gaps else [[0] * len(table) for table in shapes]
    if list(map(len, gaps)) != list(map(len, shapes)):
        raise mismatch("its alignment paddings do not fit the model file's parameters", shards.file)
    if shards.wrapper is not Wrapper.BF16:
        optimizer.round_robin = _shows_round_robin(saved, shapes, counts, module_order)
    permuted = asked if optimizer.round_robin is None else optimizer.round_robin

    for (settings, _), by_rank, table, count, after in zip(
        shards.groups, shards.partitions, shapes, counts, gaps, strict=True
    ):
        is_expert = experts is not None and (settings.get("moe") or count != dp)
        if count != dp and not is_expert:
            raise mismatch(f"is one of {count} partitions, but the model file has {dp} ranks", shards.file)
        ep, flat = dp // count, FlatGroup.of([prod(shape) for shape in table.values()], after, count)
        order = undo_round_robin(list(table), count) if permuted and shards.wrapper is not Wrapper.BF16 else table
        names = []
        for ep_rank in range(ep):
            holders = [by_rank[rank] for rank in expert_ranks(experts, dp, ep, ep_rank)]
            renamed = {name: global_name(experts, name, ep, ep_rank) for name in table}
            arrays, scalars = _join_flat(optimizer, holders, table, flat)
            optimizer.add_flat({renamed[name]: shape for name, shape in table.items()}, flat.starts, arrays, scalars)
            names += [renamed[name] for name in order]
        optimizer.groups.append(Group(settings, tuple(names), ep if is_expert else None))
    return optimizer


def _require_one_table_each(shards: Shards, shapes: Shapes) -> None:
    if len(shapes) != len(shards.partitions):
        message = f"has {len(shards.partitions)} flat tensors, but the model file lists parameters for {len(shapes)}"
        raise mismatch(message, shards.file)


def _join_flat(
    optimizer: OptimizerState, by_rank: Sequence[_Partition], table: Mapping[str, Shape], flat: FlatGroup
) -> tuple[dict[str, Array], dict[str, Any]]:
    total = flat.partition * flat.ranks - flat.length

    def lengths(rank: int) -> tuple[int, ...]:
        # Old releases book all padding on the last rank, where it can exceed the partition and turn the cut around.
        overdrawn = (len(range(flat.partition)[: flat.partition - total]),) if rank == flat.ranks - 1 else ()
        return (flat.filled(rank), flat.partition, *overdrawn)

    recorded = [part.padding for part in by_rank]
    spread = [flat.partition - flat.filled(rank) for rank in range(flat.ranks)]
    if None not in recorded and recorded not in (spread, [0] * (flat.ranks - 1) + [total]):
        message = "records {} elements of padding, where partition {} has {}; is it another rank's file?"
        odd = ((part, rank) for rank, part in enumerate(by_rank) if part.padding != spread[rank])
        stop_at(Finding(Code.LAYOUT_MISMATCH, message.format(p.padding, r, spread[r]), p.file.path) for p, r in odd)
    stored, sizes = [part.state.get(muon.MOMENTUM) for part in by_rank], list(map(prod, table.values()))
    if muon.is_muon(by_rank[0].settings) and (momenta := muon.as_partitions(stored, flat, sizes)):
        by_rank = [replace(p, state={**p.state, muon.MOMENTUM: own}) for p, own in zip(by_rank, momenta, strict=True)]
    arrays, scalars = _by_role(optimizer, by_rank, table, lengths)
    filled = {role: [narrow(part, 0, 0, flat.filled(r)) for r, part in enumerate(own)] for role, own in arrays.items()}
    return {role: concatenate(parts) for role, parts in filled.items()}, scalars


def _by_role(
    optimizer: OptimizerState,
    by_rank: Sequence[_Partition],
    table: Mapping[str, Shape],
    lengths: Callable[[int], Sequence[int]],
) -> tuple[dict[str, list[Array]], dict[str, Any]]:
    """Every rank's flat tensor of each role, and the scalars that all share. The rest is set aside, rank by rank.

    `lengths` gives those that a rank may have.
    """
    by_element = all(part.is_by_element(lengths(rank)) for rank, part in enumerate(by_rank))
    arrays: dict[str, list[Array]] = {}
    scalars: list[dict[str, Any]] = []
    for rank, part in enumerate(by_rank):
        allowed = lengths(rank)
        if part.master.size not in allowed:
            message = f"has a master of {part.master.size} elements where its parameters need {allowed[0]}"
            raise mismatch(message, part.file, *(f"{Role.MASTER}/{name}" for name in table))
        state, own_scalars = optimizer.understood(part, allowed, by_element)
        scalars.append(own_scalars)
        held = {Role.MASTER: part.master, **state}
        expected = {role: parts[0].dtype for role, parts in arrays.items()}
        if rank and {role: array.dtype for role, array in held.items()} != expected:
            message = f"its optimizer state is {sorted(held)}, or of other dtypes than {expected} on rank 0"
            raise mismatch(message, part.file)
        for role, array in held.items():
            arrays.setdefault(role, []).append(array)
    own = {key for held in scalars for key in held if not _is_shared(key, scalars)}
    for part in by_rank:
        optimizer.unknown += part.as_unknown({k: v for k, v in part.state.items() if k in own}, OWN_SCALARS)
    return arrays, other_entries(scalars[0], own)


def _is_shared(key: str, by_rank: Sequence[Mapping[str, Any]]) -> bool:
    """A scalar may be a sum over its partition. One rank alone cannot show that it is not."""
    held = (own.get(key) for own in by_rank)
    values = {repr(value.tolist() if isinstance(value, np.ndarray) else value) for value in held}
    return key in (*FOLLOW_THE_STEP, *RECOMPUTED) or values == {"None"} or len(values) == 1 < len(by_rank)


def _shows_round_robin(
    saved: Mapping[str, Any], shapes: Shapes, counts: Sequence[int], module_order: Sequence[str]
) -> bool | None:
    """`param_shapes` has the flat order. The configuration may be absent, and old releases ignore it at stage 1."""
    undone = [undo_round_robin(list(table), count) for table, count in zip(shapes, counts, strict=True)]
    if undone == [list(table) for table in shapes]:
        return None
    position = {name: index for index, name in enumerate(module_order)}

    def in_module_order(groups: Sequence[Any]) -> bool:
        return all(list(names) == sorted(names, key=lambda name: position.get(name, -1)) for names in groups)

    if in_module_order(shapes) != in_module_order(undone):
        return in_module_order(undone)
    # The slice mappings list rank 0's parameters in the optimizer's own order.
    mappings = zip(saved.get("param_slice_mappings") or (), shapes, strict=False)
    return any(list(mapping) != list(table)[: len(mapping)] for mapping, table in mappings) or None

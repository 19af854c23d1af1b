"""Works out which chunks a job would save at a topology, and which rank would write each.

Ranks form the mesh (pipeline, replicate, shard, tensor). TP cuts first, then FSDP cuts each TP piece, both as
`torch.chunk` does. Of several ranks with the same chunk, the one that has been given least so far writes it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from ckpttool.core.arrays.boxes import Box, Shape, ceil_split
from ckpttool.core.state import Topology
from ckpttool.formats.common.dcp_store.write import Chunk


@dataclass(frozen=True)
class Mesh:
    pp: int
    dp: int
    tp: int
    replicate: int = 1
    """HSDP: how many of the `dp` ranks hold each shard."""

    @property
    def ranks(self) -> int:
        return self.pp * self.dp * self.tp

    @property
    def topology(self) -> Topology:
        return Topology(tp=self.tp, pp=self.pp, dp=self.dp, ranks=self.ranks)


@dataclass(frozen=True)
class Placement:
    """Says how a tensor is cut. None for an axis means replicated, and None for the stage means every stage."""

    stage: int | None = None
    tp_axis: int | None = None
    shard_axis: int | None = None
    dp_rank: int | None = None
    """For state that one data-parallel rank alone has."""


EVERYWHERE = Placement()


@dataclass(frozen=True)
class Placed:
    placement: Placement
    shape: Shape = ()
    weight: int = 1
    """What torch counts against a rank for each chunk: the whole tensor's bytes, or 1 for another value."""


def holders(shape: Shape, placement: Placement, mesh: Mesh) -> dict[Box, list[int]]:
    """Returns each distinct chunk, and the ranks that hold it."""
    shards = mesh.dp // mesh.replicate
    stages = range(mesh.pp) if placement.stage is None else [placement.stage]
    dp_ranks = range(mesh.dp) if placement.dp_rank is None else [placement.dp_rank]
    pieces = [_cut(Box.whole(shape), placement.tp_axis, mesh.tp, t, shape) for t in range(mesh.tp)]
    by_start: dict[Shape, Box] = {}
    ranks: dict[Box, list[int]] = {}
    for stage in stages:
        for d in dp_ranks:
            for t, piece in enumerate(pieces):
                box = _cut(piece, placement.shard_axis, shards, d % shards, shape)
                # The index knows a chunk by its start, so empty chunks that start together are one.
                ranks.setdefault(by_start.setdefault(box.start, box), []).append((stage * mesh.dp + d) * mesh.tp + t)
    return ranks


def _cut(box: Box, axis: int | None, parts: int, index: int, shape: Shape) -> Box:
    if axis is None or not shape[axis]:
        return box
    start, stop = ceil_split(box.shape[axis], parts, index)
    origin = box.start[axis] if start < stop else shape[axis] - start
    return box.along(axis, origin + start, origin + stop)


def assign_chunks(items: Mapping[str, Placed], mesh: Mesh) -> dict[str, Sequence[Chunk]]:
    """Gives each chunk to one rank. `items` are in the order of the job's state dict."""
    by_first_holder: list[list[tuple[str, Box, list[int]]]] = [[] for _ in range(mesh.ranks)]
    known: dict[tuple[Shape, Placement], dict[Box, list[int]]] = {}
    for key, item in items.items():
        if (item.shape, item.placement) not in known:
            known[item.shape, item.placement] = holders(item.shape, item.placement, mesh)
        for box, ranks in known[item.shape, item.placement].items():
            by_first_holder[ranks[0]].append((key, box, ranks))
    load = [0] * mesh.ranks
    chunks: dict[str, list[Chunk]] = {key: [] for key in items}
    for held in by_first_holder:
        for key, box, ranks in held:
            writer = min(ranks, key=load.__getitem__) if len(ranks) > 1 else ranks[0]
            load[writer] += items[key].weight or 1
            chunks[key].append(Chunk(box, writer))
    return {key: sorted(found, key=lambda chunk: chunk.rank) for key, found in chunks.items()}

"""Lays tensors out under their `torch_dist` keys, in the chunks that Megatron's ranks would save."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import stack
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.grouping import grouped
from ckpttool.formats.common.dcp_store.write import Chunk, TensorEntry
from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.slots import Rank, Slot


def replica_count(grid: Grid, rank: Rank) -> int:
    return grid.replicas if rank.dense else grid.stage_ranks // (grid.etp * grid.ep)


def global_rank(grid: Grid, rank: Rank, replica: int) -> int:
    within = rank.tp + (grid.tp * replica if rank.dense else grid.etp * ((rank.ep or 0) + grid.ep * replica))
    return rank.pp * grid.stage_ranks + within


class WholeTensors:
    """Data-parallel ranks take turns at saving what they all hold."""

    def __init__(self, parameters: Mapping[str, Parameter], grid: Grid) -> None:
        self._grid = grid
        self._turns: Counter[Rank] = Counter()
        self._by_key = grouped(sorted(parameters.values(), key=lambda p: (p.section, p.layer)), lambda p: p.key)

    def entries(self, arrays: Mapping[str, Array], prefix: str = "") -> Iterator[tuple[str, TensorEntry]]:
        for key, layers in self._by_key.items():
            present = [arrays[parameter.name] for parameter in layers if parameter.name in arrays]
            if not present:
                continue
            if len(present) < len(layers):
                raise UnsupportedError(
                    f"only some layers of {key} are trained, and this optimizer format stores all layers as one "
                    "tensor; use --set optimizer_format=dp_reshardable"
                )
            chunks = [chunk for pair in zip(layers, present, strict=True) for chunk in self._chunks(*pair)]
            yield prefix + key, TensorEntry(stack(present) if layers[0].stacked else present[0], chunks)

    def _chunks(self, parameter: Parameter, array: Array) -> Iterator[Chunk]:
        for rank, boxes in self._shares(parameter, array):
            for box in boxes:
                replica = self._turns[rank] % replica_count(self._grid, rank)
                self._turns[rank] += 1
                stored = Box((parameter.layer, *box.start), (1, *box.shape)) if parameter.stacked else box
                yield Chunk(stored, global_rank(self._grid, rank, replica))

    def _shares(self, parameter: Parameter, array: Array) -> Iterator[tuple[Rank, Sequence[Box]]]:
        grid = self._grid
        stage = grid.stages.chunk_of(parameter) % grid.pp if grid.stages else 0
        parts = 1 if parameter.axis is None else grid.etp if parameter.is_expert else grid.tp
        if array.shape != parameter.shape:
            yield Rank(0, stage, None), [array.box]
        elif parameter.is_expert:
            count = parameter.shape[0]
            for expert, part in itertools.product(range(count), range(parts)):
                rank = Rank(part, stage, expert // (count // grid.ep), dense=False)
                yield rank, Slot(parameter, parameter.name, part, parts, expert).boxes
        else:
            for part in range(parts):
                yield Rank(part, stage, None), Slot(parameter, parameter.name, part, parts).boxes

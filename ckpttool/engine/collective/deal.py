"""Decides which rank reads each block of a checkpoint's files, and in which round."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ckpttool.core.arrays.dtypes import Values

if TYPE_CHECKING:
    from ckpttool.engine.collective.team import GroupTeam
    from ckpttool.engine.collective.windows import Need, Place
    from ckpttool.engine.strided import Border


class Turn(NamedTuple):
    reader: int
    round: int


class Blocks:
    """Numbers the blocks of all files. The files' sizes are enough for that, so all ranks agree without a word."""

    def __init__(self, file_sizes: Sequence[int], block: int) -> None:
        self.size = block
        self.sizes = [min(block, size - start) for size in file_sizes for start in range(0, size, block)]
        self._firsts = list(accumulate((-(-size // block) for size in file_sizes), initial=0))

    def number(self, file: int, record: int, position: int) -> int:
        """Returns the block for a position in the record that starts at the byte `record`.

        A record is cut from its own start, so that no element is cut. Each part counts to the block where it starts.
        """
        return self._firsts[file] + record // self.size + position // self.size

    def add(self, wanted: Values, need: Need) -> None:
        """Shares a need's bytes out among the blocks that it reaches."""
        (start, stop), size = need.extent, need.piece.box.size * need.dtype.itemsize
        first, last = (self.number(need.place.file, need.place.offset, at) for at in (start, stop - 1))
        if first == last:
            wanted[first] += size
            return
        edges = ((np.arange(last - first + 2) + start // self.size) * self.size).clip(start, stop)
        wanted[first : last + 1] += np.ceil(np.diff(edges) * (size / (stop - start))).astype(np.int64)

    def borders(self, place: Place, turns: Mapping[int, Turn]) -> Border:
        """Returns the places in a record where the turn changes."""
        first = self.number(place.file, place.offset, 0)

        def next_border(position: int) -> int:
            turn, block = turns[first + position // self.size], position // self.size + 1
            while turns.get(first + block) == turn:
                block += 1
            return block * self.size

        return next_border


def dealt(blocks: Blocks, wanted: Values, round_bytes: int, team: GroupTeam) -> dict[int, Turn]:
    """Gives a turn to each block that any rank wants. `wanted` has the bytes that this one wants of each."""
    # Among ranks that want as much, the favourite changes from block to block.
    numbers = np.arange(len(wanted))
    best = team.reduced(wanted * team.size + (team.rank + numbers) % team.size, "MAX")
    sizes = np.minimum(team.reduced(wanted, "SUM"), blocks.sizes)
    needed = np.flatnonzero(sizes)
    readers = even_readers(sizes[needed].tolist(), ((best - numbers) % team.size)[needed].tolist(), team.size)
    turns, before = {}, [0] * team.size
    for block, reader in zip(needed.tolist(), readers, strict=True):
        turns[block] = Turn(reader, before[reader] // round_bytes)
        before[reader] += blocks.sizes[block]
    return turns


def even_readers(sizes: Sequence[int], favourites: Sequence[int], ranks: int) -> list[int]:
    """A block goes to its favourite, which spares sending it, until that has its share. The rest go out in runs."""
    share, loads, readers, left = sum(sizes) / ranks, [0] * ranks, list(favourites), []
    for block, (size, rank) in enumerate(zip(sizes, favourites, strict=True)):
        if loads[rank] < share:
            loads[rank] += size
        else:
            left.append(block)
    rank = 0
    for block in left:
        while loads[rank] >= share:
            rank += 1
        readers[block] = rank
        loads[rank] += sizes[block]
    return readers

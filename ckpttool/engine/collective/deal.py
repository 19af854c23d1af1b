"""Decides which rank reads each block of a checkpoint's files and each stream in them, and in which round."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.grouping import collected
from ckpttool.engine.strided import Border, multiples_of

if TYPE_CHECKING:
    from ckpttool.engine.collective.team import GroupTeam
    from ckpttool.engine.collective.windows import Need, Place, Wish


class Turn(NamedTuple):
    reader: int
    round: int


class _Part(NamedTuple):
    """A part is a block's length of a stream."""

    place: Place
    number: int


class Blocks:
    """Numbers the blocks of all files. The files' sizes are enough for that, so all ranks agree without a word."""

    def __init__(self, file_sizes: Sequence[int], block: int, hashed: Mapping[int, int]) -> None:
        """`hashed` has, for some files, the bytes that go into one digest. One rank must read those."""
        self.size, self._hashed = block, hashed
        self.sizes = [min(block, size - start) for size in file_sizes for start in range(0, size, block)]
        self._firsts = list(accumulate((-(-size // block) for size in file_sizes), initial=0))
        spans = enumerate(pairwise(self._firsts))
        self.lots = [n for file, own in spans for n in range(*own, max(1, hashed.get(file, 0) // block))]
        """The first of each run of blocks that is dealt as one."""

    def number(self, place: Place, position: int) -> int:
        """Returns the block for a position in a record."""
        first, shift = self._grid(place)
        return first + (position + shift) // self.size

    def add(self, wanted: Values, need: Need) -> None:
        """Shares a need's bytes out among the blocks that it reaches."""
        (start, stop), size = need.extent, need.piece.box.size * need.dtype.itemsize
        block, shift = self._grid(need.place)
        first, last = (start + shift) // self.size, (stop + shift - 1) // self.size
        if first == last:
            wanted[block + first] += size
            return
        edges = (np.arange(first, last + 2) * self.size - shift).clip(start, stop)
        wanted[block + first : block + last + 1] += np.ceil(np.diff(edges) * (size / (stop - start))).astype(np.int64)

    def borders(self, place: Place, turns: Mapping[int, Turn]) -> Border:
        """Returns the places in a record where the turn changes."""
        first, shift = self._grid(place)

        def next_border(position: int) -> int:
            block = (position + shift) // self.size + 1
            turn = turns[first + block - 1]
            while turns.get(first + block) == turn:
                block += 1
            return block * self.size - shift

        return next_border

    def _grid(self, place: Place) -> tuple[int, int]:
        """Returns the block in which a record starts, and how far into it.

        A record is cut from its own start, which cuts fewer rows, unless the cuts must be those of a seal. Each part
        counts to the block where it starts.
        """
        block, shift = divmod(place.offset, self.size)
        return self._firsts[place.file] + block, shift if place.file in self._hashed else 0


def dealt_blocks(needs: Sequence[Need], blocks: Blocks, slab: int, team: GroupTeam) -> Iterator[tuple[Turn, Wish]]:
    """Cuts this rank's needs into wishes, each with the turn that serves it. A reader takes a `slab` in each round."""
    wanted = np.zeros(len(blocks.sizes), np.int64)
    for need in needs:
        blocks.add(wanted, need)
    sizes = np.minimum(team.reduced(wanted, "SUM"), blocks.sizes)
    # Among ranks that want as much, the favourite changes from lot to lot.
    lots, numbers = np.add.reduceat(sizes, blocks.lots), np.arange(len(blocks.lots))
    best = team.reduced(np.add.reduceat(wanted, blocks.lots) * team.size + (team.rank + numbers) % team.size, "MAX")
    readers, taken = (best - numbers) % team.size, np.flatnonzero(lots)
    readers[taken] = even_readers(lots[taken].tolist(), readers[taken].tolist(), team.size)
    needed = np.flatnonzero(sizes)
    of_blocks = readers[np.searchsorted(blocks.lots, needed, "right") - 1]
    turns, before = {}, [0] * team.size
    for block, reader in zip(needed.tolist(), of_blocks.tolist(), strict=True):
        turns[block] = Turn(reader, before[reader] // slab)
        before[reader] += blocks.sizes[block]
    wishes = (wish for need in needs for wish in need.wishes(blocks.size, blocks.borders(need.place, turns)))
    return ((turns[blocks.number(wish.place, wish.window.start)], wish) for wish in wishes)


def dealt_streams(needs: Sequence[Need], blocks: Blocks, slab: int, team: GroupTeam) -> Iterator[tuple[Turn, Wish]]:
    """Does the same for streams, which cannot be shared. Each goes whole with the block where its stored bytes start.

    Each rank gets one run of them. Only a reader learns of all its streams, so it says in which round each part comes.
    """
    stored = np.zeros(len(blocks.sizes), np.int64)
    for place in {need.place for need in needs}:
        stored[blocks.number(place, 0)] += place.length
    if not (stored := team.reduced(stored, "MAX")).any():
        return iter(())
    readers = ((stored.cumsum() - stored / 2) * team.size / stored.sum()).astype(int).tolist()
    wishes = [wish for need in needs for wish in need.wishes(blocks.size, multiples_of(blocks.size))]
    parts = [_Part(wish.place, wish.window.start // blocks.size) for wish in wishes]
    asked = team.swapped(collected((readers[blocks.number(part.place, 0)], part) for part in dict.fromkeys(parts)))
    rounds, before = {}, 0
    for part in sorted({part for own in asked.values() for part in own}, key=lambda own: (own.place[:3], own.number)):
        assert part.place.packing is not None
        rounds[part] = before // slab
        before += min(blocks.size, part.place.packing.size - part.number * blocks.size)
    told = team.swapped({rank: [(part, rounds[part]) for part in own] for rank, own in asked.items()})
    turns = {part: Turn(reader, number) for reader, own in told.items() for part, number in own}
    return zip(map(turns.__getitem__, parts), wishes, strict=True)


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

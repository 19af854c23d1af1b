"""Fills the tensors of all ranks, while each stored byte is read by one of them.

Each rank tells the reader of a block which windows it wants of it. In each round a rank then reads a slab of its
blocks, moves that to the device, cuts out what the others want, and swaps with them. Threads read the next slab
meanwhile. No rank ever knows more than its own wishes and those that it serves.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.distributed as dist

from ckpttool.containers.compressed import in_one_pass
from ckpttool.core.grouping import collected
from ckpttool.engine.collective.deal import Blocks, Turn, dealt_blocks, dealt_streams
from ckpttool.engine.collective.reader import Read, Reader
from ckpttool.engine.collective.team import GroupTeam
from ckpttool.engine.collective.windows import Need, Place, Target, Window, Wish, aligned, fill_alone, lowered

BLOCK, _MOST_BLOCKS = 1 << 20, 1 << 17
"""Bytes of a file that one rank reads. Small blocks more often go to the rank that wants them, but every rank lists
them all, so those of a large checkpoint grow up to a slab."""
SLAB = 16 << 20
"""Bytes of blocks that a rank takes in one round."""
MESSAGES = 64 << 20
"""Bytes that a rank sends, or receives, in one collective. A slab that many ranks want takes several."""
_Wanted = tuple[int, Place, Window]
"""A rank, and what it wants."""


class _Read(NamedTuple):
    place: Place
    start: int
    stop: int
    at: int
    """The position in the slab."""
    memory: memoryview | None = None
    """That of one of this rank's tensors, if the bytes go straight there and not into the slab."""


class _Copy(NamedTuple):
    source: Window
    target: Any
    """A part of a job's tensor, or a window on the outgoing messages."""


@dataclass
class _Round:
    reads: list[_Read] = field(default_factory=list)
    direct: list[_Read] = field(default_factory=list)
    size: int = 0
    given: dict[int, list[Window]] = field(default_factory=dict)
    """What each rank wants of the slab."""
    taken: dict[int, list[Wish]] = field(default_factory=dict)
    """What this rank wants of each rank's slab, in the order in which that gives it."""


@dataclass
class _Messages:
    """The messages of one collective, in one direction. They lie end to end, by rank."""

    sizes: list[int]
    copies: list[_Copy] = field(default_factory=list)
    size: int = 0

    def add(self, rank: int, window: Window) -> Window:
        packed = window.packed(self.size)
        self.sizes[rank] += window.packed_size
        self.size += window.packed_size
        return packed


@torch.no_grad()  # type: ignore[untyped-decorator, unused-ignore]
def fill(targets: Sequence[Target], reader: Reader, team: GroupTeam) -> int:
    """Returns the bytes that this rank read for the job. They are in the reader's ledger, and not yet judged."""
    numbers = {file: number for number, file in enumerate(reader.files)}
    sizes = [file.size for file in reader.files]
    blocks = Blocks(sizes, min(SLAB, BLOCK << (sum(sizes) // (BLOCK * _MOST_BLOCKS)).bit_length()), reader.hashed)
    with in_one_pass():
        parts = [part for target in targets for part in lowered(target, numbers, blocks.size)]
    plain, packed = list[Need](), list[Need]()
    for part in parts:
        if isinstance(part, Need):
            (packed if part.place.packing else plain).append(part)
        else:
            fill_alone(part, reader.gatherer)
    rounds = _planned(chain(dealt_blocks(plain, blocks, SLAB, team), dealt_streams(packed, blocks, SLAB, team)), team)
    device = team.device or next((t.tensor.device for t in targets if t.tensor.device.type != "cpu"), "cpu")
    _Rounds(rounds, torch.device(device), reader, team).run()
    reads = [read for own in rounds for read in (*own.reads, *own.direct)]
    streams = {read.place for read in reads if read.place.packing}
    return sum(read.stop - read.start for read in reads if not read.place.packing) + sum(own.length for own in streams)


def _planned(wishes: Iterable[tuple[Turn, Wish]], team: GroupTeam) -> list[_Round]:
    rounds = defaultdict[int, _Round](_Round)
    requests: dict[int, list[tuple[int, Place, Window]]] = {}
    for (reader, number), wish in wishes:
        rounds[number].taken.setdefault(reader, []).append(wish)
        requests.setdefault(reader, []).append((number, wish.place, wish.window))
    count = max(team.exchange("rounds", max(rounds, default=-1))) + 1
    asked = team.swapped(requests)
    served = collected((number, (rank, place, window)) for rank, own in asked.items() for number, place, window in own)
    for number, own in served.items():
        _lay_out_slab(rounds[number], _not_read_in_place(rounds[number], own, team.rank))
    return [rounds[number] for number in range(count)]


def _not_read_in_place(slab: _Round, wanted: Sequence[_Wanted], rank: int) -> list[_Wanted]:
    """Bytes that no one else wants, and that a tensor on the host takes as they lie, need no slab. Returns the rest."""
    order = _in_file_order(wanted)
    shared, reach = set[int](), order[0]
    for index in order[1:]:
        (_, place, window), (_, last_place, last) = wanted[index], wanted[reach]
        shared |= {index, reach} if place == last_place and window.start < last.stop else set()
        reach = reach if place == last_place and window.stop < last.stop else index
    own = dict(
        zip((i for i, (asker, _, _) in enumerate(wanted) if asker == rank), slab.taken.get(rank, ()), strict=True)
    )
    direct = {index: memory for index, wish in own.items() if index not in shared and (memory := wish.memory)}
    for index in (index for index in order if index in direct):
        _, place, window = wanted[index]
        slab.direct.append(_Read(place, window.start, window.stop, 0, direct[index]))
    slab.taken[rank] = [wish for index, wish in own.items() if index not in direct]
    return [each for index, each in enumerate(wanted) if index not in direct]


def _in_file_order(wanted: Sequence[_Wanted]) -> list[int]:
    return sorted(range(len(wanted)), key=lambda index: (wanted[index][1][:3], wanted[index][2].start))


def _lay_out_slab(slab: _Round, wanted: Sequence[_Wanted]) -> None:
    """Joins windows that touch or overlap, as those of replicas and of a split by columns do, into one read."""
    moved: dict[int, Window] = {}
    last = None
    for index in _in_file_order(wanted):
        _, place, window = wanted[index]
        if place == last and window.start <= (read := slab.reads[-1]).stop:
            slab.reads[-1] = read = read._replace(stop=max(read.stop, window.stop))
        else:
            # An element lies at a multiple of its size in the slab, as it does in the record.
            at = aligned(slab.size) + window.start % aligned(1)
            slab.reads.append(read := _Read(place, window.start, window.stop, at))
        moved[index] = window._replace(start=read.at + window.start - read.start)
        last, slab.size = place, read.at + read.stop - read.start
    slab.given = collected((rank, moved[index]) for index, (rank, _, _) in enumerate(wanted))


class _Rounds:
    """Has all its memory before the first round. A rank that fails after that goes on swapping, so that none hangs."""

    def __init__(self, rounds: Sequence[_Round], device: Any, reader: Reader, team: GroupTeam) -> None:
        self._rounds, self._reader, self._team = rounds, reader, team
        self._error: Exception | None = None
        traffic = np.array([self._traffic(own) for own in rounds], np.int64)
        counts = (-(-team.reduced(traffic, "MAX") // MESSAGES)).tolist()
        self._swaps = [[self._swap(own, i, n) for i in range(n)] for own, n in zip(rounds, counts, strict=True)]

        def buffer(sizes: Iterable[int], **where: Any) -> Any:
            return torch.empty(max(sizes, default=0), dtype=torch.uint8, **where)

        slabs, is_host = [own.size for own in rounds], device.type == "cpu"
        self._host = [buffer(slabs[first::2], device="cpu", pin_memory=not is_host) for first in range(2)]
        self._slab = None if is_host else buffer(slabs, device=device)
        self._outgoing = buffer((out.size for swaps in self._swaps for out, _ in swaps), device=device)
        self._incoming = buffer((into.size for swaps in self._swaps for _, into in swaps), device=device)

    def run(self) -> None:
        self._team.exchange("buffers", None)
        with self._team.collective():
            reading = self._start_reads(0)
            for number in range(len(self._rounds)):
                ahead = self._start_reads(number + 1)
                self._serve(number, self._arrived(number, reading))
                reading = ahead
        if self._error:
            raise self._error
        self._reader.finish()

    def _traffic(self, own: _Round) -> int:
        sent = sum(window.packed_size for _, window in self._of_others(own.given))
        return max(sent, sum(wish.window.packed_size for _, wish in self._of_others(own.taken)))

    def _of_others(self, by_rank: Mapping[int, Sequence[Any]]) -> Iterator[tuple[int, Any]]:
        return ((rank, item) for rank in sorted(by_rank) if rank != self._team.rank for item in by_rank[rank])

    def _swap(self, own: _Round, index: int, count: int) -> tuple[_Messages, _Messages]:
        """Lays out one of a round's collectives. Sender and receiver cut each window in the same way."""
        out, into = _Messages([0] * self._team.size), _Messages([0] * self._team.size)
        for rank, window in self._of_others(own.given):
            part, box = window.part(index, count)
            out.copies += [_Copy(part, out.add(rank, part))] if box.size else []
        for rank, wish in self._of_others(own.taken):
            part, box = wish.window.part(index, count)
            into.copies += [_Copy(into.add(rank, part), wish.tensor[box.slices])] if box.size else []
        return out, into

    @contextmanager
    def _keeping_errors(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._error = self._error or error

    def _start_reads(self, number: int) -> list[Future[None]]:
        if self._error or number >= len(self._rounds):
            return []
        host, own = self._host[number % 2].numpy().data, self._rounds[number]
        return self._reader.start(
            Read(place, low, (memory or host)[at + low - start :][: min(BLOCK, stop - low)])
            for place, start, stop, at, memory in (*own.reads, *own.direct)
            for low in range(start, stop, BLOCK)
        )

    def _arrived(self, number: int, reading: Sequence[Future[None]]) -> Any:
        """Returns the slab on the device. The copy there is waited for, since the host's buffer is used again."""
        slab = self._host[number % 2][: self._rounds[number].size]
        for read in reading:
            with self._keeping_errors():
                read.result()
        with self._keeping_errors():
            if self._slab is not None and not self._error:
                return self._slab[: len(slab)].copy_(slab)
        return slab

    def _serve(self, number: int, slab: Any) -> None:
        own, team = self._rounds[number], self._team
        pairs = zip(own.given.get(team.rank, ()), own.taken.get(team.rank, ()), strict=True)
        kept = (_Copy(window, wish.tensor) for window, wish in pairs)
        for out, into in self._swaps[number]:
            sent, received = self._outgoing[: out.size], self._incoming[: into.size]
            self._copy(slab, (_Copy(source, target.of(sent)) for source, target in out.copies))
            swapping = dist.all_to_all_single(received, sent, into.sizes, out.sizes, team.group, async_op=True)
            self._copy(slab, kept)  # beside the first swap, which uses them up
            swapping.wait()
            self._copy(received, into.copies)
        self._copy(slab, kept)

    def _copy(self, buffer: Any, copies: Iterable[_Copy]) -> None:
        """Each copy slices, permutes and casts at once."""
        with self._keeping_errors():
            for source, target in () if self._error else copies:
                target.detach().copy_(source.of(buffer))  # a mere view of an inference tensor is read-only

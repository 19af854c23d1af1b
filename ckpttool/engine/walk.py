"""Walks through one file, window by window. Each is read once, for the hashers, the ledger and the observers."""

from __future__ import annotations

import threading
from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from functools import partial
from math import lcm
from operator import itemgetter
from typing import NamedTuple, TypeGuard

import numpy as np

from ckpttool.containers.compressed import Inflated
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.dtypes import FLOAT32, UINT8, Values
from ckpttool.core.arrays.formulas import Counterpart, Relation
from ckpttool.core.arrays.lazy import Unopened
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.engine.batches import UNSCREENED, Batch
from ckpttool.engine.checksums.digests import BlockHasher, Hashing
from ckpttool.engine.gather import BAND, Gatherer
from ckpttool.engine.placements import Band, Observer, Placement
from ckpttool.engine.screening import Screening, screened_moments, screened_together
from ckpttool.engine.small_chunks import Chunk, SmallChunks
from ckpttool.engine.workers import Task, Workers

UNIT = 32 << 20
"""Bytes of a file that one worker takes at a time."""
_FRAMING = 4096
"""So few bytes between two tensors were read as their containers were opened. `settle` reads any that a CRC lacks."""
Digests = dict[tuple[Source, Hashing], dict[int, str]]


class _Run(NamedTuple):
    start: int
    stop: int
    placement: Placement
    box: Box
    partner: Placement | None = None


_Wanted = _Run | Chunk


@dataclass
class Contents:
    """This lists what is wanted from one file."""

    runs: list[_Run] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    hashings: Sequence[Hashing] = ()
    read_along: list[tuple[int, int]] = field(default_factory=list)
    """Ranges that are read with their partners, so that the walk can leave them out."""

    def add(self, placement: Placement, record: Record, partner: Placement | None, is_read_along: bool) -> None:
        if isinstance(record, Unopened):
            self.runs.append(_Run(record.offset, record.offset + record.length, placement, placement.piece.box))
        elif is_read_along:
            runs = _runs(placement, record, None)
            self.read_along.append((runs[0].start, runs[-1].stop))
        else:
            self.runs += _runs(placement, record, partner)

    def windows(self, start: int, stop: int, runs: Sequence[_Wanted]) -> Iterator[tuple[int, int, list[_Wanted]]]:
        """Yields the windows of a range, around what is read along."""
        first = max(0, bisect_right(self.read_along, start, key=lambda extent: extent[0]) - 1)
        for low, high in self.read_along[first : bisect_left(self.read_along, stop, key=lambda extent: extent[0])]:
            before = bisect_left(runs, low, key=lambda run: run.start)
            if before or low - start > _FRAMING:
                yield from _windows(start, low, runs[:before])
            start, runs = max(start, high), runs[before:]
        yield from _windows(start, stop, runs)


def _is_open(run: _Wanted) -> TypeGuard[_Run]:
    return type(run) is _Run and not isinstance(run.placement.piece.origin, Unopened)


def _runs(placement: Placement, record: Record, partner: Placement | None) -> list[_Run]:
    itemsize = placement.tensor.dtype.itemsize
    start = record.offset + placement.piece.offset * itemsize
    if (size := placement.piece.box.size * itemsize) <= BAND:
        return [_Run(start, start + size, placement, placement.piece.box, partner)]
    return [_Run(start, start := start + box.size * itemsize, placement, box, partner) for box in placement.bands(BAND)]


def _windows(start: int, stop: int, runs: Sequence[_Wanted]) -> Iterator[tuple[int, int, list[_Wanted]]]:
    """Yields windows that cover [start, stop) and hold each run whole. The last run may reach beyond `stop`."""
    covered, index = start, 0
    while covered < stop or index < len(runs):
        low = min(covered, runs[index].start) if index < len(runs) else covered
        first = index
        while index < len(runs) and runs[index].stop <= low + BAND:
            index += 1
        inside = list(runs[first:index])
        high = min(low + BAND, runs[index].start if index < len(runs) else stop)
        high = max([high, *(run.stop for run in inside)])
        yield low, high, inside
        covered = max(covered, high)


class Walk:
    def __init__(
        self,
        observers: Sequence[Observer],
        pairs: Mapping[str, Counterpart],
        chunks: SmallChunks,
        gatherer: Gatherer,
        workers: Workers,
        screening: Screening | None = None,
    ) -> None:
        self._chunks, self._screening = chunks, screening
        self._observers, self._pairs, self._gatherer, self._progress = observers, pairs, gatherer, workers.progress
        # Small chunks are nearly all Python. Threads that took turns at each call of NumPy would only lose time.
        self._turn = nullcontext() if workers.uses_store else threading.Lock()
        self.digests: Digests = {}
        self.faults: list[Finding] = []
        self.scattered: list[Placement] = []
        """Those that have to be gathered, as they do not lie in a file in their own order."""
        self.recognised: dict[Source, array[int]] = {}
        """The offsets of the small chunks that need no further look."""

    def tasks(self, source: Source, contents: Contents) -> Iterator[Task]:
        runs = sorted(contents.runs, key=lambda run: run.start)
        contents.records = sorted(dict.fromkeys(contents.records), key=lambda record: record.offset)
        contents.read_along.sort()
        self.recognised[source] = array("q")
        for hashing in contents.hashings:
            self.digests[source, hashing] = {}
        # A unit holds whole blocks, so that one worker hashes each.
        blocks = lcm(*(hashing.block_size for hashing in contents.hashings))
        unit = blocks * max(1, UNIT // blocks)
        for start in range(0, source.size, unit):
            low, high = (bisect_left(runs, at, key=lambda run: run.start) for at in (start, start + unit))
            stop = min(start + unit, source.size)
            yield partial(self._read_unit, source, start, stop, runs[low:high], contents)

    def _read_unit(self, source: Source, start: int, stop: int, runs: Sequence[_Run], contents: Contents) -> None:
        hashers, hashed = [BlockHasher(hashing) for hashing in contents.hashings], start
        wanted: list[_Wanted] = [*runs, *self._chunks.starting_in(source, start, stop)]
        wanted.sort(key=itemgetter(0))
        with self._gatherer.batch() as batch:
            for low, high, inside in contents.windows(start, stop, wanted):
                with batch.memory(UINT8, high - low, low) as window:
                    source.read_into(low, window.data)
                    for hasher in hashers:
                        hasher.update(window.data[hashed - low : max(0, stop - low)])
                    hashed = max(hashed, high)
                    self._account(contents.records, low, window.data)
                    if inside:
                        self._observe(inside, low, window, batch)
        for hashing, hasher in zip(contents.hashings, hashers, strict=True):
            self.digests[source, hashing].update(enumerate(hasher.digests(), start // hashing.block_size))
        self._progress.advance(stop - start)

    def _observe(self, runs: Sequence[_Wanted], position: int, window: Values, batch: Batch) -> None:
        if small := [run for run in runs if not _is_open(run)]:
            with self._turn:
                self._observe_small(small, position, window, batch)
        for run in filter(_is_open, runs if len(small) < len(runs) else ()):
            values = window[run.start - position : run.stop - position].view(run.placement.tensor.dtype.numpy)
            if run.partner is None:
                self._offer(Band(run.placement, run.box, values), batch)
                continue
            with batch.memory(run.partner.tensor.dtype, run.box.size) as theirs:
                _, record, first, _ = run.partner.piece.narrowed(run.box)
                assert isinstance(record, Record)  # only such pieces are paired
                record.source.read_into(record.offset + first * theirs.itemsize, data := theirs.view(np.uint8).data)
                self._gatherer.ledger.note(record, first * theirs.itemsize, data)
                self._offer_pair(run, values, run.partner, theirs, batch)

    def _offer_pair(self, run: _Run, values: Values, partner: Placement, theirs: Values, batch: Batch) -> None:
        own = other = UNSCREENED
        if not self._screening and (wanted := self._pairs[run.placement.tensor.key]).relation is Relation.BOUNDS:
            with self._gatherer.scratch(FLOAT32, len(values)) as scratch:
                own, other = screened_moments(values, theirs, wanted.limit, scratch)
        self._offer(Band(partner, run.box, theirs, None, other), batch, is_read_along=True)
        self._offer(Band(run.placement, run.box, values, theirs, own), batch)

    def _observe_small(self, runs: Sequence[_Wanted], position: int, window: Values, batch: Batch) -> None:
        bands = list(self._opened(runs, position, window.data))
        at_hand = {(own.tensor.key, box): values for own, box, values in bands if not own.is_replica}
        wanted = [self._pairs.get(own.tensor.key) for own, _, _ in bands]
        partners = [own and at_hand.get((own.key, box)) for own, (_, box, _) in zip(wanted, bands, strict=True)]
        found = [UNSCREENED] * len(bands)
        if not self._screening:
            found = screened_together([values for _, _, values in bands], partners, wanted, self._gatherer)
        for band, partner, screened in zip(bands, partners, found, strict=True):
            self._offer(Band(*band, partner, screened), batch)

    def _opened(
        self, runs: Sequence[_Wanted], position: int, data: memoryview
    ) -> Iterator[tuple[Placement, Box, Values]]:
        """Opens containers that lie whole in the window."""
        for run in runs:
            content = data[run.start - position : run.stop - position]
            try:
                if type(run) is Chunk and (placement := run.recognised(content)):
                    self.recognised[run.source].append(run.start)
                else:
                    placement = run.placement.opened(content)
            except DamagedError as error:
                self.faults += error.findings
                continue
            box, record, first, _ = placement.piece
            if not isinstance(record, Record) or isinstance(record.source, Inflated):
                self.scattered.append(placement)
                continue
            at, dtype = record.offset - position, placement.tensor.array.dtype
            self._gatherer.ledger.note(record, 0, data[at : at + record.length])
            yield placement, box, np.frombuffer(data, dtype.numpy, box.size, at + first * dtype.itemsize)

    def _offer(self, band: Band, batch: Batch, is_read_along: bool = False) -> None:
        if self._screening:
            self._screening.show(band, batch, self._show, is_read_along)
        else:
            self._show(band)

    def _show(self, band: Band) -> None:
        for observer in self._observers:
            observer(band)

    def _account(self, records: Sequence[Record], position: int, data: memoryview) -> None:
        first = max(0, bisect_right(records, position, key=lambda record: record.offset) - 1)
        for record in records[first : bisect_left(records, position + len(data), key=lambda record: record.offset)]:
            low, high = max(position, record.offset), min(position + len(data), record.offset + record.length)
            if low < high:
                self._gatherer.ledger.note(record, low - record.offset, data[low - position : high - position])

"""Makes one pass over a checkpoint's bytes, in file order.

Each window of a file is read once and shown to everything that wants it: the block hashers, the CRC ledger, and the
observers of the tensor elements in it. Padding lies in no piece, so no observer sees it.
"""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from math import lcm
from typing import NamedTuple

from ckpttool.containers.compressed import Inflated
from ckpttool.core.arrays.boxes import Box, bands, is_row_major
from ckpttool.core.arrays.dtypes import UINT8, Values
from ckpttool.core.arrays.lazy import Computed
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.core.grouping import grouped
from ckpttool.engine.checksums.digests import BlockHasher, Hashing
from ckpttool.engine.distributed.nodes import holders_of
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.gather import BAND, WINDOW, Gatherer
from ckpttool.engine.placements import Placement
from ckpttool.engine.workers import Task, Workers
from ckpttool.storage.files import File

_UNIT = 32 << 20
_WORTH_PAIRING = 1 << 14
"""Elements. For fewer, a read of their own costs more than reading them twice."""


class Band(NamedTuple):
    """A band has elements of one stored copy of a tensor. `values` is flat, and valid only while it is observed."""

    placement: Placement
    box: Box
    values: Values
    partner: Values | None = None
    """The same box of the tensor that this one is paired with, if the scan has read that along."""


Observer = Callable[[Band], None]
Digests = dict[tuple[Source, Hashing], dict[int, str]]


class _Run(NamedTuple):
    start: int
    stop: int
    placement: Placement
    box: Box
    partner: Placement | None = None


@dataclass
class _Contents:
    """This lists what is wanted from one file."""

    runs: list[_Run] = field(default_factory=list)
    records: list[Record] = field(default_factory=list)
    hashings: Sequence[Hashing] = ()
    read_along: list[tuple[int, int]] = field(default_factory=list)
    """Ranges that are read with their partners, so that the walk can leave them out."""

    def windows(self, start: int, stop: int, runs: Sequence[_Run]) -> Iterator[tuple[int, int, list[_Run]]]:
        """Yields the windows of a range, around what is read along."""
        first = max(0, bisect_right(self.read_along, start, key=lambda extent: extent[0]) - 1)
        for low, high in self.read_along[first : bisect_left(self.read_along, stop, key=lambda extent: extent[0])]:
            before = bisect_left(runs, low, key=lambda run: run.start)
            yield from _windows(start, low, runs[:before])
            start, runs = max(start, high), runs[before:]
        yield from _windows(start, stop, runs)


def scan(
    placements: Iterable[Placement],
    records: Iterable[Record],
    hashings: Mapping[Source, Sequence[Hashing]],
    observers: Sequence[Observer],
    gatherer: Gatherer,
    workers: Workers,
    pairs: Mapping[str, str] | None = None,
    faults: list[Finding] | None = None,
) -> Digests:
    """Afterwards the ledger has a verdict on every record. Returns the digests that were asked for, by block.

    In a team, that holds for this rank's share of the files: those on its own node, if they are on nodes.
    A stream that does not decompress is added to `faults`, if that is given, and the scan goes on.
    """
    files = {source: _Contents(hashings=wanted) for source, wanted in hashings.items()}
    for record in dict.fromkeys(records):
        if record.crc is not None and record.length:
            files.setdefault(record.source, _Contents()).records.append(record)
    scattered, dense = [], []
    for placement in placements:
        origin = placement.piece.origin
        if isinstance(origin, Computed) or not is_row_major(placement.piece.box.shape, placement.piece.strides):
            scattered.append(placement)
        else:
            dense.append((placement, origin))
    partners = _partners(dense, pairs or {}, hashings, workers.team)
    read_along = set(map(id, partners.values()))
    for placement, record in dense:
        contents, runs = (
            files.setdefault(record.source, _Contents()),
            _runs(placement, record, partners.get(id(placement))),
        )
        if id(placement) in read_along:
            contents.read_along.append((runs[0].start, runs[-1].stop))
        else:
            contents.runs += runs

    if workers.team.size > 1:
        files, scattered = _share(files, scattered, workers.team)
    walk = _Walk(observers, gatherer, workers)
    workers.progress.begin("verify", sum(source.size for source in files))
    workers.run(
        _tolerant(task, source, (run.placement for run in contents.runs), faults)
        for source, contents in files.items()
        for task in walk.tasks(source, contents)
    )
    observe_placements(scattered, observers, gatherer, workers, faults)
    return walk.digests


def _tolerant(task: Task, source: object, placements: Iterable[Placement], faults: list[Finding] | None) -> Task:
    if faults is None or not isinstance(source, Inflated):
        return task

    def run() -> None:
        try:
            task()
        except DamagedError as error:
            keys = tuple(dict.fromkeys(placement.tensor.key for placement in placements))
            faults.extend(replace(finding, tensors=keys) for finding in error.findings)

    return run


def _partners(
    dense: Sequence[tuple[Placement, Record]], pairs: Mapping[str, str], hashed: Container[Source], team: Team
) -> dict[int, Placement]:
    """Finds the pieces to read along with others, by the id of those. A file that is hashed must be read in order."""
    large = {
        (placement.tensor.key, placement.piece.box): (placement, record.source)
        for placement, record in dense
        if placement.piece.box.size > _WORTH_PAIRING and not placement.is_replica and isinstance(record.source, File)
    }
    found = (
        (own, source, *large[pairs[key], box])
        for (key, box), (own, source) in large.items()
        if (pairs.get(key), box) in large
    )
    return {
        id(own): other for own, here, other, there in found if there not in hashed and (team.size == 1 or here == there)
    }


def _share(
    files: Mapping[Source, _Contents], scattered: Sequence[Placement], team: Team
) -> tuple[dict[Source, _Contents], list[Placement]]:
    """Returns this rank's share. It goes by path, which the compressed streams within a file have too."""
    by_path = grouped(files, lambda source: source.path)
    paths = team.share(
        sorted(by_path), lambda path: sum(s.size for s in by_path[path]), lambda path: holders_of(by_path[path][0])
    )
    mine = team.share(
        scattered,
        lambda placement: placement.piece.box.size,
        lambda placement: holders_of(origin.source) if isinstance(origin := placement.piece.origin, Record) else None,
    )
    return {source: files[source] for path in paths for source in by_path[path]}, mine


def observe_placements(
    placements: Iterable[Placement],
    observers: Sequence[Observer],
    gatherer: Gatherer,
    workers: Workers,
    faults: list[Finding] | None = None,
) -> None:
    """Shows the observers some pieces, and reads nothing else."""

    def observe(placement: Placement, box: Box) -> None:
        with gatherer.values(placement.copy.array, box.relative_to(placement.copy.start)) as values:
            for observer in observers:
                observer(Band(placement, box, values))

    workers.run(
        _tolerant(
            partial(observe, placement, box), getattr(placement.piece.origin, "source", None), [placement], faults
        )
        for placement in placements
        for box in _boxes(placement, WINDOW)
    )


def settle(records: Iterable[Record], gatherer: Gatherer, workers: Workers) -> None:
    """Reads what the ledger still lacks of these records."""

    def read(record: Record, start: int, stop: int) -> None:
        with gatherer.scratch(UINT8, WINDOW) as window:
            for at in range(start, stop, WINDOW):
                gatherer.read(record, at, window.data[: stop - at])

    workers.run(
        partial(read, record, start, min(start + _UNIT, high))
        for record in dict.fromkeys(records)
        for low, high in gatherer.ledger.unread(record)
        for start in range(low, high, _UNIT)
    )


def _boxes(placement: Placement, most_bytes: int) -> Iterator[Box]:
    return bands(placement.piece.box, most_bytes // placement.tensor.dtype.itemsize)


def _runs(placement: Placement, record: Record, partner: Placement | None) -> list[_Run]:
    itemsize = placement.tensor.dtype.itemsize
    start = record.offset + placement.piece.offset * itemsize
    return [
        _Run(start, start := start + box.size * itemsize, placement, box, partner) for box in _boxes(placement, BAND)
    ]


def _windows(start: int, stop: int, runs: Sequence[_Run]) -> Iterator[tuple[int, int, list[_Run]]]:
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


class _Walk:
    def __init__(self, observers: Sequence[Observer], gatherer: Gatherer, workers: Workers) -> None:
        self._observers, self._gatherer, self._progress = observers, gatherer, workers.progress
        self.digests: Digests = {}

    def tasks(self, source: Source, contents: _Contents) -> Iterator[Task]:
        runs = sorted(contents.runs, key=lambda run: run.start)
        contents.records.sort(key=lambda record: record.offset)
        contents.read_along.sort()
        for hashing in contents.hashings:
            self.digests[source, hashing] = {}
        # A unit holds whole blocks, so that one worker hashes each.
        blocks = lcm(*(hashing.block_size for hashing in contents.hashings))
        unit = blocks * max(1, _UNIT // blocks)
        for start in range(0, source.size, unit):
            low, high = (bisect_left(runs, at, key=lambda run: run.start) for at in (start, start + unit))
            stop = min(start + unit, source.size)
            yield partial(self._read_unit, source, start, stop, runs[low:high], contents)

    def _read_unit(self, source: Source, start: int, stop: int, runs: Sequence[_Run], contents: _Contents) -> None:
        hashers, hashed = [BlockHasher(hashing) for hashing in contents.hashings], start
        with self._gatherer.scratch(UINT8, BAND) as buffer:
            for low, high, inside in contents.windows(start, stop, runs):
                window = buffer[: high - low]
                source.read_into(low, window.data)
                for hasher in hashers:
                    hasher.update(window.data[hashed - low : max(0, stop - low)])
                hashed = max(hashed, high)
                self._account(contents.records, low, window.data)
                if inside:
                    self._observe(inside, low, window)
        for hashing, hasher in zip(contents.hashings, hashers, strict=True):
            self.digests[source, hashing].update(enumerate(hasher.digests(), start // hashing.block_size))
        self._progress.advance(stop - start)

    def _observe(self, runs: Sequence[_Run], position: int, window: Values) -> None:
        with self._gatherer.kernels.prefetched(window):
            for run in runs:
                values = window[run.start - position : run.stop - position].view(run.placement.tensor.dtype.numpy)
                if run.partner is None:
                    self._show(Band(run.placement, run.box, values))
                    continue
                with self._gatherer.values(run.partner.copy.array, run.box) as theirs:
                    self._show(Band(run.partner, run.box, theirs))
                    self._show(Band(run.placement, run.box, values, theirs))

    def _show(self, band: Band) -> None:
        for observer in self._observers:
            observer(band)

    def _account(self, records: Sequence[Record], position: int, data: memoryview) -> None:
        first = max(0, bisect_right(records, position, key=lambda record: record.offset) - 1)
        for record in records[first : bisect_left(records, position + len(data), key=lambda record: record.offset)]:
            low, high = max(position, record.offset), min(position + len(data), record.offset + record.length)
            if low < high:
                self._gatherer.ledger.note(record, low - record.offset, data[low - position : high - position])

"""Makes one pass over a checkpoint's bytes, in file order.

Each window of a file is read once and shown to everything that wants it: the block hashers, the CRC ledger, and the
observers of the tensor elements in it. Padding lies in no piece, so no observer sees it.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from ckpttool.containers.compressed import Inflated
from ckpttool.core.arrays.boxes import Box
from ckpttool.core.arrays.formulas import Counterpart
from ckpttool.core.arrays.lazy import Unopened
from ckpttool.core.arrays.records import Record, Source
from ckpttool.core.checkpoint import Container, InFile
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.core.grouping import grouped
from ckpttool.engine.checksums.digests import Hashing
from ckpttool.engine.distributed.nodes import holders_of
from ckpttool.engine.distributed.team import Team
from ckpttool.engine.gather import BAND, WINDOW, Gatherer
from ckpttool.engine.opening import open_containers, open_each
from ckpttool.engine.placements import Band, Observer, Placement
from ckpttool.engine.screening import Screening
from ckpttool.engine.small_chunks import SmallChunks
from ckpttool.engine.walk import UNIT, Contents, Digests, Walk
from ckpttool.engine.workers import Task, Workers
from ckpttool.storage.files import File

_WORTH_PAIRING = 1 << 14
"""Elements. For fewer, a read of their own costs more than reading them twice."""


class Scan(NamedTuple):
    digests: Digests
    """Those that were asked for, by block."""
    unread: list[Finding]
    """About tensors' bytes that cannot be located or decompressed."""
    unopened: list[Finding]
    """About containers, by their stored keys."""


def scan(
    placements: Iterable[Placement],
    containers: Sequence[Container],
    hashings: Mapping[Source, Sequence[Hashing]],
    observers: Sequence[Observer],
    gatherer: Gatherer,
    workers: Workers,
    pairs: Mapping[str, Counterpart] | None = None,
    screening: Screening | None = None,
    chunks: SmallChunks | None = None,
) -> Scan:
    """Afterwards the ledger has a verdict on every record of the containers.

    In a team, that holds for this rank's share of the files: those on its own node, if they are on nodes. Placements
    that are still `Unopened` are opened only by the rank that has their file.
    """
    records, unopened = open_containers((own for own in containers if not isinstance(own, InFile)), workers)
    in_files = [own for own in containers if isinstance(own, InFile)]
    by_source = grouped(placements, lambda placement: (record := placement.dense_record) and record.source)
    scattered = by_source.pop(None, [])
    summed = [record for record in records if record.crc is not None and record.length]
    sources = [*hashings, *(r.source for r in summed), *(own.source for own in in_files), *filter(None, by_source)]
    chunks = chunks or SmallChunks((), 0)
    sources, scattered = _share(dict.fromkeys([*sources, *chunks.sources]), scattered, workers.team)

    walk = Walk(observers, pairs or {}, chunks, gatherer, workers, screening)
    dense = _dense((placement for source in sources for placement in by_source.get(source, ())), walk, workers)
    files = {source: Contents(hashings=hashings.get(source, ())) for source in sources}
    partners = _partners(dense, pairs or {}, hashings)
    read_along = set(map(id, partners.values()))
    for placement, record in dense:
        contents = files.setdefault(record.source, Contents())
        contents.add(placement, record, partners.get(id(placement)), id(placement) in read_along)
    for record in (*summed, *(record for _, record in dense)):
        if type(record) is Record and gatherer.ledger.is_summed(record) and record.source in files:
            files[record.source].records.append(record)

    workers.progress.begin("verify", sum(source.size for source in files))
    workers.run(
        _tolerant(task, source, (run.placement for run in contents.runs), walk.faults)
        for source, contents in files.items()
        for task in walk.tasks(source, contents)
    )
    observe_placements([*scattered, *walk.scattered], observers, gatherer, workers, walk.faults)
    rest = (partial(own.records, walk.recognised.get(own.source, ())) for own in in_files if own.source in files)
    records, late = open_containers(rest, workers)
    settle(records, gatherer, workers, late)
    return Scan(walk.digests, sorted(set(walk.faults), key=str), [*unopened, *late])


def small_container(workers: Workers) -> int:
    """Returns the bytes up to which one is opened from the window that it lies in. In a store, any that fits is."""
    return BAND if workers.uses_store else 128 << 10


def _dense(placements: Iterable[Placement], walk: Walk, workers: Workers) -> list[tuple[Placement, Record]]:
    """Opens the large containers, and returns the placements that the walk will come by."""
    most = small_container(workers)
    large = grouped(placements, lambda own: isinstance(at := own.piece.origin, Unopened) and at.length > most)
    opened, faults = open_each((placement.opened for placement in large.get(True, ())), workers)
    walk.faults += faults
    walk.scattered += (own for own in opened if not isinstance(own.piece.origin, Record))
    return [(own, at) for own in (*large.get(False, ()), *opened) if isinstance(at := own.piece.origin, Record)]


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
    dense: Sequence[tuple[Placement, Record]], pairs: Mapping[str, Counterpart], hashed: Collection[Source]
) -> dict[int, Placement]:
    """Finds the pieces to read along with others, by the id of those. A file that is hashed must be read in order."""
    large = {
        (own.tensor.key, own.piece.box): (own, record.source)
        for own, record in dense
        if type(record) is Record and isinstance(record.source, File)
        if own.piece.box.size > _WORTH_PAIRING and not own.is_replica
    }
    wanted = ((own, (pairs[key].key, box)) for (key, box), (own, _) in large.items() if key in pairs)
    found = ((own, *large[other]) for own, other in wanted if other in large)
    return {id(own): other for own, other, there in found if there not in hashed}


def _share(
    sources: Iterable[Source], scattered: Sequence[Placement], team: Team
) -> tuple[list[Source], list[Placement]]:
    """Returns this rank's share. It goes by path, which the compressed streams within a file have too."""
    by_path = grouped(sources, lambda source: source.path)
    paths = team.share(
        sorted(by_path), lambda path: sum(s.size for s in by_path[path]), lambda path: holders_of(by_path[path][0])
    )
    mine = team.share(
        scattered,
        lambda placement: placement.piece.box.size,
        lambda placement: holders_of(origin.source) if isinstance(origin := placement.piece.origin, Record) else None,
    )
    return [source for path in paths for source in by_path[path]], mine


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
        for box in placement.bands(WINDOW)
    )


def settle(
    records: Iterable[Record], gatherer: Gatherer, workers: Workers, faults: list[Finding] | None = None
) -> None:
    """Reads what the ledger still lacks of these records. A stream that does not decompress goes to `faults`."""
    workers.run(
        _tolerant(partial(gatherer.skip, record, start, min(start + UNIT, high)), record.source, (), faults)
        for record in dict.fromkeys(records)
        for low, high in gatherer.ledger.unread(record)
        for start in range(low, high, UNIT)
    )

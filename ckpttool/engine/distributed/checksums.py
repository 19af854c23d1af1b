"""Combines the partial CRCs that several ranks computed for one record."""

from __future__ import annotations

from collections.abc import Iterable

from ckpttool.containers.compressed import stored_record
from ckpttool.core.arrays.records import Record
from ckpttool.core.grouping import nested
from ckpttool.engine.checksums.ledger import Ledger
from ckpttool.engine.distributed.team import Team

_Key = tuple[str, int, int, int]


def records_to_settle(ledger: Ledger, also: Iterable[Record], team: Team) -> list[Record]:
    """This rank's share of the records that any rank has begun, and those of `also` that none has touched.

    A record falls to the rank that has read most of it, which takes over the others' partial sums.
    """
    begun = ledger.unfinished()
    if team.size == 1:
        return [*begun, *also]
    mine = {_key(record): ledger.sums(record) for record in begun}
    told = team.exchange("checksums", ({_key(record) for record in ledger.verdicts}, mine))
    finished = {key for keys, _ in told for key in keys}
    readers = nested((key, rank, sums) for rank, (_, partial) in enumerate(told) for key, sums in partial.items())

    share = []
    for record in (record for record in begun if _key(record) not in finished):
        by_rank = readers[key := _key(record)]
        # Equal readers take turns, or the first rank would get every record.
        turn = {rank: (rank + key[1] + key[3] + (record.crc or 0)) % team.size for rank in by_rank}
        if team.rank == max(by_rank, key=lambda rank: (sum(part.length for part in by_rank[rank]), turn[rank])):
            ledger.adopt(record, (part for sums in by_rank.values() for part in sums))
            share.append(record)
    return share + [record for record in also if (key := _key(record)) not in finished and key not in readers]


def _key(record: Record) -> _Key:
    return record.source.path, stored_record(record).offset, record.offset, record.length

"""Holds what was taken from a source against its seals, with as few further reads as each file allows."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property, partial
from operator import itemgetter

from ckpttool.checks.saves.seal import Expectation, SealCheck
from ckpttool.containers.compressed import in_one_pass, stored_record
from ckpttool.core.arrays.lazy import leaving_unopened
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Finding
from ckpttool.core.grouping import collected
from ckpttool.core.tensors import Role
from ckpttool.engine.checksums.file_crcs import by_path, file_crcs, record_sums
from ckpttool.engine.checksums.ledger import Ledger, Sum
from ckpttool.engine.checksums.running_digests import RunningDigests
from ckpttool.engine.distributed.nodes import holders_of
from ckpttool.engine.distributed.team import Holders
from ckpttool.engine.opening import open_containers
from ckpttool.engine.placements import ByteMap, extents, place
from ckpttool.engine.walk import Digests
from ckpttool.engine.workers import Workers
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.storage.files import File

_Block = tuple[Expectation, int]
_Range = tuple[str, int, int]
_LARGEST_STATE = 1 << 14
"""Elements in the state of a random generator, with room to spare."""


class _Ranges:
    """Ranges of bytes in files. Those that touch are joined."""

    def __init__(self, ranges: Iterable[_Range]) -> None:
        self.by_path: dict[str, list[list[int]]] = {}
        for path, start, stop in sorted(ranges):
            if (own := self.by_path.setdefault(path, [])) and start <= own[-1][1]:
                own[-1][1] = max(own[-1][1], stop)
            else:
                own.append([start, stop])

    def cover(self, path: str, start: int, stop: int) -> bool:
        before = bisect_right(own := self.by_path.get(path, []), start, key=itemgetter(0))
        return before > 0 and own[before - 1][1] >= stop

    def meet(self, path: str, start: int, stop: int) -> bool:
        before = bisect_left(own := self.by_path.get(path, []), stop, key=itemgetter(0))
        return before > 0 and own[before - 1][1] > start


def _range_of(expected: Expectation, number: int) -> _Range:
    file, size = expected.file, expected.hashing.block_size
    return file.path, number * size, min((number + 1) * size, file.size)


class SealGuard:
    def __init__(
        self, seals: SealCheck, source: Checkpoint, ledger: Ledger, workers: Workers, spares_the_rest: bool
    ) -> None:
        """If it `spares_the_rest`, the tensors of a file that are not taken need not be sound, and are not read."""
        self._seals, self._source, self._ledger, self._workers = seals, source, ledger, workers
        self._spares_the_rest, self._takes_values, self._digests = spares_the_rest, True, RunningDigests({})
        ledger.summed_files |= {e.file for e in seals.expectations if e.sealed.crc32 is not None}

    def expect_job(self, stored: Checkpoint, takes_values: bool) -> None:
        """`stored` also has the tensors that the job gave up. If it `takes_values`, those may lie in any file."""
        self._source, self._takes_values = stored, takes_values

    def running_digests(self, prefers_crcs: bool) -> RunningDigests:
        """Is for a caller that can read forwards. It gets the files whose sealed CRC its reads would not give."""
        joinable = {e.file for e in self._seals.expectations if e.sealed.crc32 is not None}
        if joinable and not prefers_crcs:
            with_crcs = {path for path, _ in self._stored_sums}
            joinable = {file for file in joinable if file.path in with_crcs}
        self._ledger.summed_files &= joinable
        self._digests = RunningDigests(
            collected((e.file, e.hashing) for e in self._seals.expectations if e.file not in joinable)
        )
        return self._digests

    def findings(self, whole: bool) -> list[Finding]:
        """A file with the CRC that was sealed needs no second read.

        Of any other, hash the blocks that no record's CRC has vouched for. Those hold the CRCs, and so cover the rest.
        """
        if not self._seals.expectations:
            return []
        ledger, team = self._ledger, self._workers.team
        sums = by_path([*team.pooled("sums", record_sums(ledger)), *self._stored_sums])
        wanted = self._seals.expectations if whole else self._wanted()
        joinable = [e.file for e in wanted if e.sealed.crc32 is not None and e.file not in self._digests.hashings]
        crcs = file_crcs(team.share(joinable, lambda file: 1, holders_of), sums, self._workers)
        crcs = dict(team.pooled("file CRCs", crcs.items()))
        proved = [e for e in wanted if e.sealed.crc32 is not None and e.sealed.crc32 == crcs.get(e.file.path)]
        # Only a file that matched the framework's own list was sealed, so a job need not ask that again.
        excused = {(e.file, None if self._spares_the_rest else e.witness) for e in proved}
        wanted = [e for e in wanted if excused.isdisjoint([(e.file, None), (e.file, e.witness)])]
        digests = self._hashed(wanted, self._doubtful_blocks(wanted)) if wanted else {}
        if not any(finding.failed for finding in self._seals.verdict(digests, ByteMap(())).findings):
            return []
        with in_one_pass():
            return list(self._seals.verdict(digests, ByteMap(place(self._source.tensors.values())[0])).findings)

    def _wanted(self) -> list[Expectation]:
        """Returns the files of which tensors were taken, and DCP's index. A job also relies on other values."""
        ledger, team = self._ledger, self._workers.team
        paths = set(team.pooled("touched", {r.source.path for r in (*ledger.verdicts, *ledger.unprotected)}))
        data = {e.file.path for e in self._seals.expectations if e.sealed.kind == "data"}
        others = ({file.path for file in self._source.files} & data) - paths
        # An export does not stop for an index that may differ only in its id.
        replayed = {e.file.path for e in self._seals.expectations if e.may_be_replayed}
        paths |= {path for path in others - replayed if path.endswith(INDEX)}
        if self._spares_the_rest:
            paths |= others - self._left.by_path.keys() if others and not self._takes_values else others
        return [e for e in self._seals.expectations if e.file.path in paths]

    def _doubtful_blocks(self, wanted: Sequence[Expectation]) -> list[_Block]:
        sums = self._workers.team.pooled("vouched", record_sums(self._ledger, only_protected=True))
        vouched = _Ranges((path, own.start, own.start + own.length) for path, own in sums)
        blocks = [(e, number) for e in wanted for number in range(len(e.sealed.blocks))]
        blocks = [block for block in blocks if not vouched.cover(*_range_of(*block))]
        if not self._spares_the_rest:
            return blocks
        return [own for own in blocks if self._taken.meet(*(at := _range_of(*own))) or not self._left.cover(*at)]

    @cached_property
    def _taken(self) -> _Ranges:
        """A record that does not say where in its file it lies, as a chunked dataset of HDF5, stands for all of it."""
        sizes, ranges = {e.file.path: e.file.size for e in self._seals.expectations}, []
        for source, offset, length, _ in map(stored_record, (*self._ledger.verdicts, *self._ledger.unprotected)):
            if size := sizes.get(source.path):
                ranges.append((source.path, offset, offset + length) if source.size == size else (source.path, 0, size))
        return _Ranges(self._workers.team.pooled("taken", ranges))

    @cached_property
    def _left(self) -> _Ranges:
        """Has the tensors that were not taken, but for counters and the like, which are read with the index."""
        team, tensors, taken = self._workers.team, self._source.tensors.values(), self._taken
        large = [own for own in tensors if own.array.size > (_LARGEST_STATE if own.role == Role.EXTRA else 1)]
        with in_one_pass(), leaving_unopened():
            placements, _ = place(large[team.rank :: team.size])
            found = [extent for own in placements for extent in extents(own.piece, own.tensor.array)]
        ranges = ((r.source.path, start, stop) for r, start, stop in found if isinstance(r.source, File))
        return _Ranges(team.pooled("tensors", (own for own in ranges if not taken.meet(*own))))

    def _hashed(self, wanted: Sequence[Expectation], blocks: Sequence[_Block]) -> Digests:
        """A block that was begun falls to the rank that has come furthest in it."""
        team = self._workers.team
        told = team.exchange("digests", self._digests.progress())
        begun = [(position, key, rank) for rank, own in enumerate(told) for key, position in own.items()]
        furthest = {key: [rank] for _, key, rank in sorted(begun, key=itemgetter(0))}
        digests: Digests = {(expected.file, expected.hashing): {} for expected in wanted}

        def holders(block: _Block) -> Holders:
            expected, number = block
            return furthest.get((expected.file.path, expected.hashing, number)) or holders_of(expected.file)

        def hash_block(expected: Expectation, number: int) -> None:
            file, hashing = expected.file, expected.hashing
            digests[file, hashing][number] = self._digests.digest(file, hashing, number)

        mine = team.share(blocks, lambda block: block[0].hashing.block_size, holders)
        self._workers.run(partial(hash_block, *block) for block in mine)
        return digests

    @cached_property
    def _stored_sums(self) -> list[tuple[str, Sum]]:
        """If these give a file its sealed CRC, they are the sealed ones. What was taken is held against them."""
        if not (self._spares_the_rest and (files := self._ledger.summed_files)):
            return []
        team = self._workers.team
        records, _ = open_containers(self._source.containers[team.rank :: team.size], self._workers)
        stored = (r for r in records if r.crc is not None and r.source in files)
        return team.pooled("stored sums", ((r.source.path, Sum(r.offset, r.length, r.crc or 0)) for r in stored))

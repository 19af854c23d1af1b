"""Lets a write commit only if all that it took from its source is sound, so that damage gets no fresh checksum."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from ckpttool.checks.base import Checker, SuspectTensor
from ckpttool.checks.saves.seal import Expectation, SealCheck
from ckpttool.checks.suite import CHECKS
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Finding, merged
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.checksums.file_crcs import by_path, file_crcs, record_sums
from ckpttool.engine.checksums.ledger import Sum
from ckpttool.engine.distributed.nodes import holders_of
from ckpttool.engine.distributed.team import ALONE
from ckpttool.engine.fetch import same_checksums
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.opening import open_containers
from ckpttool.engine.placements import ByteMap, place
from ckpttool.engine.scan import observe_placements
from ckpttool.engine.walk import Digests
from ckpttool.engine.workers import Workers
from ckpttool.operations.opening import ensure_unchanged, raise_failures, settled_checksums


class Guard:
    def __init__(
        self,
        seals: SealCheck,
        source: Checkpoint,
        workers: Workers,
        whole: bool,
        heed_masters: bool,
        gatherer: Gatherer | None = None,
        trusts_checksums: bool = False,
    ) -> None:
        """Unless the `whole` checkpoint is taken, only the weights must be sound, and their masters if heeded.

        If it `trusts_checksums`, stored CRCs stand in for what is not taken: for a replica, and for the rest of a
        sealed file.
        """
        self._trusts_checksums = trusts_checksums
        self.gatherer = gatherer or workers.gatherer()
        self.earlier_edits = tuple(seals.edits)
        self._seals, self._source, self._workers, self._whole = seals, source, workers, whole
        self._checks = [c(source, self.gatherer, workers.team) for c in CHECKS if c.stops_writes and c.reads_data]
        self._heeded = [check for check in self._checks if heed_masters or check.line is not Check.MASTERS]
        self._further: list[Guard] = []
        self.gatherer.ledger.summed_files |= {e.file for e in seals.expectations if e.sealed.crc32 is not None}
        raise_failures(seals.findings)

    def also(self, seals: SealCheck, source: Checkpoint, whole: bool, heed_masters: bool = False) -> Checkpoint:
        """Watches a further source, which is read through the same gatherer. Returns its `checkpoint`."""
        self._further.append(Guard(seals, source, self._workers, whole, whole or heed_masters, self.gatherer))
        return self._further[-1].checkpoint

    @property
    def checkpoint(self) -> Checkpoint:
        """Returns the source, with tensors that the checks see as they are read."""
        tensors = self._source.tensors
        for check in self._checks:
            tensors = {key: check.watched(tensor) for key, tensor in tensors.items()}
        return replace(self._source, tensors=tensors)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Raises `DamagedError` if what the block reads through `gatherer` is not sound."""
        try:
            with ExitStack() as stack:
                for further in self._further:
                    stack.enter_context(further.watching())
                yield
        except SuspectTensor as suspect:
            if suspect.check not in self._checks:
                raise  # that of the guard around this one
            self._show(suspect.check, [self._source.tensors[suspect.tensor.key]])
            ensure_unchanged(self._source)
            checksums = settled_checksums(self._source, self.gatherer, replace(self._workers, team=ALONE))
            raise DamagedError(*checksums, *merged(sorted(suspect.check.findings, key=str))) from None
        except DamagedError:
            ensure_unchanged(self._source)
            raise
        team, findings = self._workers.team, []
        taken = [tensor for tensor in self._source.tensors.values() if self._whole or tensor.role == Role.MODEL]
        for check in self._heeded:
            findings += self._show(check, team.share(check.unseen(taken), lambda tensor: tensor.array.nbytes))
        containers = self._source.containers[team.rank :: team.size] if self._whole else ()
        records, unopened = open_containers(containers, self._workers)
        checksums = settled_checksums(self._source, self.gatherer, self._workers, records)
        findings += [*unopened, *(finding for check in self._heeded for finding in check.verdict().findings)]
        findings = [*checksums, *team.pooled("findings", [*findings, *self._broken_seals()])]
        ensure_unchanged(self._source)
        raise_failures(findings)

    def _show(self, check: Checker, tensors: Iterable[Tensor]) -> list[Finding]:
        """Reads tensors for a check. Returns the findings about those that cannot be located."""
        placements, unplaced = place(tensors, check.replicas_only)
        if self._trusts_checksums and check.replicas_only:
            placements = [p for p in placements if not same_checksums(p.tensor.array.pieces(p.piece.box), [p.piece])]
        observe_placements(placements, [check.on_band], self.gatherer, self._workers)
        return unplaced

    def _broken_seals(self) -> list[Finding]:
        """Checks the source against its seals. A file with the CRC that was sealed needs no second read.

        Of any other, hash the blocks that no record's CRC has vouched for. Those hold the CRCs, and so cover the rest.
        """
        if not self._seals.expectations:
            return []
        ledger, team = self.gatherer.ledger, self._workers.team
        sums = by_path(team.pooled("sums", [*record_sums(ledger), *self._stored_sums()]))
        touched = set(team.pooled("touched", {r.source.path for r in (*ledger.verdicts, *ledger.unprotected)}))
        wanted = [e for e in self._seals.expectations if self._whole or e.file.path in touched]
        summed = team.share([e.file for e in wanted if e.sealed.crc32 is not None], lambda file: 1, holders_of)
        crcs = dict(team.pooled("file CRCs", file_crcs(summed, sums, self._workers).items()))
        wanted = [e for e in wanted if e.sealed.crc32 is None or e.sealed.crc32 != crcs.get(e.file.path)]
        vouched = by_path(team.pooled("vouched", record_sums(ledger, only_protected=True))) if wanted else {}
        digests: Digests = {(expected.file, expected.hashing): {} for expected in wanted}
        blocks = [(e, block) for e in wanted for block in _unvouched_blocks(e, vouched.get(e.file.path, []))]
        mine = team.share(blocks, lambda pair: pair[0].hashing.block_size, lambda pair: holders_of(pair[0].file))

        def hash_block(expected: Expectation, block: int) -> None:
            digests[expected.file, expected.hashing][block] = expected.hashing.digest(expected.file, block)

        self._workers.run(partial(hash_block, *pair) for pair in mine)
        if not any(finding.failed for finding in self._seals.verdict(digests, ByteMap(())).findings):
            return []
        return list(self._seals.verdict(digests, ByteMap(place(self._source.tensors.values())[0])).findings)

    def _stored_sums(self) -> list[tuple[str, Sum]]:
        """If these give a file its sealed CRC, they are the sealed ones. What was taken is held against them."""
        if not (self._trusts_checksums and self.gatherer.ledger.summed_files):
            return []
        team = self._workers.team
        records, _ = open_containers(self._source.containers[team.rank :: team.size], self._workers)
        stored = (r for r in records if r.crc is not None and r.source in self.gatherer.ledger.summed_files)
        return [(r.source.path, Sum(r.offset, r.length, r.crc or 0)) for r in stored]


def _unvouched_blocks(expected: Expectation, vouched: Sequence[Sum]) -> Iterator[int]:
    for block, start in enumerate(range(0, expected.file.size, expected.hashing.block_size)):
        before = bisect_right(vouched, start, key=lambda part: part.start)
        if not before or (last := vouched[before - 1]).start + last.length < start + expected.hashing.block_size:
            yield block

"""Damage is never laundered: a write commits only if all that it took from its source is sound."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial

from ckpttool.checks.saves.seal import Expectation, SealCheck
from ckpttool.checks.tensors.checksums import open_containers
from ckpttool.checks.tensors.masters import MasterCheck, MasterMismatch
from ckpttool.checks.tensors.replicas import ReplicaCheck
from ckpttool.core.arrays.dtypes import UINT8
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Finding
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.checksums.digests import BlockHasher
from ckpttool.engine.checksums.file_crcs import by_path, file_crcs, record_sums
from ckpttool.engine.checksums.ledger import Sum
from ckpttool.engine.distributed.nodes import holders_of
from ckpttool.engine.distributed.team import ALONE
from ckpttool.engine.gather import WINDOW, Gatherer
from ckpttool.engine.placements import ByteMap, place
from ckpttool.engine.scan import Digests, Observer, observe_placements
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
    ) -> None:
        """Unless the `whole` checkpoint is taken, only the weights must be sound, and their masters if heeded."""
        self.gatherer = gatherer or workers.gatherer()
        self._source, self._workers, self._whole, self._heed_masters = source, workers, whole, heed_masters
        self._seals = seals
        self._masters = MasterCheck(source, self.gatherer)
        self._replicas = ReplicaCheck(source, self.gatherer)
        self._further: list[Guard] = []
        raise_failures(self._seals.findings)

    def also(self, seals: SealCheck, source: Checkpoint, whole: bool) -> Checkpoint:
        """Watch a further source, which is read through the same gatherer. Returns its `checkpoint`."""
        self._further.append(Guard(seals, source, self._workers, whole, whole, self.gatherer))
        return self._further[-1].checkpoint

    @property
    def checkpoint(self) -> Checkpoint:
        """The source, with masters that are checked as they are read."""
        return replace(self._source, tensors={k: self._masters.guarded(t) for k, t in self._source.tensors.items()})

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Read through `gatherer` inside the block. Raises `DamagedError` instead of ending, if need be."""
        try:
            with ExitStack() as stack:
                for further in self._further:
                    stack.enter_context(further.watching())
                yield
        except MasterMismatch as mismatch:
            if self._masters.masters.get(mismatch.master.name) is not mismatch.master:
                raise  # that of the guard around this one
            self._observe([mismatch.master], self._masters.observe)
            ensure_unchanged(self._source)
            checksums = settled_checksums(self._source, self.gatherer, replace(self._workers, team=ALONE))
            raise DamagedError(*checksums, *self._masters.verdict().findings) from None
        except DamagedError:
            ensure_unchanged(self._source)
            raise
        team = self._workers.team
        unchecked = list(self._masters.unguarded(team)) if self._heed_masters else []
        replicated = [t for t in self._replicas.tensors.values() if self._whole or t.role == Role.MODEL]
        findings = self._observe(team.share(unchecked, _bytes), self._masters.observe)
        findings += self._observe(team.share(replicated, _bytes), self._replicas.observe, replicas_only=True)
        containers = self._source.containers[team.rank :: team.size] if self._whole else ()
        records, unopened = open_containers(containers, self._workers)
        checksums = settled_checksums(self._source, self.gatherer, self._workers, records)
        findings += [*unopened, *self._masters.verdict().findings, *self._replicas.verdict().findings]
        findings = [*checksums, *team.pooled("findings", [*findings, *self._broken_seals()])]
        ensure_unchanged(self._source)
        raise_failures(findings)

    def _observe(self, tensors: Iterable[Tensor], observer: Observer, replicas_only: bool = False) -> list[Finding]:
        placements, unplaced = place(tensors, replicas_only)
        observe_placements(placements, [observer], self.gatherer, self._workers)
        return unplaced

    def _broken_seals(self) -> list[Finding]:
        """A file with the CRC that was sealed needs no second read.

        Of any other, hash the blocks that no record's CRC has vouched for. Those hold the CRCs, and so cover the rest.
        """
        if not self._seals.expectations:
            return []
        ledger, team = self.gatherer.ledger, self._workers.team
        vouched = by_path(team.pooled("vouched", record_sums(ledger)))
        touched = set(team.pooled("touched", {r.source.path for r in (*ledger.verdicts, *ledger.unprotected)}))
        wanted = [e for e in self._seals.expectations if self._whole or e.file.path in touched]
        summed = team.share([e.file for e in wanted if e.sealed.crc32 is not None], lambda file: 1, holders_of)
        crcs = dict(team.pooled("file CRCs", file_crcs(summed, vouched, self._workers).items()))
        wanted = [e for e in wanted if e.sealed.crc32 is None or e.sealed.crc32 != crcs.get(e.file.path)]
        digests: Digests = {(expected.file, expected.hashing): {} for expected in wanted}
        blocks = [(e, block) for e in wanted for block in _unvouched_blocks(e, vouched.get(e.file.path, []))]
        mine = team.share(blocks, lambda pair: pair[0].hashing.block_size, lambda pair: holders_of(pair[0].file))
        self._workers.run(partial(self._hash_block, expected, block, digests) for expected, block in mine)
        if not any(finding.failed for finding in self._seals.verdict(digests, ByteMap(())).findings):
            return []
        return list(self._seals.verdict(digests, ByteMap(place(self._source.tensors.values())[0])).findings)

    def _hash_block(self, expected: Expectation, block: int, digests: Digests) -> None:
        hasher, size = BlockHasher(expected.hashing), expected.hashing.block_size
        stop = min((block + 1) * size, expected.file.size)
        with self.gatherer.scratch(UINT8, WINDOW) as window:
            for at in range(block * size, stop, WINDOW):
                expected.file.read_into(at, data := window.data[: stop - at])
                hasher.update(data)
        digests[expected.file, expected.hashing][block] = hasher.digests()[0]


def _bytes(tensor: Tensor) -> int:
    return tensor.array.nbytes


def _unvouched_blocks(expected: Expectation, vouched: Sequence[Sum]) -> Iterator[int]:
    for block, start in enumerate(range(0, expected.file.size, expected.hashing.block_size)):
        before = bisect_right(vouched, start, key=lambda part: part.start)
        if not before or (last := vouched[before - 1]).start + last.length < start + expected.hashing.block_size:
            yield block

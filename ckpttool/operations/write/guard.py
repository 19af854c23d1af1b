"""Lets a write commit only if all that it took from its source is sound, so that damage gets no fresh checksum."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace

from ckpttool.checks.base import Checker, SuspectTensor
from ckpttool.checks.saves.seal import SealCheck
from ckpttool.checks.suite import CHECKS
from ckpttool.containers.compressed import in_one_pass
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.findings import Check, Finding, merged
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.distributed.team import ALONE
from ckpttool.engine.fetch import same_checksums
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.opening import open_containers
from ckpttool.engine.placements import place
from ckpttool.engine.scan import observe_placements
from ckpttool.engine.workers import Workers
from ckpttool.operations.opening import ensure_unchanged, raise_failures, settled_checksums
from ckpttool.operations.write.seal_guard import SealGuard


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
        sealed file. The copy of a weight that is made from its master is then compared only if masters are heeded.
        """
        self._trusts_checksums, self._skips_derived = trusts_checksums, trusts_checksums and not heed_masters
        self.gatherer = gatherer or workers.gatherer()
        self.earlier_edits = tuple(seals.edits)
        self._source, self._workers, self._whole = source, workers, whole
        self._checks = [c(source, self.gatherer, workers.team) for c in CHECKS if c.stops_writes and c.reads_data]
        self._heeded = [check for check in self._checks if heed_masters or check.line is not Check.MASTERS]
        self._further: list[Guard] = []
        self.seals = SealGuard(seals, source, self.gatherer.ledger, workers, trusts_checksums)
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
        taken = [tensor for tensor in taken if not (tensor.derived and self._skips_derived)]
        for check in self._heeded:
            findings += self._show(check, team.share(check.unseen(taken), lambda tensor: tensor.array.nbytes))
        containers = self._source.containers[team.rank :: team.size] if self._whole else ()
        records, unopened = open_containers(containers, self._workers)
        checksums = settled_checksums(self._source, self.gatherer, self._workers, records)
        findings += [*unopened, *(finding for check in self._heeded for finding in check.verdict().findings)]
        findings = [*checksums, *team.pooled("findings", [*findings, *self.seals.findings(self._whole)])]
        ensure_unchanged(self._source)
        raise_failures(findings)

    def _show(self, check: Checker, tensors: Iterable[Tensor]) -> list[Finding]:
        """Reads tensors for a check. Returns the findings about those that cannot be located."""
        if self._trusts_checksums and check.replicas_only:
            with in_one_pass():
                placements, unplaced = place(tensors, replicas_only=True)
                placements = [
                    p for p in placements if not same_checksums(p.tensor.array.pieces(p.piece.box), [p.piece])
                ]
        else:
            placements, unplaced = place(tensors, check.replicas_only)
        observe_placements(placements, [check.on_band], self.gatherer, self._workers)
        return unplaced

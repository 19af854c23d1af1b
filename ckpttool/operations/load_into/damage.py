"""Says how a job is best held against the seals, and whether damage is why it does not fit its source."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np

from ckpttool.checks.saves.seal import SealCheck
from ckpttool.core.arrays.boxes import bands, even_split
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import Source
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import CkpttoolError, UnsupportedError, UsageError
from ckpttool.engine.gather import WINDOW, Gatherer
from ckpttool.engine.workers import Workers
from ckpttool.formats.live.job import Job
from ckpttool.formats.live.match import Match
from ckpttool.operations.opening import raise_failures, settled_checksums
from ckpttool.operations.write.seal_guard import SealGuard
from ckpttool.storage.files import File


def prefers_crcs(match: Match, files: Iterable[File], computed: Iterable[Source]) -> bool:
    """A sealed CRC serves a job that leaves little to be read for it, and computed values, whose reads go any way."""
    taken = sum(array.nbytes for array in {own for own in match.contents.values() if isinstance(own, Array)})
    return taken > 0.95 * sum(file.size for file in files) or 2 * sum(own.size for own in computed) > taken


def takes_values(job: Job, match: Match) -> bool:
    """Tells whether the job gets more than weights: counters and settings are read with the index."""
    return job.has_optimizer or not all(isinstance(own, Array) and own.shape for own in match.contents.values())


def blame_damage(
    seals: SealCheck, source: Checkpoint, pool: Workers, unlike: Iterable[Array], error: CkpttoolError
) -> None:
    """A flipped bit in a name, a setting or a tied weight looks like a job that does not fit. Checksums tell which."""
    if not isinstance(error, UsageError | UnsupportedError):
        return
    team, gatherer = pool.team, Gatherer()
    guard = SealGuard(seals, source, gatherer.ledger, pool, spares_the_rest=True)
    for array in unlike:
        boxes = list(bands(array.box, WINDOW // array.dtype.itemsize))
        for box in boxes[slice(*even_split(len(boxes), team.size, team.rank))]:
            gatherer.fill(array, box, np.empty(box.shape, array.dtype.numpy))
    checksums = settled_checksums(source, gatherer, pool)
    raise_failures([*checksums, *team.pooled("broken seals", guard.findings(whole=False))])

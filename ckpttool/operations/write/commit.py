"""Carries out a plan: writes, checks the source, seals, marks as complete, and moves into place.

Each file has one owning rank, and leaves a receipt when it is whole. Rank 0 alone writes the markers and commits.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace

import numpy as np

from ckpttool.containers.seal import SEAL, Manifest, seal_name
from ckpttool.core.arrays.records import Source
from ckpttool.core.digests import digest
from ckpttool.core.output_files import OutputFile
from ckpttool.engine.checksums.digests import XXH3
from ckpttool.engine.distributed.nodes import once_visible
from ckpttool.engine.distributed.team import bytes_by_rank, deal
from ckpttool.engine.workers import Workers
from ckpttool.engine.write import digests_of, write_files
from ckpttool.formats.plan import Plan
from ckpttool.operations.repair.parity import parity_files
from ckpttool.operations.verify.sealing import sealed_file
from ckpttool.operations.write.guard import Guard
from ckpttool.storage.commit.journal import Job, Receipt
from ckpttool.storage.commit.sinks import Staging
from ckpttool.storage.commit.staging import attached, staged
from ckpttool.storage.files import File, entry_at, folder_of
from ckpttool.storage.urls import is_url, joined, real_path

_MOST_ABREAST = 16
_SIDE_FILE = 64
"""A file this many times smaller than the largest is taken for no rank's shard."""
_UNEVEN = 1.2


def job_of(plan: Plan, read: Sequence[Source], options: object, destination: str) -> Job:
    files = [(real_path(file.path), file.size, isinstance(file, File) and file.stamp) for file in read]
    identity = digest(sorted(files, key=str), options, [(file.path, file.size) for file in plan.files])
    held = _held(plan, in_place=True)
    seal = [] if is_one_file(plan) else [posixpath.join(plan.home, SEAL)]
    return Job(identity, [*(file.path for file in plan.files if file.path not in held), *seal, *held])


def owners_of(plan: Plan, destination: str, ranks: int) -> list[int]:
    return _owners(plan, _held(plan, is_url(destination)), ranks)


def _owners(plan: Plan, held: Sequence[str], ranks: int) -> list[int]:
    """The files of one tensor-parallel group take columns of the same rows. A rank that has all reads those once."""
    sizes, holders = [file.size for file in plan.files], [(0,) if f.path in held else None for f in plan.files]
    singly, least = deal(sizes, ranks, holders), max(sizes, default=0) // _SIDE_FILE
    if ranks == 1 or (tp := plan.topology.tp or 1) == 1:
        return singly
    shards = [at for at, size in enumerate(sizes) if size > least and holders[at] is None]
    first = {at: at for at in range(len(sizes))} | {
        at: shards[number - number % tp] for number, at in enumerate(shards)
    }
    joined_sizes = np.bincount(list(first.values()), sizes, len(sizes)).astype(np.int64).tolist()
    owners = deal(joined_sizes, ranks, holders)
    together = [owners[at] for at in first.values()]
    is_even = max(bytes_by_rank(sizes, together, ranks)) <= _UNEVEN * max(bytes_by_rank(sizes, singly, ranks))
    return together if is_even else singly


def carry_out(plan: Plan, destination: str, job: Job, guard: Guard, workers: Workers, force: bool) -> tuple[str, ...]:
    """Returns the files that an interrupted run had finished, and that were kept."""
    team = workers.team
    if not workers.uses_store:  # there each open file holds a part in memory
        workers = replace(workers, abreast=min(plan.topology.tp or 1, _MOST_ABREAST))
    team.agree("the files to write", digest([(file.path, file.size) for file in plan.files]))

    def write(files: Sequence[OutputFile]) -> dict[str, Receipt]:
        return write_files(files, staging, guard.gatherer, workers, held, journaled=True)

    with ExitStack() as stack:
        staging = _enter(stack, destination, job, force, workers)
        held = _held(plan, staging.in_place)
        owners = _owners(plan, held, team.size)
        mine = [file for file, owner in zip(plan.files, owners, strict=True) if owner == team.rank]
        workers.progress.begin("write", sum(file.size for file in mine))
        # No rank may still be writing when rank 0 commits, or clears up after an error.
        with team.together(), guard.watching():
            kept = _still_right([file for file in mine if file.path in staging.kept], staging, guard, workers)
            written = write([file for file in mine if not file.commits and file.path not in kept])
            receipts = dict(team.pooled("receipts", (kept | written).items()))
            for marker in (file for file in mine if file.commits):
                receipts |= write([marker])
            all_kept = set(team.pooled("kept files", kept))
        staging.finished = {path: receipt for path, receipt in receipts.items() if path and path not in held}
        if team.leads and not is_one_file(plan):
            write([_seal(plan, receipts)])
        elif team.leads:  # a seal of the file that is replaced would raise a false alarm
            for folder, name in map(os.path.split, {joined(destination), real_path(destination)}):
                if isinstance(stale := entry_at(os.path.join(folder, seal_name(name))), File):
                    staging.superseded += (file.path for file in (*parity_files(folder_of(stale), stale.name), stale))
    return tuple(file.path for file in plan.files if file.path in all_kept)


def _enter(stack: ExitStack, destination: str, job: Job, force: bool, workers: Workers) -> Staging:
    if workers.team.leads:
        staging = stack.enter_context(staged(destination, force, job))
        workers.team.exchange("staging", (job, staging.claim, staging.kept))
    else:
        (job, claim, kept), *_ = workers.team.exchange("staging", (job, "", dict[str, Receipt]()))
        staging = stack.enter_context(once_visible(destination, lambda: attached(destination, job, claim)))
        staging.kept = kept
    return staging


def _still_right(files: Sequence[OutputFile], staging: Staging, guard: Guard, workers: Workers) -> dict[str, Receipt]:
    """Gathers each kept file again, without writing it. That shows the guard all that the output is made of.

    The run that wrote it never got to compare the source's checksums, and a file's time is no proof of its content.
    """
    expected = digests_of(files, guard.gatherer, workers)
    return {path: staging.kept[path] for path, digests in expected.items() if digests == staging.kept[path].digests}


def _held(plan: Plan, in_place: bool) -> list[str]:
    """Returns the files without which the output is no checkpoint, in the order in which they may appear."""
    markers = [file.path for file in plan.files if file.commits]
    return [plan.keystone, *markers] if plan.keystone and in_place else markers


def is_one_file(plan: Plan) -> bool:
    return [file.path for file in plan.files] == [""]


def _seal(plan: Plan, receipts: Mapping[str, Receipt]) -> OutputFile:
    prefix = posixpath.join(plan.home, "")
    files = {
        file.path.removeprefix(prefix): sealed_file(file.path, file.size, receipt.digests, receipt.crc32)
        for file in plan.files
        if file.path.startswith(prefix) and (receipt := receipts[file.path])
    }
    return OutputFile.of(prefix + SEAL, [Manifest(XXH3, files, plan.edits).to_bytes()], commits=True)

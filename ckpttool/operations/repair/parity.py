"""Writes the parity files of a sealed save, and checks them."""

from __future__ import annotations

import hashlib
import os
import threading
from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from ckpttool.containers import parity
from ckpttool.containers.parity import Group, Header, ParityFile, cell_digest, read_parity, stripe_parts
from ckpttool.containers.seal import PARITY, SEAL, read_manifest
from ckpttool.core.arrays.dtypes import Values
from ckpttool.core.arrays.records import InMemory, read_bytes
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.discovery.saves.pruned import pruned_from
from ckpttool.engine.buffers import page_aligned
from ckpttool.engine.distributed.nodes import NodeFolder
from ckpttool.engine.erasure import Coder, read_column
from ckpttool.engine.workers import Workers
from ckpttool.formats.common.rank_names import rank_number
from ckpttool.operations.repair.drafts import PatchedFile, seal_proofs
from ckpttool.operations.repair.grouping import groups_of
from ckpttool.storage.commit.staging import remove_file, replacing
from ckpttool.storage.files import File, Folder, ensure_all_unchanged

_MOST_SHARES = 16
_READ_AT_ONCE = 1 << 19
_EDITABLE_COLUMN = 64 << 20
"""Files that may be edited share one column up to this size, so that edits to some never cost another."""


@dataclass(frozen=True)
class Parity:
    shares: int
    """How many files may be lost."""
    ranks_per_node: int = 8

    def __post_init__(self) -> None:
        if not 1 <= self.shares <= _MOST_SHARES or self.ranks_per_node < 1:
            raise UsageError(f"--parity must be from 1 to {_MOST_SHARES}, and --ranks-per-node at least 1")

    @staticmethod
    def of(shares: int | None, ranks_per_node: int | None) -> Parity | None:
        if shares is None and ranks_per_node is not None:
            raise UsageError("--ranks-per-node says how to group files for --parity, and does nothing without it")
        return None if shares is None else Parity(shares) if ranks_per_node is None else Parity(shares, ranks_per_node)


def parity_files(home: Folder, seal_name: str) -> list[File]:
    """Returns the files beside a seal that are named as its parity."""
    stem = seal_name.removesuffix(SEAL)
    return [f for name, f in home.files.items() if name.startswith(stem + PARITY) and name.endswith(f".{PARITY}")]


def protected_name(name: str) -> str:
    """Returns the name of the one file whose parity this is, or else nothing."""
    return name.rpartition(f".{PARITY}-")[0] if name.endswith(f".{PARITY}") else ""


def seal_digest(text: bytes) -> str:
    return hashlib.sha256(text).hexdigest()


def protect(
    home: Folder, seal_name: str, seal: bytes, wanted: Parity, workers: Workers, without: Collection[str] = ()
) -> list[str]:
    """Writes parity for the files of a seal, in place of any earlier. Returns the paths. The ranks share the groups."""
    sealed = {p: own for p, own in read_manifest(InMemory(seal)).files.items() if own.size and p not in without}
    files = {path: home.require(path) for path in sealed}
    places = {path: next(place for place in home.places if place.find(path)) for path in files}
    is_apart = len(set(places.values())) > 1
    by_rank = {path: rank // wanted.ranks_per_node for path in files if (rank := rank_number(path)) is not None}
    nodes: Mapping[str, Hashable] = places if is_apart else by_rank
    # An edit spoils a file's cells as damage does, so configs and logs stay out of the data's groups.
    data = {path: own.size for path, own in sealed.items() if own.kind == "data"}
    editable = {path: own.size for path, own in sealed.items() if own.kind != "data"}
    groups = groups_of(data, nodes, wanted.shares, is_apart)
    groups += groups_of(editable, nodes, wanted.shares, is_apart, _EDITABLE_COLUMN)

    stem, shares = seal_name.removesuffix(SEAL) + PARITY, range(wanted.shares)
    names = tuple(f"{stem}-{number}-{share}.{PARITY}" for number in range(len(groups)) for share in shares)
    jobs = []
    for number, group in enumerate(groups):
        taken = {places[path] for column in group.columns for path, _ in column}
        free = [place for place in home.places if place not in taken] or list(home.places)
        text = "" if number > 1 else seal.decode()
        header = Header(parity.VERSION, group, 0, names, seal_name, text, seal_digest(seal), wanted.ranks_per_node)
        jobs.append((free[number % len(free)], header, names[number * len(shares) :][: len(shares)]))
    team = workers.team
    mine = team.share(jobs, lambda job: job[1].group.stripes * job[1].group.cell, lambda job: _holders(job[0]))
    workers.progress.begin("parity", sum(header.group.stripes * header.group.cell for _, header, _ in mine))
    with team.together():
        for place, header, own in reversed(mine):  # logs first, before they grow
            _write_group([place.path_of(name) for name in own], header, files, workers)
    written = [(place, name) for place, _, own in jobs for name in own]
    remove_parity(home, seal_name, workers, keep=written)
    return [place.path_of(name) for place, name in written]


def renew(home: Folder, seal_name: str, workers: Workers) -> list[str]:
    """Writes the parity again as it was asked for, if any of it is left to say how."""
    if (wanted := asked_for(home, seal_name)) is None:
        return []
    seal = read_bytes(home.require(seal_name))
    return protect(home, seal_name, seal, wanted, workers, without={*_edited(home, seal), *pruned_from(home)})


def asked_for(home: Folder, seal_name: str) -> Parity | None:
    """Returns the parity that a seal was given."""
    digest = seal_digest(read_bytes(home.files[seal_name])) if seal_name in home.files else None
    headers = (file.header for file in read_all(home, seal_name) if file.header.seal_digest == digest)
    return next((Parity(header.group.shares, header.ranks_per_node) for header in headers), None)


def _edited(home: Folder, seal: bytes) -> Iterator[str]:
    """Yields the configs and logs that no longer have their sealed bytes. A log that has only grown still does."""
    manifest = read_manifest(InMemory(seal))
    for path, sealed in manifest.files.items():
        start = PatchedFile(path, sealed.size, 0, home.find(path))
        if sealed.kind != "data" and not all(proof.holds(start) for proof in seal_proofs(manifest.algorithm, sealed)):
            yield path


def remove_parity(home: Folder, seal_name: str, workers: Workers, keep: Sequence[tuple[Folder, str]] = ()) -> None:
    for place in home.places:
        if workers.team.rank == (_holders(place) or [0])[0]:
            for file in (file for file in parity_files(place, seal_name) if (place, file.name) not in keep):
                remove_file(file.path)


def _holders(place: Folder) -> Sequence[int] | None:
    return place.node.ranks if isinstance(place, NodeFolder) else None


def _write_group(paths: Sequence[str], header: Header, files: Mapping[str, File], workers: Workers) -> None:
    group, headers = header.group, [replace(header, share=share) for share in range(len(paths))]
    columns = [[(files[path], size) for path, size in column] for column in group.columns]
    step, turn, local = _READ_AT_ONCE // group.cell, threading.Condition(), threading.local()
    position = {"next": 0}

    def code(first: int) -> None:
        try:
            if not hasattr(local, "coder"):
                local.coder = stack.enter_context(closing(Coder(len(columns), group.shares, group.cell)))
                local.buffer = page_aligned((len(columns) + group.shares) * _READ_AT_ONCE).reshape(-1, _READ_AT_ONCE)
            coded = _coded(columns, group, range(first, min(first + step, group.stripes)), local.coder, local.buffer)
            with turn:
                turn.wait_for(lambda: position["next"] in (first, -1))
                for sink, data in zip(sinks, coded, strict=True) if position["next"] >= 0 else ():
                    sink.write(memoryview(data))
                position["next"] += step * (position["next"] >= 0)
        except BaseException:
            position["next"] = -1  # nobody is left to wait for
            raise
        finally:
            with turn:
                turn.notify_all()
        workers.progress.advance(min(step, group.stripes - first) * group.cell)

    with ExitStack() as stack:
        sizes = [len(own.to_bytes()) + group.stripes * group.stripe_size + len(own.ending()) for own in headers]
        sinks = [stack.enter_context(replacing(path)).create("", size) for path, size in zip(paths, sizes, strict=True)]
        for sink, own in zip(sinks, headers, strict=True):
            sink.write(memoryview(own.to_bytes()))
        workers.run(partial(code, first) for first in range(0, group.stripes, step))
        for sink, own in zip(sinks, headers, strict=True):
            sink.write(memoryview(own.ending()))
            sink.finish()
        ensure_all_unchanged(file for column in columns for file, _ in column)


def _coded(
    columns: Sequence[Sequence[tuple[File, int]]], group: Group, stripes: range, coder: Coder, buffer: Values
) -> list[bytes]:
    """Returns what each parity file gets for some stripes. `buffer` has a row for each column and each share."""
    filled = buffer[:, : len(stripes) * group.cell]
    data, shares = filled[: len(columns)], filled[len(columns) :]
    digests = []
    for column, row in zip(columns, data, strict=True):
        read_column(column, stripes.start * group.cell, row.data)
        digests.append(list(map(cell_digest, _cells(row, group.cell))))
    coder.encode(data, shares)
    by_stripe = list(map(b"".join, zip(*digests, strict=True)))
    return [b"".join(chain.from_iterable(map(stripe_parts, by_stripe, _cells(row, group.cell)))) for row in shares]


def _cells(row: Values, size: int) -> list[memoryview]:
    data = row.data
    return [data[at : at + size] for at in range(0, len(data), size)]


def read_all(home: Folder, seal_name: str) -> list[ParityFile]:
    return list(filter(None, map(read_parity, parity_files(home, seal_name))))


def parity_faults(home: Folder, seal_name: str, workers: Workers) -> Iterator[Finding]:
    """Reports parity that is damaged, lost or for another seal. The save itself is no worse for it."""
    files, seal = parity_files(home, seal_name), home.files.get(seal_name)
    digest, names, faults = seal and seal_digest(read_bytes(seal)), set[str](), list[tuple[str, str]]()

    def check(file: File) -> None:
        if (found := read_parity(file)) is None or not found.is_whole:
            faults.append((file.path, "is damaged"))
        elif found.header.seal_digest != digest:
            faults.append((file.path, "belongs to a seal that is gone or has changed"))
        else:
            names.update(found.header.names)

    workers.run(partial(check, file) for file in workers.team.share(files, lambda file: file.size))
    lost = set(workers.team.pooled("parity names", names)) - {os.path.basename(file.path) for file in files}
    for path, fault in sorted(
        [*workers.team.pooled("parity faults", faults), *((home.path_of(n), "is missing") for n in lost)]
    ):
        yield Finding(
            Code.PARITY_DAMAGED,
            f"{fault}, so less can be repaired; repair --yes or verify --seal --parity N mends it",
            path,
        )

"""Makes a seal, from the digests that a scan or a write has taken on its way."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING
from urllib.parse import quote

from ckpttool.checks.saves.seal import OF_COMPONENT, SealCheck, component_seals
from ckpttool.checks.whole_save import Judged
from ckpttool.containers.seal import PARITY, FileKind, Manifest, SealedFile, seal_name
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import Finding
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.checksums.digests import ALGORITHMS, Hashing
from ckpttool.engine.checksums.file_crcs import by_path, file_crcs, record_sums
from ckpttool.engine.workers import Workers
from ckpttool.formats.common.hand_edited import is_edited_by_hand

if TYPE_CHECKING:
    from ckpttool.operations.repair.parity import Parity


def check_seal_options(
    seal: bool, quick: bool, algorithm: str, parity: int | None, ranks_per_node: int | None, component: str | None
) -> Parity | None:
    """Returns the parity that is asked for."""
    if seal and quick:
        raise UsageError("--seal vouches for every byte, so it cannot be combined with --quick")
    if algorithm not in ALGORITHMS:
        raise UsageError(f"unknown hash {algorithm!r}; use {' or '.join(ALGORITHMS)}")
    if parity is None and ranks_per_node is None:
        return None
    if not seal or component:
        raise UsageError("--parity protects the files of a whole save's seal: add --seal, and leave --component out")
    from ckpttool.operations.repair.parity import Parity

    return Parity.of(parity, ranks_per_node)


def _has_parity(save: Save) -> bool:
    return any(name.endswith(PARITY) for name in save.located.home.files)


def _seal_name(save: Save, component: str | None = None) -> str:
    if alone := save.located.place.file:
        return seal_name(alone.name)
    return seal_name(component and OF_COMPONENT + quote(posixpath.normpath(component), safe=""))


def _file_by_file(save: Save) -> list[Save]:
    """Splits a save that has no folder. Each file has its own seal and parity, which hold when it is named alone."""
    return [
        replace(
            save,
            located=replace(save.located, place=replace(save.located.place, file=file), beside=()),
            components=[component for component in save.components if file in component.files],
            files={name: file},
        )
        for name, file in save.files.items()
    ]


def parity_findings(save: Save, workers: Workers) -> list[Finding]:
    if save.located.beside:
        return [finding for own in _file_by_file(save) for finding in parity_findings(own, workers)]
    if not (save.is_whole and _has_parity(save)):
        return []
    from ckpttool.operations.repair.parity import parity_faults

    return list(parity_faults(save.located.home, _seal_name(save), workers))


def sealed_file(path: str, size: int, blocks: Sequence[str], crc32: int | None, is_own: bool = True) -> SealedFile:
    """Returns a file's entry in a seal. `blocks` are its digests under `Hashing.for_size`."""
    kind: FileKind = "other" if not is_own else "config" if is_edited_by_hand(path.rpartition("/")[2]) else "data"
    return SealedFile(kind, size, Hashing.for_size(size).block_size, blocks, crc32)


def write_seal(
    save: Save, component: str | None, algorithm: str, found: Judged, parity: Parity | None, workers: Workers
) -> tuple[str, tuple[str, ...]]:
    """Returns the paths of the seal and its parity. Each rank has found the digests of its share of the files."""
    from ckpttool.storage.commit.staging import amend, remove_file  # slow to import, and most checks write nothing

    if save.located.beside:
        written = [write_seal(one, component, algorithm, found, parity, workers) for one in _file_by_file(save)]
        return written[0][0], tuple(path for _, coded in written for path in coded)
    own = {path: file for path, file in save.files.items() if save.holds_state(path)}
    crcs = file_crcs(own.values(), by_path(s for ledger in found.ledgers for s in record_sums(ledger)), workers)
    mine = [
        (path, sealed_file(path, file.size, [blocks[i] for i in sorted(blocks)], crcs.get(file.path), path in own))
        for path, file in save.files.items()
        if (blocks := found.digests.get((file, Hashing.for_size(file.size, algorithm)))) is not None
    ]
    edits = () if component else SealCheck(save).edits
    manifest = Manifest(algorithm, dict(workers.team.pooled("digests", mine)), edits)
    home, name, text = save.located.home, _seal_name(save, component), manifest.to_bytes()
    target, is_same = home.path_of(name), name in home.files and read_bytes(home.files[name]) == text
    workers.team.exchange("the old seal", None)
    if workers.team.leads:
        amend(target, text, relying_on=own.values())
        for superseded in () if component else component_seals(save):
            remove_file(superseded.path)
    if not parity and (is_same or not _has_parity(save)):
        return target, ()
    from ckpttool.operations.repair.parity import protect, remove_parity

    if not parity:
        remove_parity(home, name, workers)
    return target, tuple(protect(home, name, text, parity, workers)) if parity else ()

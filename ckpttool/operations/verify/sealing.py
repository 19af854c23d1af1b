"""Makes a seal, from the digests that a scan or a write has taken on its way."""

from __future__ import annotations

import posixpath
from collections.abc import Sequence
from urllib.parse import quote

from ckpttool.checks.saves.seal import OF_COMPONENT, component_seals
from ckpttool.checks.whole_save import Judged
from ckpttool.containers.seal import FileKind, Manifest, SealedFile, seal_name
from ckpttool.core.errors import UsageError
from ckpttool.discovery.saves.save import Save
from ckpttool.engine.checksums.digests import ALGORITHMS, Hashing
from ckpttool.engine.checksums.file_crcs import by_path, file_crcs, record_sums
from ckpttool.engine.workers import Workers
from ckpttool.formats.common.hand_edited import is_edited_by_hand


def check_seal_options(seal: bool, quick: bool, algorithm: str) -> None:
    if seal and quick:
        raise UsageError("--seal vouches for every byte, so it cannot be combined with --quick")
    if algorithm not in ALGORITHMS:
        raise UsageError(f"unknown hash {algorithm!r}; use {' or '.join(ALGORITHMS)}")


def sealed_file(path: str, size: int, blocks: Sequence[str], crc32: int | None, is_own: bool = True) -> SealedFile:
    """Returns a file's entry in a seal. `blocks` are its digests under `Hashing.for_size`."""
    kind: FileKind = "other" if not is_own else "config" if is_edited_by_hand(path.rpartition("/")[2]) else "data"
    return SealedFile(kind, size, Hashing.for_size(size).block_size, blocks, crc32)


def write_seal(save: Save, component: str | None, algorithm: str, found: Judged, workers: Workers) -> str:
    """Returns the seal's path. Each rank has found the digests of its share of the files."""
    from ckpttool.storage.commit.staging import amend, remove_file  # slow to import, and most checks write nothing

    own = {path: file for path, file in save.files.items() if save.holds_state(path)}
    crcs = file_crcs(own.values(), by_path(s for ledger in found.ledgers for s in record_sums(ledger)), workers)
    mine = [
        (path, sealed_file(path, file.size, [blocks[i] for i in sorted(blocks)], crcs.get(file.path), path in own))
        for path, file in save.files.items()
        if (blocks := found.digests.get((file, Hashing.for_size(file.size, algorithm)))) is not None
    ]
    manifest = Manifest(algorithm, dict(workers.team.pooled("digests", mine)))
    if alone := save.located.place.file:
        name = seal_name(alone.name)
    else:
        name = seal_name(component and OF_COMPONENT + quote(posixpath.normpath(component), safe=""))
    target = save.located.home.path_of(name)
    if workers.team.leads:
        amend(target, manifest.to_bytes(), relying_on=own.values())
        for superseded in () if component else component_seals(save):
            remove_file(superseded.path)
    return target

"""Make a seal, from the digests that a scan or a write has taken on its way."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from ckpttool.containers.manifest import FileKind, Manifest, SealedFile, seal_name
from ckpttool.engine.digests import ALGORITHMS, Hashing
from ckpttool.engine.scan import Digests
from ckpttool.engine.team import Team
from ckpttool.formats.adapter import Place
from ckpttool.formats.hand_edited import is_edited_by_hand
from ckpttool.shards.errors import UsageError
from ckpttool.storage.files import File
from ckpttool.storage.staging import amend


def check_seal_options(seal: bool, quick: bool, algorithm: str) -> None:
    if seal and quick:
        raise UsageError("--seal vouches for every byte, so it cannot be combined with --quick")
    if algorithm not in ALGORITHMS:
        raise UsageError(f"unknown hash {algorithm!r}; use {' or '.join(ALGORITHMS)}")


def sealed_file(path: str, size: int, blocks: Sequence[str], is_own: bool = True) -> SealedFile:
    """`blocks` are digests under `Hashing.for_size`."""
    kind: FileKind = "other" if not is_own else "config" if is_edited_by_hand(path.rpartition("/")[2]) else "data"
    return SealedFile(kind, size, Hashing.for_size(size).block_size, blocks)


def write_seal(
    place: Place, own: Mapping[str, File], stray: Mapping[str, File], algorithm: str, digests: Digests, team: Team
) -> str:
    """Returns the seal's path. Each rank has the digests of its share of the files."""
    mine = [
        (path, sealed_file(path, file.size, [blocks[i] for i in sorted(blocks)], path in own))
        for path, file in {**own, **stray}.items()
        if (blocks := digests.get((file, Hashing.for_size(file.size, algorithm)))) is not None
    ]
    manifest = Manifest(algorithm, dict(team.pooled("digests", mine)))
    target = place.home.path_of(seal_name(place.file.name if place.file else None))
    if team.leads:
        amend(target, manifest.to_bytes(), relying_on=own.values())
    return target

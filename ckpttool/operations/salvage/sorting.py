"""Sorts the tensors of a damaged save into those that are whole, and those that are lost."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial

from ckpttool.checks.suite import index_faults, scan_checkpoint
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import Record
from ckpttool.core.arrays.tiling import Tile, tiled
from ckpttool.core.arrays.views import crop
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.findings import Check, Code, Finding
from ckpttool.core.grouping import grouped
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.placements import extents, place
from ckpttool.engine.workers import Workers

_OF_COPIES = (Check.MASTERS, Check.REPLICAS, Check.BOUNDS)
"""These checks compare two things, and cannot say which is wrong."""


@dataclass(frozen=True)
class Sorted:
    whole: Mapping[str, Tensor]
    lost: Mapping[str, str]
    """The cause, by key."""
    from_masters: tuple[str, ...]


@dataclass(frozen=True)
class _Damage:
    by_file: Mapping[str | None, Sequence[Finding]]
    """A finding without a byte range stands for its whole file."""
    explained: frozenset[str | None] = frozenset()
    """The files in which other damage accounts for a broken seal, so that a valid CRC still proves its record."""

    def cause(self, array: Array) -> str | None:
        """Says why an array is not whole, if it is not."""
        placements, unplaced = place([Tensor(Role.EXTRA, "", array)])
        for finding in unplaced:
            return str(replace(finding, tensors=()))
        for record, start, stop in (extent for own in placements for extent in extents(own.piece, array)):
            if stop > record.source.size:
                return f"{record.source.path}: the data is lost"
            for finding in filter(partial(self._concerns, record), self.by_file.get(record.source.path, ())):
                if not finding.byte_range or (finding.byte_range[0] < stop and start < finding.byte_range[1]):
                    return str(replace(finding, tensors=()))
        return None

    def _concerns(self, record: Record, finding: Finding) -> bool:
        return finding.code.check is not Check.SEAL or record.crc is None or finding.file not in self.explained


def sort_tensors(checkpoint: Checkpoint, damage: Sequence[Finding], doubts: Iterable[Finding], pool: Workers) -> Sorted:
    """`damage` is what `verify` and the readers have found, and `doubts` are the blocks that do not match a seal."""
    lost = {key: finding.message for finding in index_faults(checkpoint) if finding.failed for key in finding.tensors}
    readable = _without(checkpoint.tensors.values(), _Damage({}), lost)
    records = {own.piece.origin: None for own in place(readable.values())[0]}
    in_use = [origin for origin in records if isinstance(origin, Record)]
    scanned = scan_checkpoint(replace(checkpoint, tensors=readable, containers=[in_use.copy]), {}, pool)
    found = [finding for verdict in scanned.verdicts for finding in verdict.findings if finding.failed]

    of_another_save = [f for f in damage if f.code.check in (Check.STEPS, Check.FORMAT) or f.code is Code.FILE_STALE]
    bad = [*(f for f in found if f.code.check is Check.CHECKSUMS), *of_another_save, *doubts]
    explained = frozenset(f.file for f in (*damage, *found) if f.code.check in (Check.FILES, Check.CHECKSUMS))
    whole = _without(readable.values(), _Damage(grouped(bad, lambda finding: finding.file), explained), lost)

    hit = {tensor.name for key, tensor in readable.items() if key not in whole or whole[key] is not tensor}
    for finding in found:
        for tensor in _blamed(finding, whole, hit):
            lost.setdefault(tensor.key, str(replace(finding, tensors=())))
    whole = {key: tensor for key, tensor in whole.items() if key not in lost}
    weights = checkpoint.role(Role.MODEL).values()
    rebuilt = by_key(filter(None, (_from_master(weight, whole) for weight in weights if weight.key not in whole)))
    kept = by_key(_with_ties([own for key in checkpoint.tensors if (own := rebuilt.get(key) or whole.get(key))]))
    causes = {key: lost.get(key, "what it is made from is lost") for key in (*checkpoint.tensors, *lost)}
    return Sorted(kept, {key: cause for key, cause in causes.items() if key not in kept}, tuple(rebuilt))


def _without(tensors: Iterable[Tensor], damage: _Damage, lost: dict[str, str]) -> dict[str, Tensor]:
    """Drops each tensor's damaged copies, and adds to `lost` the tensors that have no whole one."""
    kept = {}
    for tensor in (tensor for tensor in tensors if tensor.key not in lost):
        replicas = tuple(tile for tile in tensor.replicas if not damage.cause(tile.array))
        if not (cause := damage.cause(tensor.array)):
            kept[tensor.key] = tensor if replicas == tensor.replicas else replace(tensor, replicas=replicas)
        elif spare := _from_copies(tensor, damage):
            kept[tensor.key] = replace(tensor, array=spare, replicas=())
        else:
            lost[tensor.key] = cause
    return kept


def _from_copies(tensor: Tensor, damage: _Damage) -> Array | None:
    """Takes each stored piece from the first copy in which it is whole."""
    copies, tiles = [Tile(tensor.array.box.start, tensor.array), *tensor.replicas], []
    pieces = place([Tensor(Role.EXTRA, "", tensor.array)])[0] if tensor.replicas else []
    for box in [own.piece.box for own in pieces] or [tensor.array.box]:
        held = (crop(own.array, box.relative_to(own.start)) for own in copies if own.box.intersect(box) == box)
        if (part := next((array for array in held if not damage.cause(array)), None)) is None:
            return None
        tiles.append(Tile(box.start, part))
    return tiled(tensor.dtype, tensor.shape, tiles)


def _blamed(finding: Finding, whole: Mapping[str, Tensor], hit: set[str]) -> Iterator[Tensor]:
    """Yields the tensors whose values a finding puts in doubt. Damaged bytes of a name in `hit` explain a conflict."""
    if finding.code.check is Check.CHECKSUMS:
        return
    for tensor in filter(None, map(whole.get, finding.tensors)):
        if finding.code.check in _OF_COPIES and tensor.name in hit:
            continue
        weight, master = (whole.get(f"{role}/{tensor.name}") for role in (Role.MODEL, Role.MASTER))
        is_shared = finding.code.check is Check.MASTERS or (tensor is master and weight and weight.derived)
        yield from filter(None, (weight, master) if is_shared else (tensor,))


def _from_master(weight: Tensor, whole: Mapping[str, Tensor]) -> Tensor | None:
    master = whole.get(f"{Role.MASTER}/{weight.alias_of or weight.name}")
    if master is None or master.shape != weight.shape or weight.recast or weight.dtype.itemsize == 1:
        return None
    return replace(weight, array=cast(master.array, weight.dtype), replicas=(), derived=True)


def _with_ties(tensors: Sequence[Tensor]) -> Iterator[Tensor]:
    """A tied tensor shares the fate of its owner, whose stored copies include it."""
    owners = {(tensor.role, tensor.name): tensor for tensor in tensors}
    for tensor in tensors:
        if owner := owners.get((tensor.role, tensor.alias_of or tensor.name)):
            yield tensor if owner is tensor else replace(tensor, array=owner.array)

"""Mends files from the save's own redundancy: replicas, masters, twin files, and one bit that a CRC locates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from ckpttool.containers.seal import SealedFile
from ckpttool.core.arrays.boxes import is_row_major
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.records import InMemory, Record, Source, read_bytes
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.arrays.views import crop
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError
from ckpttool.core.tensors import Role
from ckpttool.engine.checksums.ledger import flipped_bit
from ckpttool.engine.fetch import same_bits
from ckpttool.engine.gather import Gatherer
from ckpttool.engine.placements import Placement, place
from ckpttool.operations.repair.drafts import Draft, Patch, Proof, crc_of, record_proof

SURELY_ONE_BIT = 1 << 20
"""Other damage to a record of n bits passes for one flipped bit with a chance of n / 2**32: here, 1 in 512."""
_TRIED_SINGLY = 16


@dataclass(frozen=True, eq=False)
class _Bytes:
    """Presents an array's row-major bytes as a source."""

    array: Array
    path: str = "(computed)"

    @property
    def size(self) -> int:
        return self.array.nbytes

    def read_into(self, offset: int, buffer: memoryview) -> None:
        first, skipped = divmod(offset, itemsize := self.array.dtype.itemsize)
        values = np.empty(-(-(skipped + len(buffer)) // itemsize), self.array.dtype.numpy)
        Gatherer(summing=False).fill_range(self.array, first, values)
        buffer[:] = values.view(np.uint8).data[skipped : skipped + len(buffer)]


def from_other_tensors(
    checkpoint: Checkpoint, drafts: Mapping[str, Draft], records: Mapping[str, Sequence[Record]]
) -> None:
    """Offers each doubtful piece its replicas and its master. Drafts and their broken records go by whole paths."""
    offers: dict[tuple[str, str, int], list[Patch]] = {}
    for placement in place(checkpoint.tensors.values())[0]:
        piece, record = placement.piece, placement.piece.origin
        if not (isinstance(record, Record) and (draft := drafts.get(record.source.path))):
            continue
        start = record.offset + piece.offset * placement.tensor.dtype.itemsize
        stop = start + piece.box.size * placement.tensor.dtype.itemsize
        if is_row_major(piece.box.shape, piece.strides) and draft.doubts(start, stop):
            for number, (origin, array) in enumerate(_others(placement, checkpoint)):
                offers.setdefault((record.source.path, origin, number), []).append(Patch(start, stop, _Bytes(array), 0))
    for (path, origin, _), patches in offers.items():
        # The other copy may be damaged too, in another tensor of the same record.
        for some in [patches, *([patch] for patch in patches[:_TRIED_SINGLY] if len(patches) > 1)]:
            proofs: list[Proof] = [*map(record_proof, records.get(path, ())), *drafts[path].unmet]
            drafts[path].offer(some, origin, [proof for proof in proofs if not proof.holds(drafts[path].file)])


def _others(placement: Placement, checkpoint: Checkpoint) -> Iterator[tuple[str, Array]]:
    """Yields what else the save holds for a piece, where that differs from it."""
    tensor, box = placement.tensor, placement.piece.box
    copies = [("a replica", copy) for copy in (Tile(tensor.array.box.start, tensor.array), *tensor.replicas)]
    master = checkpoint.get(Role.MASTER, tensor.name) if tensor.role == Role.MODEL else None
    if master and master.shape == tensor.shape and master.dtype.is_float:
        copies.append(("its master weights", Tile(tensor.array.box.start, cast(master.array, tensor.dtype))))
    own = crop(placement.copy.array, box.relative_to(placement.copy.start))
    for origin, copy in copies:
        with suppress(DamagedError):
            if copy.box.intersect(box) == box and not same_bits(
                own, other := crop(copy.array, box.relative_to(copy.start))
            ):
                yield origin, other


def flip_back(draft: Draft, records: Sequence[Record], is_sealed: bool) -> None:
    """The CRC both finds the bit and vouches for it, so in a large record it takes a seal to prove the result."""
    for record in (record for record in records if is_sealed or record.length <= SURELY_ONE_BIT):
        found = crc_of(draft.file, record.offset, record.offset + record.length)
        if found != record.crc and (located := flipped_bit(record, found)):
            at, mask = record.offset + located[0], located[1]
            byte = InMemory(bytes([read_bytes(draft.file, at, 1)[0] ^ mask]))
            draft.offer([Patch(at, at + 1, byte, 0)], "a flipped bit that its CRC locates", [record_proof(record)])


def from_twins(draft: Draft, own: SealedFile, others: Iterator[tuple[SealedFile, Source | None]]) -> None:
    """Takes blocks from files that were sealed with the same content, as several ranks' generators may be."""
    for sealed, file in others:
        if draft.unmet and file and (sealed.size, sealed.blocks) == (own.size, own.blocks):
            draft.offer([Patch(0, min(own.size, file.size), file, 0)], "an identical file")

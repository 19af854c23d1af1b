"""Holds a mended file as patches over the damaged one, and takes a patch only where a checksum proves it."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple

from zlib_ng import zlib_ng

from ckpttool.containers.seal import SealedFile
from ckpttool.core.arrays.records import Record, Source, read_windows
from ckpttool.engine.checksums.digests import Hashing
from ckpttool.engine.erasure import read_column
from ckpttool.storage.files import File, Folder


class Patch(NamedTuple):
    """The bytes from `start` to `stop` are those of `source` from `offset` on."""

    start: int
    stop: int
    source: Source
    offset: int

    def within(self, start: int, stop: int) -> Patch | None:
        low, high = max(self.start, start), min(self.stop, stop)
        return Patch(low, high, self.source, self.offset + low - self.start) if low < high else None


@dataclass(frozen=True)
class PatchedFile(File):
    base: Source | None
    patches: tuple[Patch, ...] = field(default=(), compare=False)
    """In order, and without overlaps."""

    def _read(self, offset: int, buffer: memoryview) -> None:
        read_column([(self.base, self.size)], offset, buffer)
        for patch in self.near(offset, offset + len(buffer)):
            if part := patch.within(offset, offset + len(buffer)):
                part.source.read_into(part.offset, buffer[part.start - offset : part.stop - offset])

    def near(self, start: int, stop: int) -> Sequence[Patch]:
        first = bisect_right(self.patches, start, key=lambda patch: patch.stop)
        return self.patches[first : bisect_left(self.patches, stop, key=lambda patch: patch.start)]

    def patched(self, patches: Iterable[Patch]) -> PatchedFile:
        """Returns the file with further patches, of which each hides what lies under it."""
        merged = list(self.patches)
        for patch in sorted(patches, key=lambda patch: patch.start):
            low = bisect_right(merged, patch.start, key=lambda own: own.stop)
            high = bisect_left(merged, patch.stop, key=lambda own: own.start)
            before = [own.within(0, patch.start) for own in merged[low:high]]
            after = [own.within(patch.stop, self.size) for own in merged[low:high]]
            merged[low:high] = filter(None, [*before, patch, *after])
        return PatchedFile(self.path, self.size, self.modified_ns, self.base, tuple(merged))


class Proof(NamedTuple):
    """A checksum over a range of a file."""

    start: int
    stop: int
    holds: Callable[[Source], bool]


def crc_of(source: Source, start: int, stop: int) -> int:
    crc = 0
    for data in read_windows(source, start, stop):
        crc = zlib_ng.crc32(data, crc)
    return crc


def record_proof(record: Record) -> Proof:
    start, stop = record.offset, record.offset + record.length
    return Proof(start, stop, lambda source: crc_of(source, start, stop) == record.crc)


def seal_proofs(algorithm: str, sealed: SealedFile) -> list[Proof]:
    def holds(block: int, source: Source) -> bool:
        return Hashing(algorithm, sealed.block_size).digest(source, block) == sealed.blocks[block]

    starts = enumerate(range(0, sealed.size, sealed.block_size))
    return [Proof(at, min(at + sealed.block_size, sealed.size), partial(holds, block)) for block, at in starts]


@dataclass
class Draft:
    """A file on its way back to the original."""

    file: PatchedFile
    proofs: Sequence[Proof]
    """All of them must hold."""
    proved_by: str
    origins: list[str] = field(default_factory=list)
    """Where its patches come from, in words."""

    def __post_init__(self) -> None:
        self.unmet = [proof for proof in self.proofs if not proof.holds(self.file)]

    def is_proved(self) -> bool:
        """Reads it all again."""
        return all(proof.holds(self.file) for proof in self.proofs)

    def offer(self, patches: Sequence[Patch], origin: str, proofs: Iterable[Proof] | None = None) -> bool:
        """Takes the parts of the patches that make some proof hold: one of `proofs`, or else one that is unmet."""
        tried, taken = self.file.patched(patches), list[Patch]()
        for proof in self.unmet if proofs is None else proofs:
            inside = [part for patch in patches if (part := patch.within(proof.start, proof.stop))]
            taken += inside if inside and proof.holds(tried) else ()
        self.take(taken, origin)
        return bool(taken)

    def take(self, patches: Sequence[Patch], origin: str) -> None:
        """Leaves alone what is proved already. A file of another step has sound records that would undo that."""
        doubtful = PatchedFile("", self.file.size, 0, None).patched(Patch(*p[:2], self.file, 0) for p in self.unmet)
        parts = (patch.within(*own[:2]) for patch in patches for own in doubtful.near(patch.start, patch.stop))
        if patches := list(filter(None, parts)):
            self.file, touched = self.file.patched(patches), PatchedFile("", self.file.size, 0, None).patched(patches)
            self.unmet = [p for p in self.unmet if not (touched.near(p.start, p.stop) and p.holds(self.file))]
            self.origins += [origin] * (origin not in self.origins)

    def doubts(self, start: int, stop: int) -> bool:
        return any(proof.start < stop and start < proof.stop for proof in self.unmet)


@dataclass(frozen=True)
class Overlay(Folder):
    """A folder as it would be with some files, given by their relative paths, in place of its own."""

    base: Folder | None = field(compare=False)
    above: Folder = field(compare=False)
    replaced: Mapping[str, File] = field(compare=False)

    @cached_property
    def parent(self) -> Folder:
        return self.above

    def listing(self) -> Iterator[tuple[str, File | Folder]]:
        folders = self.base.folders if self.base else {}
        yield from self.base.files.items() if self.base else ()
        yield from ((path, file) for path, file in self.replaced.items() if "/" not in path)
        for name in {*folders, *(path.partition("/")[0] for path in self.replaced if "/" in path)}:
            inside = {p.removeprefix(f"{name}/"): f for p, f in self.replaced.items() if p.startswith(f"{name}/")}
            yield name, Overlay(self.path_of(name), folders.get(name), self, inside)

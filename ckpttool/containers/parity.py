"""Reads and writes parity files. `docs/repair.md` describes them.

    header    magic, length, JSON under zlib, digest
    stripes   for each: the digests of its data cells and of its parity cell, a digest of those, and the parity cell
    header    again, and then its size, so that it can be found from the end

A column is some files end to end, and a stripe has one cell of each column of a group.
"""

from __future__ import annotations

import json
import struct
import zlib
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import cached_property

import xxhash

from ckpttool.containers.typed import typed
from ckpttool.core.arrays.records import Source, read_bytes
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.limits import TEXT_BYTES

VERSION = 1
DIGEST = 8
_MAGIC = b"ckpttool parity\n"
_LENGTH = struct.Struct("<Q")
cell_digest = xxhash.xxh3_64_digest


@dataclass(frozen=True)
class Group:
    """The files that are coded together."""

    columns: tuple[tuple[tuple[str, int], ...], ...]
    """Each has the paths and sizes of its files, as the seal has them."""
    cell: int
    shares: int
    """The number of parity files, and so of columns that may be lost."""

    @cached_property
    def stripes(self) -> int:
        return -(-max(sum(size for _, size in column) for column in self.columns) // self.cell)

    @property
    def stripe_size(self) -> int:
        return (len(self.columns) + 2) * DIGEST + self.cell


@dataclass(frozen=True)
class Header:
    version: int
    group: Group
    share: int
    names: tuple[str, ...]
    """Of all parity files of the save, so that a lost one shows."""
    seal_name: str
    seal: str
    """The whole text of the seal, which may be lost too. Only the first two groups have it."""
    seal_digest: str
    ranks_per_node: int

    def to_bytes(self) -> bytes:
        body = zlib.compress(json.dumps(asdict(self)).encode())
        return _MAGIC + _LENGTH.pack(len(body)) + body + cell_digest(body)

    def ending(self) -> bytes:
        return (header := self.to_bytes()) + _LENGTH.pack(len(header))


def stripe_parts(digests: bytes, cell: memoryview) -> tuple[bytes, bytes, memoryview]:
    digests += cell_digest(cell)
    return digests, cell_digest(digests), cell


@dataclass(frozen=True)
class ParityFile:
    source: Source
    header: Header
    start: int

    def stripe(self, number: int) -> tuple[Sequence[bytes] | None, bytes | None]:
        """Returns the digests of a stripe's data cells, and its parity cell. What is damaged is None."""
        group = self.header.group
        if (at := self.start + number * group.stripe_size) + group.stripe_size > self.source.size:
            return None, None
        data, end = read_bytes(self.source, at, group.stripe_size), (len(group.columns) + 1) * DIGEST
        if cell_digest(data[:end]) != data[end : end + DIGEST]:
            return None, None
        *digests, own = (data[at : at + DIGEST] for at in range(0, end, DIGEST))
        return digests, cell if cell_digest(cell := data[end + DIGEST :]) == own else None

    @property
    def is_whole(self) -> bool:
        stripes, end = self.header.group.stripes, 2 * self.start + _LENGTH.size
        if self.source.size != end + stripes * self.header.group.stripe_size:
            return False
        if read_bytes(self.source, 0, self.start) + _LENGTH.pack(self.start) != read_bytes(
            self.source, self.source.size - self.start - _LENGTH.size
        ):
            return False
        return all(self.stripe(number)[1] is not None for number in range(stripes))


def read_parity(source: Source) -> ParityFile | None:
    """Returns None if both copies of the header are damaged."""
    with suppress(DamagedError):
        if found := _header_at(source, 0):
            return found
    with suppress(DamagedError):
        (length,) = _LENGTH.unpack(read_bytes(source, source.size - _LENGTH.size, _LENGTH.size))
        return _header_at(source, source.size - _LENGTH.size - length)
    return None


def _header_at(source: Source, at: int) -> ParityFile | None:
    def unusable(cause: object) -> UnsupportedError:
        return UnsupportedError(f"{source.path} is no parity file that ckpttool wrote ({cause}); delete it")

    start = read_bytes(source, at, len(_MAGIC) + _LENGTH.size)
    (length,) = _LENGTH.unpack_from(start, len(_MAGIC))
    if not start.startswith(_MAGIC) or length > min(source.size, TEXT_BYTES.most):
        return None
    body = read_bytes(source, at + len(start), length)
    if cell_digest(body) != read_bytes(source, at + len(start) + length, DIGEST):
        return None
    try:
        fields = json.loads(zlib.decompressobj().decompress(body, TEXT_BYTES.most))
        if (version := fields["version"]) > VERSION:
            raise UnsupportedError(f"{source.path} is parity of version {version}; upgrade ckpttool")
    except (zlib.error, ValueError, LookupError, TypeError) as error:
        raise unusable(error) from error
    header = typed(fields, Header, unusable)
    if not (header.group.columns and 0 < header.group.cell <= 1 << 20 and 0 <= header.share < header.group.shares):
        raise unusable("its layout is impossible")
    return ParityFile(source, header, len(start) + length + DIGEST)

"""Lays out a zip as torch does: stored records, data aligned to 64 bytes, each CRC after its data."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from zlib_ng import zlib_ng

from ckpttool.containers.zip import structs as z
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.output_files import CrcOf, Segment, Summed, segment_size

ALIGNMENT = 64
_CRC_IN_CENTRAL = 16


def zip_segments(records: Iterable[tuple[str, bytes | Array]]) -> list[Segment]:
    body: list[Segment] = []
    directory: list[Segment] = []
    offset = count = 0
    for text, content in records:
        name, size = text.encode(), segment_size(content)
        data: Segment = content if isinstance(content, bytes) else Summed(content)
        crc = CrcOf(data) if isinstance(data, Summed) else struct.pack("<I", zlib_ng.crc32(data))
        flags = z.UTF8_NAME | (z.HAS_DESCRIPTOR if size else 0)
        wide = [value for value in (size, size, offset) if value >= z.OVERFLOW]
        zip64 = z.EXTRA.pack(z.ZIP64_EXTRA, 8 * len(wide)) + struct.pack(f"<{len(wide)}Q", *wide) if wide else b""

        filler = -(offset + z.LOCAL.size + len(name) + len(zip64) + z.EXTRA.size) % ALIGNMENT
        extra = zip64 + z.EXTRA.pack(z.FILLER_EXTRA, filler) + b"Z" * filler
        entry: list[Segment] = [
            z.LOCAL.pack(z.LOCAL_MAGIC, 0, flags, 0, 0, 0, 0, 0, 0, len(name), len(extra)) + name + extra
        ]
        if size:
            entry += [data, z.DESCRIPTOR_MAGIC, crc, struct.pack("<QQ" if wide else "<II", size, size)]

        short = min(size, z.OVERFLOW)
        fields = (0, 0, flags, 0, 0, 0, 0, short, short, len(name), len(zip64), 0, 0, 0, 0, min(offset, z.OVERFLOW))
        central = z.CENTRAL.pack(z.CENTRAL_MAGIC, *fields) + name + zip64
        directory += [central[:_CRC_IN_CENTRAL], crc if size else bytes(4), central[_CRC_IN_CENTRAL + 4 :]]
        body += entry
        offset, count = offset + sum(map(segment_size, entry)), count + 1
    return _joined([*body, *directory, z.end_records(count, sum(map(segment_size, directory)), offset)])


def _joined(segments: list[Segment]) -> list[Segment]:
    joined: list[Segment] = []
    for segment in segments:
        if joined and isinstance(segment, bytes) and isinstance(joined[-1], bytes):
            joined[-1] += segment
        else:
            joined.append(segment)
    return joined

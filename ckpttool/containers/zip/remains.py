"""Finds the records of a torch zip that has lost its directory, by walking it from the start."""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ckpttool.containers.zip import structs as z
from ckpttool.core.arrays.records import Record, read_bytes

_WINDOW = 1 << 20
_DESCRIPTORS = (struct.Struct("<4sIQQ"), struct.Struct("<4sIII"))


def surviving_records(whole: Record) -> dict[str, Record]:
    """Returns the records before the first that is cut, or whose header is damaged. Their CRCs are not compared."""
    return {name: record for name, _, record in _walk(whole) if record}


def start_of(whole: Record, name: str) -> int | None:
    """Returns where a record's data starts, even if its end is cut off."""
    return next((start for own, start, _ in _walk(whole) if own == name), None)


def _walk(whole: Record) -> Iterator[tuple[str, int, Record | None]]:
    source, at, stop = whole.source, whole.offset, whole.offset + whole.length
    while at + z.LOCAL.size <= stop:
        local = z.Local._make(z.LOCAL.unpack(read_bytes(source, at, z.LOCAL.size)))
        start = at + z.LOCAL.size + local.name_length + local.extra_length
        if local.magic != z.LOCAL_MAGIC or local.method != z.STORED or start > stop:
            break
        name = read_bytes(source, at + z.LOCAL.size, local.name_length).partition(b"/")[2].decode(errors="replace")
        stated = Record(source, start, local.size, local.crc or None), start + local.size
        found = _up_to_descriptor(Record(source, start, stop - start)) if local.flags & z.HAS_DESCRIPTOR else stated
        record, at = found or (None, stop)
        yield name, start, record


def _up_to_descriptor(rest: Record) -> tuple[Record, int] | None:
    """Returns the record, and the end of its descriptor. That alone has the size, and so must name its own place."""
    for skipped in range(0, rest.length, _WINDOW):
        length = min(_WINDOW + _DESCRIPTORS[0].size, rest.length - skipped)
        window, at = read_bytes(rest.source, rest.offset + skipped, length), -1
        while (at := window.find(z.DESCRIPTOR_MAGIC, at + 1)) >= 0:
            for form in (form for form in _DESCRIPTORS if at + form.size <= len(window)):
                _, crc, stored, size = form.unpack_from(window, at)
                if stored == size == skipped + at:
                    return Record(rest.source, rest.offset, size, crc or None), rest.offset + size + form.size
    return None

"""Finds the records of a zip, which may lie in the middle of a file.

A zip says most things twice. Both copies are compared, so damage to its structure shows as surely as damage to its
data does under the CRCs. `zipfile` would check less, and is too slow for an index of a million small zips.
"""

from __future__ import annotations

import struct
from collections.abc import Iterator

from ckpttool.containers.compressed import Inflated, inflate
from ckpttool.containers.zip import structs as z
from ckpttool.core.arrays.records import Record, Source, read_bytes
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.limits import INFLATED_BYTES, ZIP_DIRECTORY_BYTES, ZIP_ENTRIES
from ckpttool.storage.lookahead import looking_ahead
from ckpttool.storage.urls import is_url

_READ_AHEAD = 1024
_FEW = 8
"""Records of a zip with one tensor."""
_LONGEST_COMMENT = 0xFFFF
_TORCH_TAIL = z.END64.size + z.LOCATOR.size + z.END.size


def zip_records(whole: Record, below_top: bool = True) -> dict[str, Record]:
    """Returns the records by their names below the top folder, whatever that is called, or else by whole names."""
    try:
        return _Zip(whole).records(below_top)
    except struct.error as error:
        raise _fault(whole, "has a broken zip directory") from error


def zips_in(source: Source) -> list[Record]:
    """Returns the records of a file that is torch zips end to end, as DCP's are. Raises if it holds anything else."""
    records, stop = list[Record](), source.size
    while stop or not records:
        before = Record(source, 0, stop)
        magic, *_, size, offset = z.END64.unpack_from(read_bytes(source, stop - _TORCH_TAIL, _TORCH_TAIL))
        if magic != z.END64_MAGIC or (length := offset + size + _TORCH_TAIL) > stop:
            raise _fault(before, "does not end as a torch zip does")
        records += zip_records(Record(source, stop := stop - length, length)).values()
    return records


def _fault(whole: Record, message: str, code: Code = Code.FILE_CORRUPT) -> DamagedError:
    inside = whole.length != whole.source.size
    byte_range = (whole.offset, whole.offset + whole.length) if inside else None
    return DamagedError(Finding(code, message, whole.source.path, byte_range=byte_range))


class _Zip:
    def __init__(self, whole: Record) -> None:
        self._whole = whole
        self._window_start, self._window = 0, b""

    def records(self, below_top: bool) -> dict[str, Record]:
        count, size, offset, tail = self._directory()
        path = self._whole.source.path
        self._expect(count * z.CENTRAL.size <= size, "has a damaged zip directory")
        ZIP_ENTRIES.check(count, path)
        entries = list(self._entries(self._read(offset, ZIP_DIRECTORY_BYTES.check(size, path)), count))
        # Torch leaves these fields zero, and ends the same way every time; other writers are free to differ.
        if entries and sum(not (e.made_by or e.version) for e, _ in entries) * 2 > len(entries):
            spare = any(e.made_by or e.disk or e.internal_attributes or e.external_attributes for e, _ in entries)
            self._expect(not spare, "has a damaged zip directory")
            self._expect(
                len(tail) != _TORCH_TAIL or tail == z.end_records(count, size, offset), "has a damaged zip end"
            )
        records = {
            (name.partition(b"/")[2] if below_top else name).decode(errors="replace"): self._record(entry, name)
            for entry, name in (
                looking_ahead(entries, self._fetch_header) if is_url(path) and count > _FEW else entries
            )
        }
        # Records that share their bytes would let a small file hold any amount of data.
        self._expect(sum(entry.stored_size for entry, _ in entries) <= offset, "has zip records that overlap")
        INFLATED_BYTES.check(sum(entry.size for entry, _ in entries if entry.method != z.STORED), path)
        records.pop("", None)
        return records

    def _fetch_header(self, entry: tuple[z.Central, bytes]) -> None:
        read_bytes(self._whole.source, self._whole.offset + entry[0].offset, z.LOCAL.size)

    def _directory(self) -> tuple[int, int, int, bytes]:
        """Returns the central directory's entry count, size and offset, and the bytes that follow it."""
        length = self._whole.length
        for reach in (_READ_AHEAD, _LONGEST_COMMENT + _TORCH_TAIL):
            start = max(0, length - reach)
            tail = self._read(start, length - start)
            at = tail.rfind(z.END_MAGIC, 0, max(0, len(tail) - z.END.size + 4))
            if at >= 0 and (at >= _TORCH_TAIL or not start):
                break
        else:
            cause = "its end is overwritten with zeros" if tail and not any(tail[-z.END.size :]) else "it is cut short"
            raise _fault(self._whole, f"has no zip directory: {cause if length else 'it is empty'}", Code.FILE_SHORT)
        *_, count, size, offset, comment = z.END.unpack_from(tail, at)
        self._expect(at + z.END.size + comment == len(tail), "does not end where its zip ends")
        if at >= z.END64.size + z.LOCATOR.size and tail.startswith(z.LOCATOR_MAGIC, at - z.LOCATOR.size):
            at -= z.END64.size + z.LOCATOR.size
            magic, *_, count, size, offset = z.END64.unpack_from(tail, at)
            self._expect(magic == z.END64_MAGIC, "has a damaged zip end")
        self._expect(offset + size == start + at, "has a zip directory that is not where its end record says")
        return count, size, offset, tail[at:]

    def _entries(self, directory: bytes, count: int) -> Iterator[tuple[z.Central, bytes]]:
        at = 0
        for _ in range(count):
            entry = z.Central._make(z.CENTRAL.unpack_from(directory, at))
            self._expect(entry.magic == z.CENTRAL_MAGIC, "has a damaged zip directory")
            name_stop = at + z.CENTRAL.size + entry.name_length
            name, at = directory[at + z.CENTRAL.size : name_stop], name_stop + entry.extra_length + entry.comment_length
            if z.OVERFLOW in (entry.size, entry.stored_size, entry.offset):
                entry = _widened(entry, _extras(directory[name_stop : name_stop + entry.extra_length]))
            yield entry, name
        self._expect(at == len(directory), "has a damaged zip directory")

    def _record(self, entry: z.Central, name: bytes) -> Record:
        local = z.Local._make(z.LOCAL.unpack(self._read(entry.offset, z.LOCAL.size)))
        rest = self._read(entry.offset + z.LOCAL.size, local.name_length + local.extra_length)
        start = entry.offset + z.LOCAL.size + len(rest)
        extras = _extras(rest[local.name_length :])
        agrees = (
            local.magic == z.LOCAL_MAGIC
            and local[2:6] == entry[3:7]
            and (entry.made_by or local.version == entry.version)
            and rest[: local.name_length] == name
            and (entry.made_by or extras.keys() <= {z.ZIP64_EXTRA, z.FILLER_EXTRA})
            and not extras.get(z.FILLER_EXTRA, b"").strip(b"Z")
            and (entry.method != z.STORED or entry.size == entry.stored_size)
            and start + entry.stored_size <= self._whole.length
            and self._second_copy_agrees(entry, local, start + entry.stored_size)
        )
        self._expect(bool(agrees), f"has damaged zip headers for the record {name.decode(errors='replace')}")
        # Torch can be told to skip checksums, and then writes 0.
        record = Record(self._whole.source, self._whole.offset + start, entry.stored_size, entry.crc or None)
        if entry.method == z.DEFLATED:
            return Record(Inflated(record, inflate, entry.size), 0, entry.size, record.crc)
        if entry.method != z.STORED:
            raise UnsupportedError(f"{record.source.path} uses zip compression method {entry.method}")
        return record

    def _second_copy_agrees(self, entry: z.Central, local: z.Local, data_stop: int) -> bool:
        """Compares the CRC and the sizes with their copy after the data, or else in the local header."""
        stated = (entry.crc, entry.stored_size, entry.size)
        in_header = (local.crc, local.stored_size, local.size)
        if not entry.flags & z.HAS_DESCRIPTOR:
            return in_header in (stated, (entry.crc, z.OVERFLOW, z.OVERFLOW))
        if not entry.made_by and any(in_header):
            return False
        found = self._read(data_stop, 24)
        forms = [struct.pack("<IQQ", *stated), *([struct.pack("<III", *stated)] if max(stated) <= z.OVERFLOW else [])]
        return found.removeprefix(z.DESCRIPTOR_MAGIC).startswith(tuple(forms))

    def _read(self, offset: int, length: int) -> bytes:
        at = offset - self._window_start
        if at < 0 or at + length > len(self._window):
            self._expect(offset + length <= self._whole.length, "has a zip header that points past its end")
            wanted = min(max(length, _READ_AHEAD), self._whole.length - offset)
            self._window = read_bytes(self._whole.source, self._whole.offset + offset, wanted)
            self._window_start, at = offset, 0
        return self._window[at : at + length]

    def _expect(self, holds: bool, message: str) -> None:
        if not holds:
            raise _fault(self._whole, message)


def _extras(data: bytes) -> dict[int, bytes]:
    fields, at = {}, 0
    while at < len(data):
        kind, length = z.EXTRA.unpack_from(data, at)
        (fields[kind],) = struct.unpack_from(f"{length}s", data, at + z.EXTRA.size)
        at += z.EXTRA.size + length
    return fields


def _widened(entry: z.Central, extras: dict[int, bytes]) -> z.Central:
    names = [name for name in ("size", "stored_size", "offset") if getattr(entry, name) == z.OVERFLOW]
    values = struct.unpack_from(f"<{len(names)}Q", extras.get(z.ZIP64_EXTRA, b""))
    return entry._replace(**dict(zip(names, values, strict=True)))

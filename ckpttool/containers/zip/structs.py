"""Defines the fixed parts of a zip file.

    [local header, name, extra, data, descriptor] for each record
    [central header, name, extra]                 for each record
    zip64 end record, zip64 locator, end record

A 32-bit size or offset of all ones means that the value is in the zip64 extra field, or the zip64 end record.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

LOCAL_MAGIC, CENTRAL_MAGIC, DESCRIPTOR_MAGIC = b"PK\x03\x04", b"PK\x01\x02", b"PK\x07\x08"
END_MAGIC, END64_MAGIC, LOCATOR_MAGIC = b"PK\x05\x06", b"PK\x06\x06", b"PK\x06\x07"
HAS_DESCRIPTOR, UTF8_NAME = 0x0008, 0x0800
STORED, DEFLATED = 0, 8
ZIP64_EXTRA, FILLER_EXTRA = 0x0001, 0x4246
OVERFLOW, OVERFLOW16 = 0xFFFF_FFFF, 0xFFFF
TORCH_END64_VERSIONS = (0x031E, 0x002D)

LOCAL = struct.Struct("<4s5H3I2H")
CENTRAL = struct.Struct("<4s6H3I5H2I")
END = struct.Struct("<4s4H2IH")
END64 = struct.Struct("<4sQ2H2I4Q")
LOCATOR = struct.Struct("<4sIQI")
EXTRA = struct.Struct("<2H")


class Local(NamedTuple):
    magic: bytes
    version: int
    flags: int
    method: int
    time: int
    date: int
    crc: int
    stored_size: int
    size: int
    name_length: int
    extra_length: int


class Central(NamedTuple):
    magic: bytes
    made_by: int
    version: int
    flags: int
    method: int
    time: int
    date: int
    crc: int
    stored_size: int
    size: int
    name_length: int
    extra_length: int
    comment_length: int
    disk: int
    internal_attributes: int
    external_attributes: int
    offset: int


def end_records(count: int, directory_size: int, directory_offset: int) -> bytes:
    """Returns the 98 bytes with which torch ends every zip."""
    short_count = min(count, OVERFLOW16)
    short_size, short_offset = min(directory_size, OVERFLOW), min(directory_offset, OVERFLOW)
    return (
        END64.pack(END64_MAGIC, 44, *TORCH_END64_VERSIONS, 0, 0, count, count, directory_size, directory_offset)
        + LOCATOR.pack(LOCATOR_MAGIC, 0, directory_offset + directory_size, 1)
        + END.pack(END_MAGIC, 0, 0, short_count, short_count, short_size, short_offset, 0)
    )

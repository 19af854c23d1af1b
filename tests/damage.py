"""Ways to damage a checkpoint, as disks, copies and crashes do."""

import os
import pickle
import struct
import zlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from ckpttool.core.arrays.records import Record
from ckpttool.discovery.locate import locate
from ckpttool.discovery.saves.save import read_save
from ckpttool.engine.placements import place
from ckpttool.formats.base import ReadOptions


@dataclass(frozen=True)
class Spot:
    """The first element of a stored piece of a tensor."""

    key: str
    dtype: np.dtype
    path: Path
    offset: int
    record: Record


def read(checkpoint):
    save = read_save(locate(checkpoint), ReadOptions())
    return save.as_one(save.further_models)


def spots(checkpoint, role, name="", replica=False):
    placements, _ = place(t for t in read(checkpoint).tensors.values() if t.role == role and name in t.name)
    return [
        Spot(t.key, t.dtype.numpy, Path(r.source.path), r.offset + piece.offset * t.dtype.itemsize, r)
        for t, _, piece, is_replica in placements
        if is_replica is replica and t.dtype.is_float and isinstance(r := piece.origin, Record)
    ]


def rewrite(path, data):
    """Bit rot leaves the file's time alone."""
    before = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns + 1))


def flip(path, offset, bit=0):
    data = bytearray(path.read_bytes())
    data[offset] ^= 1 << bit
    rewrite(path, data)


def save_instead(spot, change):
    """As if the job had saved `change(value)` there: the CRC is valid."""
    data = bytearray(spot.path.read_bytes())
    value = np.frombuffer(data, spot.dtype, 1, spot.offset)
    value[:] = change(value.astype(np.float64))
    if spot.record.crc is not None:
        stop = spot.record.offset + spot.record.length
        old, new = (struct.pack("<I", crc) for crc in (spot.record.crc, zlib.crc32(data[spot.record.offset : stop])))
        data = data[:stop] + data[stop:].replace(old, new, 2)
    rewrite(spot.path, data)


def swap(first, second):
    one, two = first.read_bytes(), second.read_bytes()
    rewrite(first, two)
    rewrite(second, one)


def edit_dcp_index(folder, change):
    """With torch's own classes."""
    metadata = pickle.loads((folder / ".metadata").read_bytes())
    change(metadata)
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))

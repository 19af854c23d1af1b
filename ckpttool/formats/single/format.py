"""Recognises the three one-file formats."""

from __future__ import annotations

from typing import TYPE_CHECKING

from ckpttool.containers.safetensors import is_safetensors, read_safetensors
from ckpttool.containers.torch.read import is_torch_file
from ckpttool.containers.zip.read import zip_records
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import FileFormat, Origin, Place, ReadOptions
from ckpttool.formats.single import HDF5, NOTES, SAFETENSORS, TORCH
from ckpttool.storage.files import File

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


class _Single(FileFormat):
    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.single.reader import read

        return read(self.name, place, options)

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        from ckpttool.formats.single.writer import plan

        return plan(source, origin, request)


class Safetensors(_Single):
    name = title = SAFETENSORS
    spellings, suffixes = ("safetensor",), ("safetensors",)

    def recognises_file(self, file: File) -> bool:
        return is_safetensors(file)

    def is_ours(self, file: File) -> bool:
        return NOTES in read_safetensors(file).metadata


class Torch(_Single):
    name, title = TORCH, "torch.save"
    spellings, suffixes = ("pt", "pth", "pytorch"), ("pt", "pth", "bin", "ckpt")

    def recognises_file(self, file: File) -> bool:
        return is_torch_file(file) and not file.name.endswith(".distcp")

    def is_ours(self, file: File) -> bool:
        return NOTES in zip_records(Record(file, 0, file.size))


class Hdf5(_Single):
    name, title = HDF5, "HDF5"
    spellings, suffixes = ("h5",), ("h5", "hdf5")

    def recognises_file(self, file: File) -> bool:
        return read_bytes(file, 0, min(file.size, len(_HDF5_MAGIC))) == _HDF5_MAGIC

    def is_ours(self, file: File) -> bool:
        return True

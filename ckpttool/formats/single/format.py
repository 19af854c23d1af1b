"""Recognises the three one-file formats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ckpttool.containers.safetensors import is_safetensors, read_safetensors
from ckpttool.containers.torch.read import is_torch_file
from ckpttool.containers.zip.read import zip_records
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.output_files import OutputFile
from ckpttool.formats.base import FileFormat, Origin, Place, ReadOptions
from ckpttool.formats.common.trainer_files import rank_of
from ckpttool.formats.single import HDF5, NOTES, SAFETENSORS, TORCH
from ckpttool.storage.files import File, Folder

if TYPE_CHECKING:
    from ckpttool.formats.plan import Plan, Request

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"


class OneFile(FileFormat):
    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.single.reader import read

        return read(self.name, place, options)

    def read_state(self, name: str, files: Sequence[File], folder: Folder, options: ReadOptions) -> Checkpoint:
        """Reads a file that a trainer saved beside its model, or one such file of each rank."""
        from ckpttool.formats.single.state_files import read_rank_files, read_state_file

        is_per_rank = rank_of(files[0].name) is not None
        return read_rank_files(name, files, folder) if is_per_rank else read_state_file(name, files[0], options)

    def read_carried(self, name: str, file: File) -> Checkpoint:
        """Reads a file that its own format's reader has not opened, so that its checksums and values are checked."""
        from ckpttool.formats.single.state_files import read_as_state

        return read_as_state(name, file)

    def read_opaque(self, name: str, file: File) -> Checkpoint:
        """Does the same for a file that its own format's reader does not understand, and interprets nothing in it."""
        from ckpttool.formats.single.state_files import as_container

        return as_container(name, file)

    def lay_out(self, source: Checkpoint, origin: Origin, request: Request) -> Plan:
        from ckpttool.formats.single.writer import plan

        return plan(source, origin, request)


class Safetensors(OneFile):
    name = title = SAFETENSORS
    spellings, suffixes = ("safetensor",), ("safetensors",)

    def recognises_file(self, file: File) -> bool:
        return is_safetensors(file)

    def is_ours(self, file: File) -> bool:
        return NOTES in read_safetensors(file).metadata


class Torch(OneFile):
    name, title = TORCH, "torch.save"
    spellings, suffixes = ("pt", "pth", "pytorch"), ("pt", "pth", "bin", "ckpt")

    def recognises_file(self, file: File) -> bool:
        return is_torch_file(file) and not file.name.endswith(".distcp")

    def is_ours(self, file: File) -> bool:
        return NOTES in zip_records(Record(file, 0, file.size))

    def without_optimizer(self, place: Place) -> OutputFile | None:
        from ckpttool.formats.single.trimming import without_optimizers

        return without_optimizers(place.file) if place.file else None


class Hdf5(OneFile):
    name, title = HDF5, "HDF5"
    spellings, suffixes = ("h5",), ("h5", "hdf5")

    def recognises_file(self, file: File) -> bool:
        return read_bytes(file, 0, min(file.size, len(_HDF5_MAGIC))) == _HDF5_MAGIC

    def is_ours(self, file: File) -> bool:
        return True

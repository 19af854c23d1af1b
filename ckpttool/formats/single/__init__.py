"""One-file checkpoints: safetensors, `torch.save` and HDF5. Their keys are `<role>/<name>`."""

from __future__ import annotations

from contextlib import suppress

from ckpttool.containers.safetensors import is_safetensors, read_safetensors
from ckpttool.containers.torch.read import is_torch_file
from ckpttool.containers.zip.read import zip_records
from ckpttool.core.arrays.records import Record, read_bytes
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.formats.base import Adapter
from ckpttool.storage.files import File

SAFETENSORS, TORCH, HDF5 = ADAPTERS = tuple(
    Adapter(name, title, lambda folder: False, is_export=True, is_one_file=True)
    for name, title in (("safetensors", "safetensors"), ("torch", "torch.save"), ("hdf5", "HDF5"))
)
NOTES = "ckpttool"
"""The name under which each of the three keeps what ckpttool knows beyond the tensors."""

_HDF5_MAGIC = b"\x89HDF\r\n\x1a\n"
_SUFFIXES = {"safetensors": SAFETENSORS, "h5": HDF5, "hdf5": HDF5} | dict.fromkeys(("pt", "pth", "bin", "ckpt"), TORCH)


def has_known_suffix(file: File) -> bool:
    return file.name.rpartition(".")[2].lower() in _SUFFIXES


def adapter_for(file: File) -> Adapter | None:
    """By content. The suffix decides only for a file too damaged to tell, so that it is reported as damaged."""
    if is_safetensors(file):
        return SAFETENSORS
    if is_torch_file(file) and not file.name.endswith(".distcp"):
        return TORCH
    if read_bytes(file, 0, min(file.size, len(_HDF5_MAGIC))) == _HDF5_MAGIC:
        return HDF5
    return _SUFFIXES.get(file.name.rpartition(".")[2].lower())


def is_export(file: File) -> bool:
    """Written by ckpttool, and so whole in itself wherever it lies."""
    adapter = adapter_for(file)
    with suppress(DamagedError, UnsupportedError):
        if adapter is SAFETENSORS:
            return NOTES in read_safetensors(file).metadata
        if adapter is TORCH:
            return NOTES in zip_records(Record(file, 0, file.size))
    return adapter is HDF5

"""Reads the weights inside an archive: a Megatron store, or one torch file."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.containers.tar import read_tar
from ckpttool.containers.text import read_yaml
from ckpttool.containers.torch.read import read_torch
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, damaged
from ckpttool.core.findings import Code
from ckpttool.formats.base import Place, ReadOptions
from ckpttool.formats.megatron.format import Megatron
from ckpttool.formats.megatron.read.nemo_config import NEMO_CONFIG, NEMO_WEIGHTS
from ckpttool.formats.nemo import NAME
from ckpttool.formats.single.reader import from_torch
from ckpttool.storage.files import Folder

_ONE_FILE = "model_weights.ckpt"


def read(place: Place, options: ReadOptions) -> Checkpoint:
    assert place.file is not None
    top = read_tar(place.file)
    while not top.files and len(top.folders) == 1:  # packed by hand, with its folder's name
        (top,) = top.folders.values()
    return replace(_contents(top, options), format=NAME, files=[place.file], native=None)


def _contents(top: Folder, options: ReadOptions) -> Checkpoint:
    megatron = Megatron()
    if megatron.wraps(top):
        return replace(
            megatron.read(Place(top.folders["weights"], top, wrapped=True), options), names_from=megatron.name
        )
    read_yaml(top.require(NEMO_CONFIG))
    if NEMO_WEIGHTS in top.folders:
        return replace(megatron.read(Place(top.folders[NEMO_WEIGHTS]), options), names_from=megatron.name)
    if file := top.files.get(_ONE_FILE):
        return from_torch(file, read_torch(file), options)
    if any(_ONE_FILE in folder.files for folder in top.folders.values()):
        raise UnsupportedError(f"{top.path} has a file for each model-parallel rank, from before Megatron Core")
    raise damaged(Code.FILE_MISSING, f"holds neither {_ONE_FILE} nor {NEMO_WEIGHTS}/", top.path)

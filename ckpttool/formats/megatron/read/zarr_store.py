"""Reads the `zarr` backend as a store: a folder of chunks for each tensor, and a torch file for each object."""

from __future__ import annotations

from functools import partial
from typing import Any

from ckpttool.containers.parsed import note_parsed
from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.containers.zarr import read_zarr
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Container
from ckpttool.core.errors import DamagedError
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.dcp_store.index import ChunkedTensor
from ckpttool.formats.common.dcp_store.read import Store
from ckpttool.formats.common.reading import stop_at
from ckpttool.formats.megatron import BACKEND
from ckpttool.formats.megatron.layout.objects import ObjectKey, held
from ckpttool.storage.files import File, Folder


class ZarrStore(Store):
    """It has no index, so a tensor or an object is there if its folder is."""

    def __init__(self, folder: Folder, options: ReadOptions, prefix: str = "") -> None:
        self.folder, self.attributes, self.ranks, self.findings = folder, {}, None, []
        self.files, self.arrays, self.tensors = [folder.files[BACKEND]], {}, {}
        self._objects: dict[str, File] = {}
        for stored, inner in folder.folders.items():
            key = stored.removeprefix(prefix)
            if not options.optimizer and "optimizer." in key:
                continue
            if stored.endswith(".sync"):  # the locks of ranks that wrote into one chunk
                self.files += inner.files.values()
            elif any(name == ".zarray" or name.replace(".", "").isdecimal() for name in inner.files):
                self._add_array(key, inner)
            else:
                named = {f"{key}/{name.removesuffix('.pt')}": file for name, file in inner.files.items()}
                self._objects |= {name: file for name, file in named.items() if ObjectKey.parse(name)}
        stop_at(() if options.salvage else self.findings)
        self.files += self._objects.values()
        self.value_keys = list(self._objects)
        self.keys = [*self.arrays, *self.value_keys]
        for file in self.files:
            note_parsed(file.path)

    def _add_array(self, key: str, folder: Folder) -> None:
        try:
            found = read_zarr(key, {name: Record(f, 0, f.size) for name, f in folder.files.items()}, folder.path_of)
        except DamagedError as error:
            self.findings += error.findings
            return
        array = self.arrays[key] = found.array
        self.tensors[key] = ChunkedTensor(array.dtype, array.shape, array.starts, array.stops, ())
        self.files += (folder.files[name] for name in found.keys)
        self.findings += found.faults

    def _file_of(self, key: str) -> TorchFile:
        return read_torch(self._objects[key])

    def value(self, key: str) -> Any:
        return held(self._file_of(key).value)

    def copies(self, key: str) -> dict[str, Any]:
        return {self._objects[key].path: self.value(key)}

    @property
    def containers(self) -> list[Container]:
        return [partial(lambda key: self._file_of(key).records(), key) for key in self.value_keys]

    @property
    def value_containers(self) -> list[Container]:
        return self.containers

"""Recognises a step of Orbax, or one tree of it."""

from __future__ import annotations

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import Format, Place, ReadOptions
from ckpttool.formats.orbax import NAME, STEP_METADATA, is_tree
from ckpttool.storage.files import Folder


class Orbax(Format):
    name, title = NAME, "Orbax"
    markers = (STEP_METADATA,)
    is_read_only = True

    def recognises(self, folder: Folder) -> bool:
        return STEP_METADATA in folder.files or is_tree(folder)

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.orbax.reader import read

        return read(place, options)

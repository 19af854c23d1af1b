"""Recognises a `.nemo` archive."""

from __future__ import annotations

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.base import FileFormat, Place, ReadOptions
from ckpttool.formats.nemo import NAME
from ckpttool.storage.files import File


class Nemo(FileFormat):
    name, title = NAME, "NeMo"
    suffixes = (NAME,)
    has_own_settings = is_read_only = True

    def recognises_file(self, file: File) -> bool:
        """Any tar file starts as one of these does, so only the name tells."""
        return file.name.lower().endswith(f".{NAME}")

    def is_ours(self, file: File) -> bool:
        """ckpttool writes none, but each is whole in itself."""
        return True

    def read(self, place: Place, options: ReadOptions) -> Checkpoint:
        from ckpttool.formats.nemo.reader import read

        return read(place, options)

"""Names the layouts that ckpttool recognises and does not read, so that none is called "not a checkpoint"."""

from __future__ import annotations

import re
from contextlib import suppress

from ckpttool.core.errors import StorageError, UnsupportedError
from ckpttool.storage.files import File, Folder

_BY_FILE = {
    r"_CHECKPOINT_METADATA|manifest\.ocdbt": "an Orbax checkpoint",
    r"_METADATA _sharding": "an Orbax checkpoint",
    r"model_\d+\.pt metadata\.pkl": "a checkpoint of torchtitan's own checkpointer",
}


def refuse_unread(folder: Folder) -> None:
    for patterns, what in _BY_FILE.items():
        if all(any(map(re.compile(pattern).fullmatch, folder.files)) for pattern in patterns.split()):
            raise UnsupportedError(f"{folder.path} holds {what}, which ckpttool does not read")


def refuse_unread_file(file: File) -> None:
    if file.name.lower().endswith(".nemo"):
        raise UnsupportedError(f"{file.path} is a .nemo archive, which ckpttool does not read; unpack it with tar")


def refuse_unread_below(folder: Folder, depth: int = 2) -> None:
    """Looks deeper, where nothing else was found. Orbax keeps its marks as deep as `<step>/<item>/`."""
    with suppress(StorageError):
        refuse_unread(folder)
        for file in folder.files.values():
            refuse_unread_file(file)
        for name, inner in folder.folders.items() if depth else ():
            if depth == 1 or re.search(r"\d", name):
                refuse_unread_below(inner, depth - 1)

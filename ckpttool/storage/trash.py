"""Delete a save so that no kill can leave a part of it where a framework looks.

One rename takes it into a hidden folder, and only then do its files go. Links are removed, never followed.
An object store has no rename. There the marker goes first, so that what a kill leaves is plainly incomplete.
"""

from __future__ import annotations

import os
import shutil
from collections.abc import Collection
from contextlib import suppress

from ckpttool.shards.errors import StorageError
from ckpttool.storage.files import Folder, entry_at, storage_errors
from ckpttool.storage.staging import remove_file
from ckpttool.storage.urls import is_url

_TRASH = ".ckpttool-pruned"


def discard(path: str, markers: Collection[str]) -> None:
    """`markers` are the names of the files without which a framework does not take a save for whole."""
    if is_url(path):
        entry = entry_at(path)
        files = [file for _, file in entry.walk()] if isinstance(entry, Folder) else [entry] if entry else []
        for file in sorted(files, key=lambda file: (file.name not in markers, -file.size)):
            remove_file(file.path)
        return
    parent, name = os.path.split(os.path.abspath(path))
    trash = os.path.join(parent, _TRASH)
    empty_trash(parent)
    with storage_errors("remove", path):
        os.mkdir(trash)
        os.rename(path, os.path.join(trash, name))
        # After a power cut, the rename must not be undone while the deletions stand.
        descriptor = os.open(parent, os.O_RDONLY)
        with suppress(OSError):
            os.fsync(descriptor)
        os.close(descriptor)
    empty_trash(parent)


def empty_trash(folder: str) -> None:
    """Finish what a killed deletion left."""
    trash = os.path.join(folder, _TRASH)
    if os.path.islink(trash):
        raise StorageError(f"{trash} is a link, which ckpttool did not make; remove it")
    if os.path.exists(trash):
        with storage_errors("remove", trash):
            shutil.rmtree(trash)

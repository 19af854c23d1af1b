"""Delete a save so that no kill can leave a part of it where a framework looks.

One rename takes it into a hidden folder, and only then do its files go. Links are removed, never followed.
"""

from __future__ import annotations

import os
import shutil
from contextlib import suppress

from ckpttool.shards.errors import StorageError
from ckpttool.storage.files import storage_errors

_TRASH = ".ckpttool-pruned"


def discard(path: str) -> None:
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

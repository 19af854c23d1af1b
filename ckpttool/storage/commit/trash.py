"""Deletes a save so that no kill can leave a part of it where a framework looks.

One rename takes it into a hidden folder, and only then do its files go. Links are removed, never followed.
A bucket, mounted or not, has no rename. There the marker goes first, so that what a kill leaves is plainly incomplete.
"""

from __future__ import annotations

import errno
import os
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from ckpttool.core.errors import StorageError
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.claims import Claim, claimed, renames_folders
from ckpttool.storage.commit.staging import remove_file
from ckpttool.storage.files import Folder, entry_at, storage_errors
from ckpttool.storage.mounts import is_bucket
from ckpttool.storage.urls import is_url

_TRASH = ".ckpttool-pruned"


@contextmanager
def deleting(run: str, paths: Collection[str], markers: Collection[str]) -> Iterator[Callable[[str], None]]:
    """Gives a function that deletes one of `paths`, once it is clear that all of them can be deleted.

    Only one command at a time deletes in a run. It first finishes what a killed one left.
    """
    trash = os.path.join(run, _TRASH)
    if is_url(run) or not (paths or os.path.lexists(trash)):  # a run with nothing to delete may well be read-only
        yield partial(discard, markers=markers)
        return
    _ensure_removable(paths)
    with storage_errors("write", run):
        if in_place := is_bucket(run) or not renames_folders(trash, run):
            disk.remove_singly(trash)
    if in_place:
        yield partial(_discard_mounted, markers=markers)
        return
    with ExitStack() as stack:
        try:
            delete = partial(_dispose_of, stack.enter_context(claimed(trash, run)))
        except StorageError as error:
            if getattr(error.__cause__, "errno", None) not in (errno.ENOSPC, errno.EDQUOT):
                raise
            delete = partial(_dispose_without_room, trash)
        yield delete


def _ensure_removable(paths: Iterable[str]) -> None:
    for path in paths:
        with storage_errors("remove", path):
            disk.ensure_removable(path)


def _dispose_of(claim: Claim, path: str) -> None:
    with storage_errors("remove", path):
        claim.dispose_of(os.path.abspath(path))


def _dispose_without_room(trash: str, path: str) -> None:
    """Deletes on a full disk, which is when people prune. With no room for a hidden folder, the save becomes it."""
    with storage_errors("remove", path):
        disk.remove(trash)
        if disk.is_folder(path):
            disk.rename(path, trash)
        else:
            disk.unlink(path)
        disk.sync_folder(os.path.dirname(trash) or os.curdir)
        disk.remove(trash)


def _discard_mounted(path: str, markers: Collection[str]) -> None:
    """Deletes as `discard` does, but with the folders and the litter, and without following links."""
    with storage_errors("remove", path):
        files = {inner: found.st_size for inner, found in disk.files_below(path)}
        for file in sorted(files, key=lambda file: (os.path.basename(file) not in markers, -files[file])):
            disk.unlink(file)
        disk.remove_singly(path)


def discard(path: str, markers: Collection[str]) -> None:
    """Deletes file by file, beginning with the `markers`, without which no framework takes a save for whole."""
    entry = entry_at(path)
    files = [file for _, file in entry.walk()] if isinstance(entry, Folder) else [entry] if entry else []
    for file in sorted(files, key=lambda file: (file.name not in markers, -file.size)):
        remove_file(file.path)

"""Puts finished output in its place. What was there is kept until the rename is durable, and returns on an error."""

from __future__ import annotations

import errno
import hashlib
import os
import re
import stat
from collections.abc import Iterable
from contextlib import suppress

from ckpttool.storage.backends import disk
from ckpttool.storage.commit.claims import Claim

_LONGEST_STEM = 200  # bytes; with its suffix, a hidden name must fit into 255


def work_folder(target: str) -> str:
    return _hidden(target, "partial")


def has_leftovers(target: str) -> bool:
    return any(os.path.lexists(_hidden(target, purpose)) for purpose in ("partial", "replaced"))


def _hidden(target: str, purpose: str) -> str:
    parent, name = os.path.split(target)
    if len(encoded := os.fsencode(name)) > _LONGEST_STEM:
        name = hashlib.sha256(encoded).hexdigest()
    return os.path.join(parent, f".{name}.ckpttool-{purpose}")


def commit(output: str, target: str, force: bool, superseded: Iterable[str] = ()) -> None:
    """Renames `output` to `target`. The `superseded` files go first, and return with the old output on an error."""
    for folder in disk.folders_below(output):
        disk.sync_folder(folder)
    new, old = os.lstat(output), disk.status(target)
    withdrawn = {path: f"{output}.superseded-{number}" for number, path in enumerate(superseded)}
    try:
        for path, place in withdrawn.items():
            _withdraw(path, place)
        if old is None or (not force and stat.S_ISDIR(new.st_mode)):
            disk.rename(output, target)  # which fails if the folder has been filled since we looked
        elif not disk.exchange(output, target):
            # A file is never absent, as a job may be reading a pointer. A folder is, between the two renames.
            move = disk.rename if stat.S_ISDIR(old.st_mode) or stat.S_ISDIR(new.st_mode) else disk.link
            move(target, _hidden(target, "replaced"))
            disk.rename(output, target)
        disk.sync_folder(os.path.dirname(target))
    except BaseException:
        with suppress(OSError):
            _roll_back(output, target, new, was_taken=force and old is not None)
            for path, place in withdrawn.items() if not _is_at(target, new) else ():
                disk.rename(place, path)
        raise


def _withdraw(path: str, place: str) -> None:
    try:
        disk.rename(path, place)
    except OSError as error:
        if error.errno == errno.EXDEV:  # it lies beside a link to the output
            disk.unlink(path)
        elif error.errno != errno.ENOENT:
            raise
    disk.sync_folder(os.path.dirname(path) or os.curdir)


def _is_at(path: str, wanted: os.stat_result) -> bool:
    return (there := disk.status(path)) is not None and os.path.samestat(there, wanted)


def _roll_back(output: str, target: str, new: os.stat_result, was_taken: bool) -> None:
    """Undoes a commit by what is there, since a signal can come between a step and any note of it."""
    replaced = _hidden(target, "replaced")
    if _is_at(target, new):
        if disk.status(output):
            disk.exchange(output, target)
        elif not was_taken or disk.is_folder(target) or disk.is_folder(replaced):
            disk.rename(target, output)
        elif disk.status(replaced):
            disk.rename(replaced, target)
    if disk.status(replaced) and not disk.status(target):
        disk.rename(replaced, target)
    disk.unlink(replaced)  # a second name of the old file


def settle_replaced(target: str, claim: Claim) -> None:
    """Deletes replaced output, or puts it back if a kill kept the new output from taking its place."""
    if disk.status(replaced := _hidden(target, "replaced")):
        if disk.status(target):
            claim.dispose_of(replaced)
        else:
            disk.rename(replaced, target)


def being_replaced(folder: str) -> list[str]:
    """Lists the paths in a folder that have existed, and whose replacement is under way or was stopped."""
    names = os.listdir(folder)
    hidden = filter(None, (re.fullmatch(r"\.(.+)\.ckpttool-(partial|replaced)", name) for name in names))
    return sorted({os.path.join(folder, own[1]) for own in hidden if own[2] == "replaced" or own[1] in names})

"""Gives one command a hidden folder that it has to itself.

A lock turns a second command away. Many cluster file systems have no locks, or only within a node, so the lock is not
what keeps two commands apart: each works below a name of its own, and takes what it finds by renaming it. Should that
belong to a command that is alive, every later step of that one fails, since its folder is gone.
"""

from __future__ import annotations

import errno
import logging
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass

from ckpttool.core.errors import StorageError
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.sinks import taken_over
from ckpttool.storage.files import storage_errors

_LOCK = "lock"


@dataclass
class Claim:
    folder: str
    keep: bool = False
    """Leave the folder for the next command."""

    def dispose_of(self, path: str) -> None:
        """Deletes a tree after renaming it, so that no half of it is ever found under its name."""
        disk.rename(path, doomed := os.path.join(self.folder, fresh_name()))
        disk.sync_folder(os.path.dirname(path))  # a power cut must not undo the rename and leave the deletions
        disk.remove(doomed)


@contextmanager
def claimed(work: str, subject: str, wanted: Callable[[str], bool] = lambda folder: False) -> Iterator[Claim]:
    """Claims a folder inside `work`: one that an earlier command left and that is `wanted`, or else an empty one."""
    claim = Claim(os.path.join(work, fresh_name()))
    with ExitStack() as cleanup:
        with storage_errors("write", subject), _contested(subject):
            cleanup.callback(disk.remove_if_empty, work)
            cleanup.callback(_locked(work).release)
            cleanup.callback(_clear, claim)
            left = [os.path.join(work, name) for name in os.listdir(work) if name != _LOCK]
            if left:  # they may hold old output, which is the only one until its replacement is on the disk
                disk.sync_folder(os.path.dirname(work))
            if earlier := next(filter(wanted, left), None):
                disk.rename(earlier, claim.folder)
                left.remove(earlier)
            disk.make_folder(claim.folder)
            for path in left:
                claim.dispose_of(path)
        try:
            yield claim
        except StorageError as error:
            with suppress(OSError):
                if not disk.status(claim.folder):
                    raise taken_over(subject) from error
            raise


def renames_folders(work: str, subject: str) -> bool:
    """Tries whether a folder can be renamed, inside `work`, where the next claim clears what a kill leaves."""
    first, second = (os.path.join(work, fresh_name()) for _ in range(2))
    with storage_errors("write", subject), _contested(subject):
        try:
            _make_own(work)
            disk.make_folder(first)
            # Mountpoint refuses even an empty one, and may not be allowed to delete a file. gcsfuse needs the file.
            if not disk.try_rename(first, second):
                return False
            disk.NewFile(os.path.join(second, "file")).close()
            return disk.try_rename(second, first)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT):
                raise
            return True  # a bucket is never full
        finally:
            with suppress(OSError):
                if disk.is_folder(work):
                    disk.remove_singly(first)
                    disk.remove_singly(second)
                    disk.remove_if_empty(work)


@contextmanager
def _contested(subject: str) -> Iterator[None]:
    try:
        yield
    except (BlockingIOError, FileNotFoundError) as error:  # what we had just made or seen is gone
        raise StorageError(f"another ckpttool is writing or removing {subject}") from error


def _make_own(work: str) -> None:
    disk.make_folder(work)
    if disk.status(work) and not disk.is_folder(work):
        raise StorageError(f"{work} is a link or a file, which ckpttool did not make; remove it")


def _locked(work: str) -> disk.Lock:
    _make_own(work)
    return disk.Lock(os.path.join(work, _LOCK))


def _clear(claim: Claim) -> None:
    try:
        if not claim.keep:
            disk.remove(claim.folder)
    except OSError as error:  # the outcome stands, and the next command clears up
        logging.getLogger("ckpttool").warning("could not remove %s: %s", claim.folder, error.strerror)


def fresh_name() -> str:
    return os.urandom(8).hex()

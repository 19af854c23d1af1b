"""Makes output appear whole or not at all, by the kind of staging that suits its destination."""

from __future__ import annotations

import os
import shutil
import stat
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, suppress

from ckpttool.core.errors import UsageError
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.claims import Claim, claimed, renames_folders
from ckpttool.storage.commit.disk_staging import DiskStaging, check_target, staged_on_disk
from ckpttool.storage.commit.journal import Job
from ckpttool.storage.commit.mount_staging import CLAIM, MountStaging, amend_in_place, holds_unfinished_work
from ckpttool.storage.commit.object_staging import ObjectStaging
from ckpttool.storage.commit.renaming import has_leftovers, settle_replaced, work_folder
from ckpttool.storage.commit.sinks import Staging
from ckpttool.storage.files import File, ancestry, ensure_all_unchanged, file_system, storage_errors
from ckpttool.storage.mounts import is_bucket
from ckpttool.storage.urls import is_url

_ONE_FILE = Job("", [""])
"""It has no identity, so no rerun takes up its work."""


def ensure_vacant(destination: str, force: bool) -> None:
    if is_url(destination):
        ObjectStaging(destination).ensure_vacant(force)
    else:
        check_target(os.path.realpath(destination), destination, force)


def free_space(destination: str) -> int | None:
    """Returns the free bytes, with those that an interrupted run holds. A store does not tell, nor does every mount."""
    if is_url(destination):
        return None
    target, held = os.path.realpath(destination), 0
    with storage_errors("write", destination):
        with suppress(FileNotFoundError):  # a command that is running moves its files
            held = sum(found.st_size for _, found in disk.tree(work_folder(target)))
        usage = shutil.disk_usage(next(filter(disk.status, ancestry(os.path.dirname(target)))))
        return held + usage.free if usage.total else None


@contextmanager
def staged(destination: str, force: bool = False, job: Job = _ONE_FILE) -> Iterator[Staging]:
    """Commits when the block ends. If it raises, leaves nothing behind, not even new parent folders.

    Only a `job` that is interrupted leaves its finished files, for the next run of it.
    """
    if is_url(destination):
        (objects := ObjectStaging(destination)).ensure_vacant(force)
        with objects.transaction(job):
            yield objects
        return
    with _in_new_parents(target := os.path.realpath(destination), destination):
        renames = renames_folders(work_folder(target), destination)
        with storage_errors("write", destination):
            # Only a rename can replace a folder, so that is left to a bucket which offers one.
            prefers_not = is_bucket(os.path.dirname(target)) and not (force and disk.is_folder(target))
            if not renames or prefers_not or holds_unfinished_work(target):
                replaces = check_target(target, destination, force)
                transaction = MountStaging(destination, target, job.is_one_file, replaces=replaces).transaction(job)
            else:
                transaction = staged_on_disk(target, destination, force, job)
        with transaction as staging:
            yield staging


def replacing(path: str) -> AbstractContextManager[Staging]:
    """Stages one file in place of any that is there. An object store does that in one step too.

    A link is replaced, and not followed: it may lead into another checkpoint.
    """
    if is_url(path):
        return ObjectStaging(path).transaction(_ONE_FILE)
    return staged_on_disk(_unfollowed(path), path, True, _ONE_FILE) if os.path.islink(path) else staged(path, True)


def _unfollowed(path: str) -> str:
    return os.path.join(os.path.realpath(os.path.dirname(path)), os.path.basename(path))


def tidy(path: str) -> None:
    """Finishes or undoes a replacement that a kill has stopped, and removes its work."""
    for target in () if is_url(path) else filter(has_leftovers, {os.path.realpath(path), _unfollowed(path)}):
        with claimed(work_folder(target), path) as claim, storage_errors("write", path):
            settle_replaced(target, claim)


def attached(destination: str, job: Job, claim: str) -> AbstractContextManager[Staging]:
    """Joins output that another rank has staged, and will commit."""
    staging: Staging
    target = os.path.realpath(destination)
    if is_url(destination):
        staging = ObjectStaging(destination, claim)
    elif claim.startswith(CLAIM):
        staging = MountStaging(destination, target, job.is_one_file, claim)
    else:
        staging = DiskStaging(destination, target, Claim(os.path.join(work_folder(target), claim)))
    if staging.job() != job:
        raise UsageError(f"not every rank sees the same {destination}; name a shared file system or a URL")
    return closing(staging)


@contextmanager
def _in_new_parents(target: str, shown: str) -> Iterator[None]:
    """Makes the missing parent folders, and removes them again if they stay empty."""
    with ExitStack() as cleanup:
        with storage_errors("create", shown):
            for folder in reversed([path for path in ancestry(os.path.dirname(target)) if not disk.status(path)]):
                cleanup.callback(disk.remove_if_empty, folder)
                disk.make_folder(folder)
                disk.sync_folder(os.path.dirname(folder))
        yield


def remove_file(path: str) -> None:
    file_system(path).remove([path])


def replace_file(path: str, data: bytes) -> None:
    """Replaces a file that the user named. If that is a link, it replaces what the link leads to."""
    amend(path if is_url(path) else os.path.realpath(path), data)


def amend(path: str, data: bytes, relying_on: Collection[File] = ()) -> None:
    """Puts a seal or a pointer into a checkpoint, if the files that it speaks of are still as they were.

    A link in its place is replaced, and not followed: it may lead into another checkpoint, or anywhere.
    """
    if is_url(path):
        file_system(path).write(path, data)
        return
    target = _unfollowed(path)
    with storage_errors("write", path), _in_new_parents(target, path):
        if disk.is_folder(target):
            raise UsageError(f"{path} is a folder, where a file should be")
        if not renames_folders(work_folder(target), path):
            check_target(target, path, force=True)
            ensure_all_unchanged(relying_on)
            amend_in_place(target, data)
            return
        with staged_on_disk(target, path, True, _ONE_FILE) as staging:
            old = disk.status(target)  # its mode is kept, since the job may run as another user
            disk.write_file(staging.output, data, mode=old.st_mode if old and stat.S_ISREG(old.st_mode) else None)
            ensure_all_unchanged(relying_on)

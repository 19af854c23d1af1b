"""Stages output on a disk: writes it under a hidden name beside the destination, syncs it, and renames it.

The hidden name is fixed, so a rerun finds what a killed run left.
"""

from __future__ import annotations

import logging
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ckpttool.core.errors import UsageError
from ckpttool.storage.backends import disk
from ckpttool.storage.backends.local import DISK
from ckpttool.storage.commit.claims import Claim, claimed
from ckpttool.storage.commit.journal import JOB, Job, encoded
from ckpttool.storage.commit.mount_staging import holds_unfinished_work
from ckpttool.storage.commit.renaming import commit, settle_replaced, work_folder
from ckpttool.storage.commit.sinks import Sink, Staging, below
from ckpttool.storage.files import ancestry, storage_errors


class _FileSink:
    def __init__(self, file: disk.NewFile, shown: str) -> None:
        self._file, self._shown, self.version = file, shown, ""

    def write(self, data: memoryview) -> None:
        with storage_errors("write", self._shown):
            self._file.write(data)

    def finish(self) -> None:
        with storage_errors("write", self._shown):
            self.version = DISK.version(self._file.sync())
            self.close()

    def close(self) -> None:
        self._file.close()


class DiskStaging(Staging):
    def __init__(self, destination: str, target: str, claim: Claim, force: bool = False) -> None:
        output, journal = (below(claim.folder, name) for name in ("output", "journal"))
        super().__init__(DISK, destination, output, journal, os.path.basename(claim.folder))
        self._target, self._claim, self._force = target, claim, force
        self._made = {claim.folder}  # never made again: if it is gone, another command has taken over

    def _begin(self, job: Job) -> None:
        settle_replaced(self._target, self._claim)
        if disk.status(self._journal):
            self.kept = self._untouched()
            for path in self._versions().keys() - self.kept.keys():
                disk.unlink(below(self.output, path))
            for folder in disk.folders_below(self.output):
                if not os.listdir(folder):
                    disk.remove(folder)
        elif job.identity:
            disk.make_folder(self._journal)
            DISK.write(self._in_journal(JOB), encoded(job))
        check_target(self._target, self.destination, self._force)

    def _sink(self, relative: str, size: int, held: bool) -> Sink:
        with storage_errors("create", shown := below(self.destination, relative)):
            self._make_parents(path := below(self.output, relative))
            if relative in self.kept:
                disk.unlink(path)
            return _FileSink(disk.NewFile(path, size), shown)

    def _make_parents(self, path: str) -> None:
        if (parent := os.path.dirname(path)) not in self._made:
            self._make_parents(parent)
            disk.make_folder(parent)
            self._made.add(parent)

    def _commit(self, job: Job) -> None:
        check_target(target := self._target, self.destination, self._force)
        if _holds_current_folder(target):
            logging.getLogger("ckpttool").warning("%s is a new folder now; `cd .` shows it in your shell", target)
        with storage_errors("commit", self.destination):
            if disk.is_folder(self.output) and disk.is_folder(target) and not os.listdir(target):
                disk.take_rights(self.output, os.stat(target))
            commit(self.output, target, self._force, self.superseded)

    def _abort(self, job: Job, keep_work: bool) -> None:
        self._claim.keep = keep_work and os.path.isdir(self.output) and len(os.listdir(self._journal)) > 1

    def _clean_up(self) -> None:
        settle_replaced(self._target, self._claim)


@contextmanager
def staged_on_disk(target: str, shown: str, force: bool, job: Job) -> Iterator[Staging]:
    def is_this_job(folder: str) -> bool:
        return disk.is_folder(folder) and DiskStaging(shown, target, Claim(folder)).job() == job

    with claimed(work_folder(target), shown, is_this_job) as claim:
        staging = DiskStaging(shown, target, claim, force)
        with staging.transaction(job):
            yield staging


def check_target(target: str, shown: str, force: bool) -> bool:
    """Tells whether there is something for `force` to replace. Raises if the output may not go there."""
    with storage_errors("replace", shown):
        if (found := disk.status(target)) is None:
            return False
        is_folder = stat.S_ISDIR(found.st_mode)
        if not (is_folder or stat.S_ISREG(found.st_mode) or stat.S_ISLNK(found.st_mode)):
            raise UsageError(f"{shown} is neither a file nor a folder; name another place")
        taken = (not is_folder or bool(os.listdir(target))) and not holds_unfinished_work(target)
        if taken and not force:
            raise UsageError(f"{shown} already exists; --force replaces it once the new output is whole")
        if is_folder and os.path.ismount(target):
            raise UsageError(f"{shown} is a mount point, which cannot be replaced; name a folder inside it")
        if taken and _holds_current_folder(target):
            raise UsageError(f"replacing {shown} would delete the current folder; name a new folder inside it")
        disk.ensure_removable(target)
        return taken


def _holds_current_folder(target: str) -> bool:
    with suppress(FileNotFoundError):
        return target in ancestry(os.getcwd())
    return False

"""Checks that a write may use its destination, has the plan carried out there, and reports on it."""

from __future__ import annotations

import os
import posixpath
import stat
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace

from ckpttool.containers.seal import SEAL
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import StorageError, UsageError
from ckpttool.core.output_files import OutputFile
from ckpttool.discovery.locate import Located
from ckpttool.discovery.runs.listing import saves_in
from ckpttool.discovery.saves.placeholders import unread_placeholders
from ckpttool.engine.distributed.nodes import wait_for
from ckpttool.engine.distributed.team import bytes_by_rank
from ckpttool.engine.workers import Workers
from ckpttool.formats.plan import Plan, Request
from ckpttool.operations.repair.parity import Parity, protect
from ckpttool.operations.results import Identity, identity
from ckpttool.operations.verify.save import verify
from ckpttool.operations.write.commit import carry_out, is_one_file, job_of, owners_of
from ckpttool.operations.write.options import WriteOptions, shaping_options
from ckpttool.operations.write.report import WriteReport, WrittenFile
from ckpttool.operations.write.source import Source
from ckpttool.storage.commit.staging import amend, ensure_vacant, free_space
from ckpttool.storage.files import ancestry, folder_at
from ckpttool.storage.urls import is_url, joined, real_path
from ckpttool.transforms.dequantise import revisited_bytes


@dataclass(frozen=True)
class Destination:
    path: str
    source: Source
    options: WriteOptions
    workers: Workers
    notes: Mapping[str, str]
    """Text files of ours, by name. They go into the save's folder, or beside a single file."""

    def __post_init__(self) -> None:
        self._parity()
        for save, checkpoint in self.source.inputs:
            _ensure_apart(save.located, checkpoint, self.path)
        if self.workers.team.leads:
            ensure_vacant(self.path, self.options.get("force", False))

    def write(self, plan: Plan, taken: Checkpoint, request: Request, command: object) -> WriteReport:
        """An interrupted write goes on where it stopped, if its `command`, options and source were the same."""
        source, team, path = self.source, self.workers.team, self.path
        force, dry_run = self.options.get("force", False), self.options.get("dry_run", False)
        plan = replace(plan, edits=(*source.guard.earlier_edits, *taken.edits))
        if not is_one_file(plan):
            added = (OutputFile.text(posixpath.join(plan.home, name), text) for name, text in self.notes.items())
            plan = replace(plan, files=[*added, *plan.files])
        sizes, kept = [file.size for file in plan.files], tuple[str, ...]()
        room = free_space(path) if team.leads else None
        replaces = saves_in(path) if force and team.leads else ()
        if not dry_run:
            if room is not None and sum(sizes) > room:
                raise StorageError(f"no room: {path} needs {sum(sizes)} bytes, and its file system has {room} free")
            read = [file for each in source.inputs for file in each.checkpoint.files]
            job = job_of(plan, read, (command, shaping_options(self.options)), path)
            spans = (revisited_bytes(each.checkpoint) for each in source.inputs if request.has_new_values)
            kept = carry_out(plan, path, job, source.guard, self.workers.revisiting(max(spans, default=0)), force)
            for name, text in self.notes.items() if is_one_file(plan) and team.leads else ():
                amend(f"{path}.{name}", text.encode())
        names = {os.path.basename(file.path) for file in plan.files}
        copied = (file for name, file in request.tokenizer_files.items() if os.path.basename(name) in names)
        return WriteReport(
            source=Identity(**identity(source.save)),
            destination=path,
            format=request.to or source.target.name,
            topology=plan.topology,
            dry_run=dry_run,
            files=tuple(WrittenFile(file.path or os.path.basename(path), file.size) for file in plan.files),
            bytes=sum(sizes),
            free_bytes=room,
            memory_bytes=self.workers.memory,
            resume=plan.outcomes,
            assumptions=tuple(dict.fromkeys((*source.whole.assumptions, *taken.assumptions, *plan.assumptions))),
            launch=plan.launch,
            warnings=tuple(dict.fromkeys((*source.whole.findings, *unread_placeholders(copied)))),
            bytes_by_rank=bytes_by_rank(sizes, owners_of(plan, path, team.size), team.size),
            kept_files=kept,
            replaces=replaces,
            salvage=source.salvage,
            edits=taken.edits,
            parity_written=() if dry_run else self._protect(plan),
        )

    def _parity(self) -> Parity | None:
        return Parity.of(self.options.get("parity"), self.options.get("ranks_per_node"))

    def _protect(self, plan: Plan) -> tuple[str, ...]:
        """Adds parity to output that is whole. One file is sealed for it first, as a folder already is."""
        if not (parity := self._parity()):
            return ()
        self.workers.team.exchange("the commit", None)
        if is_one_file(plan):
            return verify(self.path, seal=True, parity=parity.shares, previous=()).parity_written
        wait_for(joined(self.path, plan.home, SEAL))
        home = folder_at(joined(self.path, plan.home))
        return tuple(protect(home, SEAL, read_bytes(home.require(SEAL)), parity, self.workers))


def _ensure_apart(located: Located, source: Checkpoint, destination: str) -> None:
    """The source is never changed: not by writing into it, and not by `--force` replacing a folder around it."""
    if not destination:
        raise UsageError("the destination is an empty path")
    named = [located.path] if located.place.file else [folder.path for folder in located.home.places]
    named += (file.path for file in located.beside)
    target = real_path(destination)
    is_target = _same_as(target)
    for own in map(real_path, named):
        if any(map(_same_as(own), ancestry(target))):
            relation = "the source" if is_target(own) else "inside the source"
            raise UsageError(f"{destination} is {relation}; name another place")
    # Links too: a Hugging Face cache keeps a model's files in another folder.
    files = [*named, *(file.path for file in (*source.files, located.place.pointer) if file)]
    paths = {real_path(path) for path in files} | {os.path.abspath(path) for path in named if not is_url(path)}
    if any(map(is_target, {above for path in paths for above in ancestry(path)})):
        raise UsageError(f"{destination} holds the source, which replacing it would delete; name another place")


def _same_as(target: str) -> Callable[[str], bool]:
    """Returns a test for real paths that are the target, also through a bind mount or in other letter case."""
    identity = _folder_identity(target)
    return lambda path: path == target or (identity is not None and _folder_identity(path) == identity)


def _folder_identity(path: str) -> tuple[int, int] | None:
    with suppress(OSError):
        if not is_url(path) and stat.S_ISDIR((status := os.lstat(path)).st_mode) and status.st_ino:
            return status.st_dev, status.st_ino
    return None

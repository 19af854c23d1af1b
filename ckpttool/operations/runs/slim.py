"""Rewrites a save as its weights alone, for `prune --slim`. The original goes only once the new one is verified."""

from __future__ import annotations

import os
from contextlib import closing, suppress
from functools import partial

from ckpttool.containers.seal import seal_name
from ckpttool.core.errors import DamagedError, UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import locate
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.discovery.runs.names import named_step
from ckpttool.discovery.saves.file_kinds import FileKind
from ckpttool.discovery.saves.pruned import NOTE, note_of, pruned_from
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.formats.base import FileFormat
from ckpttool.formats.common import trainer_files
from ckpttool.formats.registry import MODEL_FOLDER, PLAIN_EXPORT, TARGETS, variant_of
from ckpttool.operations.diff.compare import diff
from ckpttool.operations.given_files import read_options
from ckpttool.operations.repair.parity import parity_files
from ckpttool.operations.runs.save_state import Checking
from ckpttool.operations.verify.save import verify
from ckpttool.operations.write.options import WriteOptions
from ckpttool.operations.write.pipeline import convert
from ckpttool.storage.backends import disk
from ckpttool.storage.commit.journal import Job
from ckpttool.storage.commit.renaming import being_replaced
from ckpttool.storage.commit.staging import replacing, staged, tidy
from ckpttool.storage.files import File, ensure_all_unchanged, entry_at, folder_of, storage_errors
from ckpttool.storage.urls import is_url

_FOLDER = Job("", ["(a folder)"])


class Slimming:
    def __init__(self, entry: RunEntry, checking: Checking) -> None:
        if is_url(entry.path) or entry.parts:
            raise UsageError("--slim replaces a folder in one step, which takes one local file system")
        self._entry, self._checking = entry, checking
        self._options: WriteOptions = {
            "param_order": checking.param_order,
            "workers": checking.workers,
            "allow_loss": "vocab",
        }
        self._to = ""
        self.size = 0
        """The bytes that are left afterwards."""
        self.obstacle = self._plan(self._read(entry.path))

    def _read(self, path: str) -> Save:
        return read_save(locate(path), read_options(True, self._checking.param_order))

    def _plan(self, save: Save) -> str:
        """Chooses the save's own format, or an export where that cannot hold weights alone, as ZeRO-3 cannot."""
        if not any(tensor.is_optimizer_state for tensor in save.main.checkpoint.tensors.values()):
            return "it holds no optimizer state"
        if save.further_models:
            return f"it also holds {some_of(model.name for model in save.further_models)}"
        if named_step(self._entry.name) is None:
            return "its name has no step, and weights alone may not record one"
        own, why, dry = save.main.checkpoint, "", self._options | WriteOptions(dry_run=True)
        # Where the weights exist only as masters, the save's own format would keep those.
        formats = [] if any(weight.derived for weight in own.role(Role.MODEL).values()) else [variant_of(own)]
        exports = [] if save.located.place.file else [*[MODEL_FOLDER] * bool(own.state.model_config), PLAIN_EXPORT]
        for self._to in (*formats, *exports):
            try:
                planned = convert(self._entry.path, f"{self._entry.path}.slim", self._to, weights_only=True, **dry)
            except (UsageError, UnsupportedError) as error:
                why = why or str(error)
            else:
                self.size = planned.bytes
                return ""
        return why

    def carry_out(self) -> None:
        """Raises `DamagedError`, and leaves the original, unless the new save verifies and has the same weights."""
        path, workers = self._entry.path, self._checking.workers
        save, is_folder = self._read(path), not isinstance(entry_at(path), File)
        with staged(path, force=True, job=_FOLDER) if is_folder else replacing(path) as staging:
            out = staging.output
            inside = self._file_in(save) if is_folder else None
            convert(path, os.path.join(out, inside) if inside else out, self._to, weights_only=True, **self._options)
            if is_folder:
                self._add_documents(save, out)
            elif isinstance(seal := entry_at(seal_name(path)), File):
                staging.superseded += (file.path for file in (*parity_files(folder_of(seal), seal.name), seal))
            if not (report := verify(out, seal=is_folder, previous=(), workers=workers)):
                raise DamagedError(*report.findings)
            _require_same_weights(path, out)
            with storage_errors("write", path):
                for own in being_replaced(out) if is_folder else ():
                    tidy(own)
            ensure_all_unchanged(save.read_files)

    def _file_in(self, save: Save) -> str | None:
        """Names the new save's file, if it is one."""
        if not isinstance(TARGETS[self._to], FileFormat):
            return None
        head = save.main.head.located
        return head.place.file.name if head.place.file and head.format is TARGETS[self._to] else f"weights.{self._to}"

    def _add_documents(self, save: Save, out: str) -> None:
        """Keeps configs, tokenizers and logs, and notes what is gone, so that it is not taken for damage."""
        kept = [
            p
            for p in save.files
            if save.loose.get(p) in (FileKind.DOCUMENT, FileKind.NO_STATE) or p == trainer_files.STATE
        ]
        with storage_errors("write", self._entry.path):
            for path in (path for path in kept if not disk.status(os.path.join(out, path))):
                disk.make_parents(target := os.path.join(out, path))
                with open(save.files[path].path, "rb") as source, closing(disk.NewFile(target)) as copy:
                    for data in iter(partial(source.read, 1 << 20), b""):
                        copy.write(memoryview(data))
                    copy.sync()
            with suppress(FileNotFoundError):  # it knows nothing of the documents
                disk.unlink(os.path.join(out, seal_name(None)))
            gone = [path for path in save.files if not disk.status(os.path.join(out, path))]
            removed = {*pruned_from(save.located.home), *gone, *(component.name for component in save.components[1:])}
            disk.write_file(os.path.join(out, NOTE), note_of(removed))


def _require_same_weights(old: str, new: str) -> None:
    report = diff(old, new, only=Role.MODEL, atol=0)
    if not report.equal:
        raise UnsupportedError(f"{old} is left, as a slim copy differs in {some_of(t.key for t in report.tensors)}")

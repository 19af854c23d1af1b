"""Rewrites a save as its weights alone, for `prune --slim`. The original goes only once the new one is verified."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from contextlib import closing, suppress
from functools import partial

from ckpttool.containers.seal import SEAL, seal_name
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import DamagedError, UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.output_files import OutputFile
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role
from ckpttool.discovery.locate import locate
from ckpttool.discovery.runs.listing import RunEntry
from ckpttool.discovery.runs.names import named_step
from ckpttool.discovery.saves.components import Component
from ckpttool.discovery.saves.file_kinds import FileKind
from ckpttool.discovery.saves.pruned import NOTE, note_of, pruned_from
from ckpttool.discovery.saves.save import Save, read_save
from ckpttool.engine.workers import Workers
from ckpttool.engine.write import write_files
from ckpttool.formats.base import FileFormat
from ckpttool.formats.common import trainer_files
from ckpttool.formats.common.lora import ENTRY_FILES as ADAPTER_FILES
from ckpttool.formats.registry import MODEL_FOLDER, PLAIN_EXPORT, TARGETS, format_of, variant_of
from ckpttool.operations.diff.compare import diff
from ckpttool.operations.given_files import read_options
from ckpttool.operations.opening import raise_failures, settled_checksums
from ckpttool.operations.repair.parity import asked_for, parity_files
from ckpttool.operations.runs.save_state import Checking, listed_stamp
from ckpttool.operations.verify.save import verify
from ckpttool.operations.write.options import WriteOptions
from ckpttool.operations.write.pipeline import write_slim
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
        """The format to convert to. Without one, the model's files stay as the job wrote them, but for an optimizer."""
        self.size = 0
        """The bytes that are left afterwards."""
        self.obstacle = self._plan(save := self._read(entry.path))
        staying = (*(save.files[path] for path in _beside_the_model(save)), *self._unread(save).values())
        self.size += 0 if self.obstacle else sum(file.size for file in staying)

    def _read(self, path: str) -> Save:
        return read_save(locate(path), read_options(True, self._checking.param_order))

    def _unread(self, save: Save) -> dict[str, File]:
        """Returns the files that were not read with the save, such as notes in a folder around one file."""
        read = {file.path for file in save.files.values()}
        return {path: file for path, file in (listed_stamp(self._entry) or {}).items() if file.path not in read}

    def _plan(self, save: Save) -> str:
        """Chooses the save's own format, or an export where that cannot hold weights alone, as ZeRO-3 cannot."""
        own = save.main.checkpoint
        is_unread = any(state.part is Part.OPTIMIZER for state in own.opaque)
        if not is_unread and not any(tensor.is_optimizer_state for tensor in own.tensors.values()):
            apart = self._entry.files and self._entry.files.optimizer
            return f"its optimizer is a file of its own, {apart}" if apart else "it holds no optimizer state"
        if Part.WEIGHTS not in own.parts:
            return "it holds no weights"
        if save.further_models:
            return f"it also holds {some_of(model.name for model in save.further_models)}"
        if named_step(self._entry.name) is None:
            return "its name has no step, and weights alone may not record one"
        if adapter := [name for name in ADAPTER_FILES if name in save.files and not format_of(own).adapter_in(own)]:
            return f"its {adapter[0]} would be lost"
        # `from_pretrained` loads a Trainer's save whatever its back end, and must load what is left.
        has_copy = own.format != MODEL_FOLDER and any(map(TARGETS[MODEL_FOLDER].own_files.fullmatch, save.files))
        if has_copy and trainer_files.STATE in save.files:
            return self._first_that_fits([(MODEL_FOLDER, self._options)])
        if Part.OPTIMIZER not in save.main.head.parts:  # the model has files of its own
            self.size = sum(file.size for file in save.main.head.files)
            return ""
        if trimmed := _trimmed(save):
            self.size = trimmed.size
            return ""
        if others := _other_weights(own):
            return f"it also holds {some_of(others, 2)}"
        # Where the weights exist only as masters, the save's own format would keep those.
        formats = [] if any(weight.derived for weight in own.role(Role.MODEL).values()) else [variant_of(own)]
        exports = [] if save.located.place.file else [*[MODEL_FOLDER] * bool(own.state.model_config), PLAIN_EXPORT]
        # Where the target takes it, --like keeps the keys that the job chose.
        keyed = [(to, self._options | WriteOptions(like=self._entry.path)) for to in formats]
        return self._first_that_fits([*keyed, *((to, self._options) for to in (*formats, *exports))])

    def _first_that_fits(self, choices: Iterable[tuple[str, WriteOptions]]) -> str:
        """Settles on a format and its options. Returns why the first was refused, if all are."""
        why = ""
        for self._to, self._options in choices:
            dry = self._options | WriteOptions(dry_run=True)
            try:
                planned = write_slim(self._entry.path, f"{self._entry.path}.slim", self._to, dry)
            except (UsageError, UnsupportedError) as error:
                why = why or str(error) * ("like" not in self._options)
            else:
                self.size = planned.bytes
                return ""
        return why

    def carry_out(self) -> None:
        """Raises `DamagedError`, and leaves the original, unless the new save verifies and has the same weights."""
        path, workers = self._entry.path, self._checking.workers
        save, is_folder = self._read(path), not isinstance(entry_at(path), File)
        home, alone = save.located.home, save.located.place.file
        old_seal = seal_name(alone.name if alone and SEAL not in home.files else None)
        parity, was_sealed = asked_for(home, old_seal), old_seal in home.files
        shares, per_node = (parity.shares, parity.ranks_per_node) if parity else (None, None)
        sealed = partial(verify, seal=True, parity=shares, ranks_per_node=per_node, previous=(), workers=workers)
        with staged(path, force=True, job=_FOLDER) if is_folder else replacing(path) as staging:
            out = staging.output
            self._write_weights(save, out, is_folder)
            if is_folder:
                self._add_documents(save, out)
            elif isinstance(seal := entry_at(seal_name(path)), File):
                staging.superseded += (file.path for file in (*parity_files(folder_of(seal), seal.name), seal))
            if not (report := sealed(out) if is_folder else verify(out, previous=(), workers=workers)):
                raise DamagedError(*report.findings)
            _require_same_weights(path, out)
            with storage_errors("write", path):
                for own in being_replaced(out) if is_folder else ():
                    tidy(own)
            ensure_all_unchanged(save.read_files)
        if was_sealed and not is_folder:  # a file's seal and parity bear its name, which it has only now
            raise_failures(sealed(path).findings)

    def _write_weights(self, save: Save, out: str, is_folder: bool) -> None:
        own = [path for path, file in save.files.items() if file in save.main.head.files]
        if self._to:
            target = os.path.join(out, inside) if is_folder and (inside := self._file_in(save)) else out
            write_slim(self._entry.path, target, self._to, self._options)
        elif trimmed := _trimmed(save):
            workers = Workers.within(None, self._checking.workers, None)
            with staged(os.path.join(out, own[0]) if is_folder else out) as staging:
                write_files([trimmed], staging, gatherer := workers.gatherer(), workers)
                raise_failures(settled_checksums(save.main.checkpoint, gatherer, workers))
        else:
            self._copy({path: save.files[path] for path in own}, out)

    def _copy(self, files: Mapping[str, File], out: str) -> None:
        with storage_errors("write", self._entry.path):
            for path in (path for path in files if not disk.status(os.path.join(out, path))):
                disk.make_parents(target := os.path.join(out, path))
                with open(files[path].path, "rb") as source, closing(disk.NewFile(target)) as new:
                    for data in iter(partial(source.read, 1 << 20), b""):
                        new.write(memoryview(data))
                    new.sync()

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
        if trainer_files.STATE in save.files:  # the reader of its back end has claimed these
            kept += (p for p in save.files if "/" not in p and TARGETS[MODEL_FOLDER].describes_model(p))
        self._copy({path: save.files[path] for path in (*kept, *_beside_the_model(save))} | self._unread(save), out)
        with storage_errors("write", self._entry.path):
            with suppress(FileNotFoundError):  # it knows nothing of the documents
                disk.unlink(os.path.join(out, seal_name(None)))
            gone = [path for path in save.files if not disk.status(os.path.join(out, path))]
            lost = (own.name for own in save.components[1:] if not _stays(own))
            removed = {*pruned_from(save.located.home), *gone, *lost} - (save.files.keys() - set(gone))
            disk.write_file(os.path.join(out, NOTE), note_of(removed))


def _stays(component: Component) -> bool:
    """Tells whether it is no known state for a resume: an average of the model, a second adapter, a user's file."""
    is_in_a_folder = bool(component.scope) or not component.is_file  # at the top, it is a copy of the model
    is_model = is_in_a_folder and Part.WEIGHTS in component.parts
    return not component.parts or (is_model and Part.OPTIMIZER not in component.parts)


def _beside_the_model(save: Save) -> list[str]:
    files = {file.path for own in save.components[1:] if _stays(own) for file in own.files}
    return [path for path, file in save.files.items() if file.path in files]


def _trimmed(save: Save) -> OutputFile | None:
    located = save.main.head.located
    return located.format.without_optimizer(located.place)


def _other_weights(checkpoint: Checkpoint) -> list[str]:
    """Names the matrices that a conversion of the weights would drop, such as a moving average of the model."""
    state = {key for opaque in checkpoint.opaque if opaque.part for key in opaque.keys}
    extras = checkpoint.role(Role.EXTRA).values()
    return [own.name for own in extras if own.key not in state and own.dtype.is_float and len(own.shape) > 1]


def _require_same_weights(old: str, new: str) -> None:
    report = diff(old, new, only=Role.MODEL, atol=0)
    if not report.equal:
        raise UnsupportedError(f"{old} is left, as a slim copy differs in {some_of(t.key for t in report.tensors)}")

"""Finds the one save that a user means by a run folder, a step's folder, a trainer's folder or a file."""

from __future__ import annotations

import hashlib
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import filterfalse

from ckpttool.containers.signatures import placeholder
from ckpttool.containers.text import read_name
from ckpttool.core.arrays.records import Record
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import (
    DamagedError,
    NotACheckpointError,
    StorageError,
    UnsupportedError,
    UsageError,
    damaged,
    unless_malformed,
)
from ckpttool.core.findings import Code, some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.limits import NAME_LENGTH, TENSORS
from ckpttool.discovery.parts import Parts as Parts
from ckpttool.discovery.parts import disagreeing_copies, in_parts, part_paths
from ckpttool.discovery.recognition import (
    POINTERS,
    holds_a_save,
    is_export,
    is_readable,
    is_run,
    is_saved_file,
    is_step,
)
from ckpttool.discovery.runs.final_model import require_final
from ckpttool.discovery.runs.members import saves_of_files
from ckpttool.discovery.runs.names import is_numbered, is_role, named_step, series_of, step_number
from ckpttool.discovery.saves.file_kinds import NO_STATE_FOLDERS, FileKind, is_container, kind_by_name
from ckpttool.discovery.saves.placeholders import explained, unread_placeholders
from ckpttool.engine.distributed.team import ALONE, Team
from ckpttool.formats.base import Format, Place, Pointer, ReadOptions
from ckpttool.formats.common.given_order import minding_order
from ckpttool.formats.common.trainer_files import PIPELINE_INDEX
from ckpttool.formats.registry import FORMATS, format_by_suffix, format_of_file
from ckpttool.storage.files import File, Folder, dangling_link, dangling_links

_DEEPEST_FILE = 12  # nanotron makes a folder of each part of a parameter's name


class _Nested(Format):
    """This stands for a folder that has no format of its own, only components."""

    name, title = "nested", "a save of several components"


NESTED = _Nested()


@dataclass(frozen=True)
class Located:
    format: Format
    place: Place
    team: Team = ALONE
    beside: tuple[File, ...] = ()
    """The other files of a save that has no folder, such as `step_5_ema.pt`."""

    @property
    def path(self) -> str:
        return (self.place.file or self.home).path

    @property
    def home(self) -> Folder:
        """Returns the folder that holds this save and no other. A job may give each step a folder with a pointer."""
        run, own = self.place.run, named_step(self.place.folder.name)
        named = named_step(run.name) if run and not run.name.isdecimal() else None  # a job's number is no step
        if run and self.place.pointer and named is not None and own in (None, named):
            return run if sum(map(is_step, run.folders.values())) == 1 else self.place.home
        return self.place.home

    def read(self, options: ReadOptions) -> Checkpoint:
        try:
            checkpoint = self._index(options)
        except DamagedError as error:
            raise DamagedError(*explained(error.findings)) from error
        named = {finding.file for finding in checkpoint.findings}
        unread = unread_placeholders(file for file in checkpoint.files if file.path not in named)
        checkpoint = replace(checkpoint, findings=(*explained(checkpoint.findings), *unread))
        if self.team.size == 1 and len((self.place.run or self.place.folder).places) == 1:
            return checkpoint
        listed = sorted((file.path, file.size) for file in checkpoint.files)
        self.team.agree("the checkpoint's files", hashlib.sha256(ascii(listed).encode()).digest())
        disagreeing = disagreeing_copies(self.place, checkpoint.files, options.resolve, self.team)
        return replace(checkpoint, findings=(*disagreeing, *checkpoint.findings))

    def _index(self, options: ReadOptions) -> Checkpoint:
        with unless_malformed(f"{self.path} is not laid out as {self.format.title} lays it out"):
            checkpoint = minding_order(partial(self.format.read, self.place), options)
        TENSORS.check(len(checkpoint.tensors), self.path)
        NAME_LENGTH.check(max(map(len, checkpoint.tensors), default=0), self.path)
        return checkpoint


def locate(
    path: str | os.PathLike[str], parts: Parts = (), team: Team = ALONE, beside: Sequence[str | os.PathLike[str]] = ()
) -> Located:
    """Finds the save at a path. With a `team`, every rank must call this, and then `read`."""
    text = os.fspath(path)
    folder, file = in_parts([text, *part_paths(parts)], team)
    found = _at_file(file, folder) if file else found_in(folder)
    if found and not file and not found.place.file and found.place.home is folder:
        require_final(found.place)
    if found is None:
        for name, link in () if file else dangling_links(folder).items():
            raise NotACheckpointError(f"{text} is not a checkpoint: {name} {link}")
        known = f"found none of {', '.join(format.title for format in FORMATS)}"
        cause = known if file or folder.files or folder.folders else "it is empty"
        raise NotACheckpointError(f"{text} is not a checkpoint: {cause}")
    if beside and not (file and found.place.file):
        raise UsageError(f"{text} is not a save of one file, so no other file can be a part of it")
    others = tuple(folder.require(os.path.basename(other)) for other in beside)
    return replace(found, team=team, beside=others or found.beside)


def found_in(folder: Folder) -> Located | None:
    return _in_folder(folder) or _below(folder) or _of_files(folder)


def nested_in(folder: Folder) -> Located | None:
    """Returns the component that a folder inside a save is, or the newest step if it is a run of its own."""
    found = _in_folder(folder) or (_below(folder) if any(map(is_numbered, folder.folders)) else None)
    return None if found and found.format.is_model_folder and not export_in(found.place.folder) else found


def export_in(folder: Folder) -> Located | None:
    """Finds a model or an adapter. A folder with only a config and a tokenizer, as trainers keep, is neither."""
    exports = (format for format in FORMATS if format.is_export and format.recognises(folder))
    return next((Located(f, Place(folder)) for f in exports if any(map(f.own_files.fullmatch, folder.files))), None)


def _in_folder(folder: Folder) -> Located | None:
    """Returns the checkpoint that a folder is, wraps or points to."""
    for format in FORMATS:
        for pointer in format.pointers:
            if (file := folder.files.get(pointer.name)) and pointer.claims(folder):
                step = _pointed_at(folder, pointer, file, format)
                inside = None if format.recognises(step) else _in_folder(step) or Located(NESTED, Place(step))
                own = inside.format if inside else format
                return Located(own, Place(step, folder, file, format.wraps(folder)))
    for format in FORMATS:
        if format.recognises(folder):
            return Located(format, Place(folder))
        if format.wraps(folder) and (steps := list(filter(format.recognises, folder.folders.values()))):
            return Located(format, Place(_newest(folder, steps), folder, wrapped=True))
    return None


def _pointed_at(run: Folder, pointer: Pointer, file: File, format: Format) -> Folder:
    name = pointer.target(file) or ""
    if (step := run.find_folder(name)) is None:
        cause = f"names {name:.80}, which is not there" if name else f"names no step: {read_name(file)!r:.80}"
        if os.path.isabs(name) or name.startswith("../"):
            cause = f"names {name:.80}, which lies outside the run"
        if link := dangling_link(run.path_of(name)):
            raise StorageError(f"{file.path} names {name}, which {link}")
        found = placeholder(Record(file, 0, file.size))
        raise damaged(Code.POINTER_BROKEN, found.message if found else cause, file.path)
    if not (format.recognises(step) or (pointer.any_format and holds_a_save(step))):
        list(step.walk())  # a folder that may not be listed is no broken pointer, and raises here
        raise damaged(Code.POINTER_BROKEN, f"names {name}, which holds no {format.title} checkpoint", file.path)
    return step


def _may_be_step(folder: Folder) -> bool:
    """Accepts any numbered folder, so that one which cannot be listed is an error: it could be the newest step."""
    return step_number(folder.name) is not None or is_readable(folder)


def _below(folder: Folder) -> Located | None:
    """Finds the newest step of a run without a pointer file, or else the save whose components these folders are."""
    inner = [f for name, f in folder.folders.items() if name not in NO_STATE_FOLDERS and _may_be_step(f)]
    formats = [f for f in inner if is_step(f)]
    steps = _steps_among(folder, formats)
    # A step that has lost the file by which its format is known is a step all the same.
    series = {series_of(step.name) for step in steps}
    others = [f for f in inner if f not in formats and (not steps or series_of(f.name) in series) and holds_a_save(f)]
    steps = [*steps, *others] if steps else _steps_among(folder, others)
    # As OpenRLHF has it: a run for each model, beside exports of some steps.
    has_runs = any(pointer.name in f.files for f in formats if f not in steps for pointer in POINTERS)
    if steps and not (has_runs and all(is_export(step) for step in steps)):
        newest = _newest(folder, steps)
    elif len(formats) == 1 and not _has_state_beside(folder, formats[0], inner):
        newest = formats[0]
    elif len(runs := list(filter(is_run, inner))) == 1 and not _has_state_beside(folder, runs[0], inner):
        return _below(runs[0]) or _of_files(runs[0])  # as accelerate's and Lightning's `checkpoints`
    else:
        is_nested = PIPELINE_INDEX in folder.files or runs or any(map(holds_a_save, inner))
        return Located(NESTED, Place(folder)) if is_nested and not any(map(is_saved_file, folder.files)) else None
    found = _in_folder(newest) or _of_files(newest) or Located(NESTED, Place(newest))
    return found if found.place.run or found.place.file else Located(found.format, Place(found.place.folder, folder))


def _steps_among(folder: Folder, inner: list[Folder]) -> list[Folder]:
    """Returns the folders that are a job's periodic saves, and not components such as `text_encoder_2`."""
    counted = [f for f in inner if is_numbered(f.name) or step_number(f.name) is not None]
    if any(is_numbered(f.name) for f in counted):
        return counted
    is_one_save = is_numbered(folder.name) or PIPELINE_INDEX in folder.files
    is_series = len(counted) > len({series_of(f.name) for f in counted})
    return counted if is_series and not is_one_save and not any(map(is_container, folder.files)) else []


def _has_state_beside(folder: Folder, only: Folder, inner: list[Folder]) -> bool:
    if is_numbered(folder.name) or PIPELINE_INDEX in folder.files or any(map(is_container, folder.files)):
        return True
    return is_role(only.name) or any(holds_a_save(other) for other in inner if other is not only)


def _newest(run: Folder, steps: list[Folder]) -> Folder:
    numbers = {folder: number for folder in steps if (number := step_number(folder.name)) is not None}
    last = max(numbers.values(), default=0)
    for name, link in dangling_links(run).items():
        if is_numbered(name) and (step_number(name) or 0) > last:
            raise StorageError(f"{run.path_of(name)} may be the newest save, and {link}")
    newest = [folder for folder, number in numbers.items() if number == last] or steps
    # Folders with different stems are different runs, not steps of one.
    if len(newest) > 1 or len({re.sub(r"[\d.]+", "", folder.name) for folder in numbers}) > 1:
        raise UsageError(f"{run.path} holds several checkpoints ({some_of(f.name for f in steps)}); name one of them")
    return newest[0]


def _of_files(folder: Folder) -> Located | None:
    """Returns one file, the newest of a run that saves one for each step, or a save whose components are files."""
    files = [file for file in folder.files.values() if format_by_suffix(file) or is_container(file.name)]
    saves = [file for file in files if is_saved_file(file.name)]
    if len({step_number(file.name) for file in saves}) > 1:
        if found := _of_several_files(folder):
            return found
        last = max(step_number(file.name) or 0 for file in saves)
        newest = [file for file in saves if step_number(file.name) == last]
        if len(newest) > 1 or len({series_of(file.name) for file in saves}) > 1:
            raise UsageError(f"{folder.path} holds several files ({some_of(f.name for f in files)}); name one of them")
        return file_alone(newest[0], folder)
    if saves and _has_earlier_files(folder) and (found := _of_several_files(folder)):
        return found
    beside = [name for name in folder.files if kind_by_name(name) is not FileKind.NO_STATE]
    if len(files) == 1 and (not is_container(files[0].name) or (len(beside) <= 1 and not folder.folders) or saves):
        return file_alone(files[0], folder)
    return Located(NESTED, Place(folder)) if files else None


def _has_earlier_files(folder: Folder) -> bool:
    """Recognises a run that `prune` has left with one save, and the files with a bare number of those before it."""
    if is_numbered(folder.name):
        return False
    joined = (name for save in saves_of_files(folder).values() for name in (save.main, *save.beside))
    for name in filterfalse(is_numbered, joined):
        numbers = {step_number(other) or 0 for other in folder.files if series_of(other) == series_of(name)}
        if 0 < min(numbers) < (step_number(name) or 0):  # ranks and accelerate's optimizers count from zero
            return True
    return False


def _of_several_files(run: Folder) -> Located | None:
    """Returns the save with the highest number, where each is several files and only one has that number."""
    by_number = grouped(saves_of_files(run).values(), lambda save: step_number(save.numbered) or 0)
    if len(newest := by_number[max(by_number)] if by_number else []) != 1:
        return None
    if newest[0].lacks:
        raise DamagedError(*newest[0].faults())
    found = file_alone(run.files[newest[0].main], run)
    return found and replace(found, beside=tuple(run.files[name] for name in newest[0].beside))


def file_alone(file: File, folder: Folder) -> Located | None:
    format = format_of_file(file)
    return Located(format, Place(folder, file=file)) if format else None


def _at_file(file: File, folder: Folder) -> Located | None:
    """Returns the checkpoint that a file belongs to, or else the file alone."""
    if any(pointer.name == file.name for pointer in POINTERS):
        return _in_folder(folder)
    if file.name == PIPELINE_INDEX:
        return _below(folder)
    alone = file_alone(file, folder)
    with suppress(DamagedError, UnsupportedError):
        if (format := format_of_file(file)) and format.is_ours(file):
            return alone
    for depth, above in enumerate(_ancestors(folder)):
        if any(format.recognises(above) or format.wraps(above) for format in FORMATS):
            around = _in_folder(above)
            if around and (_belongs(file, around) or not (alone or depth)):
                return around
    return alone


def _belongs(file: File, located: Located) -> bool:
    real = os.path.abspath(file.path)
    return any(os.path.abspath(own.path) == real for own in located.read(ReadOptions(resolve=False)).files)


def _ancestors(folder: Folder) -> Iterator[Folder]:
    for _ in range(_DEEPEST_FILE):
        if not is_readable(folder) or os.path.abspath(folder.path) == os.sep:
            return
        yield folder
        if folder.parent.path == folder.path:  # a bucket
            return
        folder = folder.parent

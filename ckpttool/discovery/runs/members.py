"""Decides which files and folders of a run are its saves."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import TypeVar

from ckpttool.core.errors import StorageError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.discovery.recognition import holds_a_save
from ckpttool.discovery.runs.names import is_numbered, is_role, named_step, series_of
from ckpttool.discovery.runs.pointers import pointer_targets, pointing_format
from ckpttool.discovery.runs.step_files import StepFiles, step_files
from ckpttool.discovery.saves.file_kinds import NO_STATE_FOLDERS, FileKind, kind_by_name, may_hold_state
from ckpttool.formats.base import Format
from ckpttool.formats.common import trainer_files
from ckpttool.formats.common.trainer_files import PIPELINE_INDEX
from ckpttool.formats.registry import FORMATS, format_by_suffix
from ckpttool.storage.files import DeniedError, File, Folder, dangling_links, folder_at
from ckpttool.storage.urls import is_url

T = TypeVar("T")
_SAVE_WORD = re.compile(r"ckpt|checkpoint|snapshot|model|weights", re.IGNORECASE)
_USUAL_SERIES = frozenset(
    {"#", "iter_#", "global_step#", "global_step_#", "step-#", "checkpoint-#", "checkpoint_#", "step_#", "step#"}
)


def members_of(folder: Folder, mixed: bool = False) -> list[File | Folder] | None:
    """Returns the saves of a run, or None if the folder is one save itself. A `mixed` run has changed frameworks."""
    itself = None if _is_named_like_a_step(folder) else format_in(folder)
    may_be_run = not itself or itself.is_export or _has_steps_inside(folder, itself)
    entries = _members(folder, itself, mixed) if may_be_run else []
    several = saves_of_files(folder) if any(isinstance(entry, File) for entry in entries) else {}
    names = (several[entry.name].numbered if entry.name in several else entry.name for entry in entries)
    if (itself and not entries) or (not any(map(is_numbered, names)) and _is_nested_save(folder)):
        return None
    return entries


def unreadable_members(run: Folder, has_others: bool) -> list[File | Folder]:
    """Returns the links that lead nowhere and the files of an unknown kind, since either may be the newest save."""
    pointed = pointer_targets(run).values()
    links = [folder_at(run.path_of(name)) for name in dangling_links(run) if is_numbered(name) or name in pointed]
    return [*links, *(file for name, file in run.files.items() if has_others and _is_unknown_save(name))]


def possible_saves(run: Folder, other_folders: Iterable[str]) -> list[str]:
    """Names whatever may be a save, in a run where none is recognised."""
    folders = [name for name in other_folders if is_numbered(name) or _may_hold_saves(run.folders[name])]
    links = [name for name in dangling_links(run) if may_hold_state(name)]
    return [*folders, *filter(_may_be_save, run.files), *links]


def _members(run: Folder, final: Format | None, mixed: bool) -> list[File | Folder]:
    folders = {name: folder for name, folder in run.folders.items() if not (name.startswith(".") or _is_alias(folder))}
    known = {name: format for name, folder in folders.items() if (format := _if_readable(format_in, folder))}
    if final and not final.recognises(run):  # the final model's own step is no save of the run
        folders = {name: f for name, f in folders.items() if not final.recognises(f)}
        known = {name: format for name, format in known.items() if name in folders}
    if framework := None if final else pointing_format(run):
        known = {
            name: format
            for name, format in known.items()
            if (format is framework and format.can_point_at(name)) or (mixed and series_of(name) in _USUAL_SERIES)
        }
    names = [name for name, format in known.items() if not format.is_export or is_trainers(folders[name])]
    names = [name for name in names if not known[name].is_copy(folders[name])] or names
    if not (framework or any(map(is_numbered, names))):
        nested = (n for n, f in folders.items() if n not in known and is_numbered(n) and _if_readable(holds_a_save, f))
        names = [*(names or known), *nested]
    if not framework:
        names = _of_one_job(run, names, mixed)
    # A save that has only begun, or that cannot be listed, shows by its name alone.
    series = {series_of(name) for name in names} or _USUAL_SERIES - (set() if framework else {"#"})
    # One with a name of its own that we may not look into is a save if the pointer says so.
    names += [name for name in pointer_targets(run).values() if name in folders and is_closed(folders[name])]
    found: list[File | Folder] = [f for name, f in folders.items() if name in names or series_of(name) in series]
    if found or framework:
        return found
    if several := saves_of_files(run):
        return [run.files[name] for name in several]
    files = [name for name, file in run.files.items() if format_by_suffix(file)]
    files = files if len(files) == 1 and not final else list(filter(is_numbered, files))
    return [run.files[name] for name in _of_one_job(run, files) if not _is_alias(run.files[name])]


def saves_of_files(run: Folder) -> dict[str, StepFiles]:
    """Returns the saves that are several files each, by their main files."""
    return step_files(tensor_files(run))


def tensor_files(run: Folder) -> list[str]:
    return [name for name, file in run.files.items() if format_by_suffix(file) and not _is_alias(file)]


def format_in(folder: Folder) -> Format | None:
    """Returns the format of a folder that holds one save and no other."""
    for format in FORMATS:
        if format.recognises(folder):
            return format
        own_pointer = format is pointing_format(folder) and named_step(folder.name) is not None
        if (own_pointer or format.wraps(folder)) and sum(map(format.recognises, folder.folders.values())) == 1:
            return format
    return None


def _is_named_like_a_step(run: Folder) -> bool:
    """Recognises a run folder such as `81734`, named after its job, with a pointer and the save of another step."""
    format, own = pointing_format(run), named_step(run.name)
    if format is None or own is None or format.wraps(run) or format.recognises(run):
        return False
    return any(named_step(name) not in (None, own) for name in run.folders)


def _is_nested_save(folder: Folder) -> bool:
    """Looks for a sign that its folders are components. Without one, folders like `best` and `last` are saves."""
    has_sign = is_numbered(folder.name) or any(
        name == PIPELINE_INDEX or name.startswith("optimizer.") or trainer_files.RNG_FILE.fullmatch(name)
        for name in folder.files
    )
    has_sign = has_sign or any(is_role(name) and not pointing_format(f) for name, f in folder.folders.items())
    return has_sign and not pointing_format(folder) and holds_a_save(folder)


def _has_steps_inside(folder: Folder, format: Format) -> bool:
    """Tells whether it holds periodic saves, apart from the one that a trainer's folder wraps."""
    inner = (f for name, f in folder.folders.items() if is_numbered(name) and _if_readable(holds_a_save, f))
    return any(format.recognises(folder) or not format.recognises(step) for step in inner)


def _of_one_job(run: Folder, names: list[str], mixed: bool = False) -> list[str]:
    """Leaves out copies and temporaries, such as `step-100.bak` and `tmp-checkpoint-500`."""
    numbered = {series_of(name) for name in names if is_numbered(name)}
    own = numbered & _USUAL_SERIES or numbered
    if len(own) > 1 and not mixed:
        raise UsageError(f"{run.path} holds the saves of several runs ({some_of(sorted(own))}); give each a folder")
    return [name for name in names if series_of(name) not in numbered - own]


def _is_alias(entry: File | Folder) -> bool:
    """Recognises a link such as `last -> step-300`, which is no save of its own."""
    if is_url(entry.path) or not os.path.islink(entry.path):
        return False
    return os.path.dirname(os.path.realpath(entry.path)) == os.path.realpath(os.path.dirname(entry.path))


def _if_readable(look: Callable[[Folder], T], folder: Folder) -> T | None:
    with suppress(StorageError):
        return look(folder)
    return None


def is_closed(folder: Folder) -> bool:
    try:
        format_in(folder)
    except DeniedError:
        return folder.name != "lost+found"
    return False


def has_trainer_name(entry: File | Folder) -> bool:
    return series_of(entry.name) == trainer_files.SERIES


def is_trainers(entry: File | Folder) -> bool:
    if not (isinstance(entry, Folder) and has_trainer_name(entry)):
        return False
    return bool(_if_readable(lambda folder: trainer_files.is_trainers(folder.files), entry))


def _is_unknown_save(file_name: str) -> bool:
    return kind_by_name(file_name) is FileKind.UNKNOWN and bool(re.match(r"(ckpt|checkpoint)[-_]?\d", file_name))


def _may_be_save(file_name: str) -> bool:
    kind = kind_by_name(file_name)
    is_named_so = is_numbered(file_name) or bool(_SAVE_WORD.search(file_name))
    return kind is FileKind.CONTAINER or (kind is FileKind.UNKNOWN and is_named_so)


def _may_hold_saves(folder: Folder, depth: int = 2) -> bool:
    """Logs and caches lie in a run before its first save, and must not keep it from starting."""
    with suppress(StorageError):
        if folder.name in NO_STATE_FOLDERS:
            return False
        if is_numbered(folder.name) or _SAVE_WORD.search(folder.name) or format_in(folder):
            return any(may_hold_state(file.name) for _, file in folder.walk())
        return depth > 0 and any(_may_hold_saves(inner, depth - 1) for inner in folder.folders.values())
    return False

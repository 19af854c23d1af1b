"""Tells by names alone what a folder or a file is. Nothing here reads a file's tensors or follows a pointer."""

from __future__ import annotations

from ckpttool.core.errors import StorageError
from ckpttool.discovery.runs.names import is_numbered
from ckpttool.discovery.saves.file_kinds import NO_STATE_FOLDERS, is_container
from ckpttool.formats.common.trainer_files import PIPELINE_INDEX
from ckpttool.formats.registry import FORMATS
from ckpttool.storage.files import Folder, UnreachableError

_DEEPEST_COMPONENT = 4
POINTERS = [pointer for format in FORMATS for pointer in format.pointers]


def holds_a_save(folder: Folder, depth: int = _DEEPEST_COMPONENT) -> bool:
    """Tells by names alone whether it is a save of some format, or has components at some depth."""
    if is_step(folder) or any(map(is_container, folder.files)) or PIPELINE_INDEX in folder.files:
        return True
    inner = (f for name, f in folder.folders.items() if not is_numbered(name) and name not in NO_STATE_FOLDERS)
    return depth > 0 and any(is_readable(each) and holds_a_save(each, depth - 1) for each in inner)


def is_step(folder: Folder) -> bool:
    return any(f.recognises(folder) for f in FORMATS) or any(p.name in folder.files for p in POINTERS)


def is_run(folder: Folder) -> bool:
    steps = (inner for name, inner in folder.folders.items() if is_numbered(name) and is_readable(inner))
    return any(map(is_saved_file, folder.files)) or any(map(holds_a_save, steps))


def is_export(folder: Folder) -> bool:
    return next((format.is_export for format in FORMATS if format.recognises(folder)), False)


def is_saved_file(name: str) -> bool:
    """Recognises a save of one file, such as `epoch=3-step=400.ckpt`."""
    return is_container(name) and is_numbered(name) and not name.startswith("custom_checkpoint")


def is_readable(folder: Folder) -> bool:
    """Tries to list a folder that the user did not name, such as `lost+found`."""
    try:
        return folder.files is not None
    except UnreachableError:
        raise
    except StorageError:
        return False

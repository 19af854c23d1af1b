"""Opens the files that a format's reader claims and never opens, such as Megatron's `modelopt_state/`."""

from __future__ import annotations

import os
from collections.abc import Collection, Sequence
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.state import Topology, TrainingState
from ckpttool.discovery.saves.file_kinds import FileKind, kind_of
from ckpttool.formats.base import Format
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.formats.common.opaque import Unknown, as_extras
from ckpttool.formats.registry import format_of_state_file
from ckpttool.storage.files import File, Folder, folder_of


def open_carried(files: Sequence[File], parsed: Collection[str], format: Format) -> tuple[list[Checkpoint], list[File]]:
    """Returns the containers among the files that were not parsed, and those of them that cannot be checked."""
    # A format's data files are opened only when they are wanted, so those beside an index that was parsed count.
    indexed, seen = {os.path.dirname(path) for path in parsed}, set(parsed)
    found: list[Checkpoint] = []
    unchecked = []
    for file in sorted(files, key=lambda file: file.name != INDEX):
        is_data = format.own_files.fullmatch(file.name) and os.path.dirname(file.path) in indexed
        if is_data or not file.size or file.path in seen:
            continue
        bare = Checkpoint(format.name, {}, TrainingState(), Topology(), [file])
        try:
            if file.name == INDEX:
                found.append(_with_store(bare, folder_of(file)))
                seen.update(own.path for own in found[-1].files)
            elif (kind := kind_of(file)) is FileKind.CONTAINER:
                found.append(format_of_state_file(file.name).read_carried(file.name, file))
            elif kind is FileKind.UNKNOWN:
                unchecked.append(file)
        except UnsupportedError:
            unchecked.append(file)
        except DamagedError as error:
            found.append(replace(bare, findings=error.findings))
    return found, unchecked


def _with_store(bare: Checkpoint, folder: Folder) -> Checkpoint:
    from ckpttool.formats.common.dcp_store.read import Store

    store = Store(folder)
    tensors, opaque = as_extras([Unknown(folder.name, store.arrays, "it is only carried along")])
    return replace(bare, tensors=by_key(tensors), files=store.files, containers=store.containers, opaque=opaque)

"""Opens the files that a format's reader claims and never opens, such as Megatron's `modelopt_state/`."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.state import Topology, TrainingState
from ckpttool.discovery.saves.file_kinds import FileKind, kind_of
from ckpttool.discovery.saves.state_files import read_as_state
from ckpttool.formats import single
from ckpttool.formats.base import Format
from ckpttool.formats.common.dcp_store import INDEX
from ckpttool.formats.common.opaque import Unknown, set_aside
from ckpttool.storage.files import File, folder_of


def never_opened(files: Sequence[File], parsed: Collection[str], format: Format) -> Iterator[File]:
    """A format's data files are opened only when they are wanted, so those beside an index that was parsed count."""
    indexed = {os.path.dirname(path) for path in parsed}
    for file in files:
        is_data = format.own_files.fullmatch(file.name) and os.path.dirname(file.path) in indexed
        if file.size and file.path not in parsed and not is_data:
            yield file


def opened(files: Sequence[File]) -> tuple[list[Checkpoint], list[File]]:
    """Returns the containers among these files, and the files that cannot be checked."""
    found: list[Checkpoint] = []
    unchecked = []
    for file in sorted(files, key=lambda file: file.name != INDEX):
        if any(file.path == own.path for container in found for own in container.files):
            continue
        try:
            if file.name == INDEX:
                found.append(_store(file))
            elif (kind := kind_of(file)) is FileKind.CONTAINER:
                found.append(read_as_state(file.name, file))
            elif kind is FileKind.UNKNOWN:
                unchecked.append(file)
        except UnsupportedError:
            unchecked.append(file)
        except DamagedError as error:
            found.append(replace(_empty([file]), findings=error.findings))
    return found, unchecked


def _store(index: File) -> Checkpoint:
    from ckpttool.formats.common.dcp_store.read import Store

    store = Store(folder := folder_of(index))
    tensors, opaque = set_aside([Unknown(folder.name, store.arrays, "it is only carried along")])
    return replace(_empty([]), tensors=by_key(tensors), files=store.files, containers=store.containers, opaque=opaque)


def _empty(files: Sequence[File]) -> Checkpoint:
    return Checkpoint(single.TORCH, {}, TrainingState(), Topology(), files)

"""What a run's pointer files name, and what they must hold for a framework to resume from a given step."""

from __future__ import annotations

import os

from ckpttool.containers.text import read_name
from ckpttool.core.arrays.records import read_bytes
from ckpttool.core.errors import DamagedError
from ckpttool.formats import deepspeed, fsdp, megatron, nanotron
from ckpttool.formats.base import Adapter
from ckpttool.formats.deepspeed import names
from ckpttool.storage.files import Folder

_ADAPTERS = (fsdp.ADAPTER, megatron.ADAPTER, deepspeed.ADAPTER, nanotron.ADAPTER)

POINTER_FILES = (*(pointer.name for adapter in _ADAPTERS for pointer in adapter.pointers), megatron.LATEST_TRAIN_STATE)
MARKERS = (".metadata.json", ".metadata", "metadata.json", "model_config.json", "trainer_state.json")
"""What the frameworks write last, and look for. One that has no such file fails on any missing rank file."""


def pointing_adapter(run: Folder) -> Adapter | None:
    """The framework whose pointer file lies in this folder."""
    return next((a for a in _ADAPTERS if any(p.name in run.files and p.claims(run) for p in a.pointers)), None)


def pointer_targets(run: Folder) -> dict[str, str | None]:
    """For each pointer file, the path that it names below the run. None if it names nothing."""
    targets: dict[str, str | None] = {}
    for pointer in (pointer for adapter in _ADAPTERS for pointer in adapter.pointers):
        if (file := run.files.get(pointer.name)) and file.name not in targets and pointer.claims(run):
            try:
                text = read_name(file)
                targets[file.name] = os.path.normpath(pointer.folder_name(text)) if text and "\0" not in text else None
            except (DamagedError, ValueError):
                targets[file.name] = None
    if file := run.files.get(megatron.LATEST_TRAIN_STATE):
        from ckpttool.formats.megatron.read.side_files import folder_named_by

        try:
            targets[file.name] = folder_named_by(file)
        except DamagedError:
            targets[file.name] = None
    return targets


def is_universal(step: Folder) -> bool:
    """DeepSpeed resumes its universal layout only on request, and through a pointer of its own."""
    return names.UNIVERSAL_FOLDER in step.folders


def can_point_at(adapter: Adapter, name: str) -> bool:
    if adapter is megatron.ADAPTER:
        return name == megatron.RELEASE or bool(megatron.STEP_FOLDER.fullmatch(name))
    if adapter is fsdp.ADAPTER:
        return bool(fsdp.STEP_FOLDER.fullmatch(name))
    if adapter is nanotron.ADAPTER:
        return name.isdecimal() and name == str(int(name))
    return adapter is deepspeed.ADAPTER and name == name.strip()


def pointer_contents(adapter: Adapter, run: Folder, step: Folder) -> dict[str, bytes | None]:
    """The files to write, in order. None stands for one that has to go."""
    if adapter is deepspeed.ADAPTER:
        return {names.UNIVERSAL_POINTER if is_universal(step) else names.POINTER: os.fsencode(step.name)}
    if adapter is nanotron.ADAPTER:
        return {nanotron.POINTER: step.name.encode()}
    if adapter is fsdp.ADAPTER:
        present = [pointer.name for pointer in adapter.pointers if pointer.name in run.files]
        return dict.fromkeys(present or [megatron.TRACKER], step.name.rpartition("_")[2].encode())
    match = megatron.STEP_FOLDER.fullmatch(step.name)
    contents: dict[str, bytes | None] = {megatron.TRACKER: (str(int(match[1])) if match else step.name).encode()}
    if megatron.LATEST_TRAIN_STATE in run.files:
        # Megatron 0.21 prefers this copy of the step's state to the tracker, and follows the step recorded in it.
        from ckpttool.formats.megatron.read.side_files import folder_named_by

        state = step.files.get(megatron.TRAIN_STATE)
        fits = state is not None and folder_named_by(state) == step.name
        contents[megatron.LATEST_TRAIN_STATE] = read_bytes(state) if state and fits else None
    return contents

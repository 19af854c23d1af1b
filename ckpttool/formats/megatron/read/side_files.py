"""The small files around a checkpoint's tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place
from ckpttool.formats.megatron import INTEGRITY, LATEST_TRAIN_STATE, RUN_CONFIG, TRAIN_STATE, step_folder_name
from ckpttool.storage.files import File

_ATTACHED = re.compile(r"(tokenizer|modelopt_state)/.+|modelopt_run_config\.yaml")
_DATALOADER = re.compile(r"mp_rank_[\d_]+/(train_dataloader_dprank\d+\.pt)")


@dataclass(frozen=True)
class SideFiles:
    run_config: Mapping[str, Any] | None
    nemo_config: Mapping[str, Any] | None
    train_state: TorchFile | None
    attachments: Mapping[str, File]
    dataloaders: Mapping[str, File]
    files: list[File]


def read_side_files(place: Place) -> SideFiles:
    folder = place.folder
    attachments, dataloaders = {}, {}
    for path, file in folder.walk():
        if _ATTACHED.fullmatch(path):
            attachments[path] = file
        elif match := _DATALOADER.fullmatch(path):
            dataloaders[match[1]] = file
    if place.wrapped and (context := place.home.folders.get("context")):
        attachments |= {f"../context/{path}": file for path, file in context.walk()}
    nemo = folder.parent.find("context/model.yaml") if folder.name == "weights" else None
    run_config, train_state = folder.find(RUN_CONFIG), folder.find(TRAIN_STATE)
    named = [file for file in (run_config, train_state, folder.find(INTEGRITY)) if file]
    return SideFiles(
        read_yaml(run_config) if run_config else None,
        read_yaml(nemo) if nemo else None,
        _train_state(train_state) if train_state else None,
        attachments,
        dataloaders,
        [*named, *attachments.values(), *dataloaders.values()],
    )


def _train_state(file: File) -> TorchFile:
    loaded = read_torch(file)
    if not isinstance(loaded.value, dict) or not isinstance(number(loaded.value.get("step")), int):
        raise damaged(Code.FILE_CORRUPT, "holds no training state", file.path)
    return loaded


def folder_named_by(train_state: File) -> str:
    state = _train_state(train_state).value
    return step_folder_name("release" if number(state.get("release")) else str(number(state["step"])))


def second_pointer_findings(place: Place) -> Iterator[Finding]:
    """Megatron 0.21 follows `latest_train_state.pt` where there is one, and ignores the tracker file."""
    file = place.run.find(LATEST_TRAIN_STATE) if place.run and place.pointer else None
    if place.run is None or file is None:
        return
    try:
        name = folder_named_by(file)
    except DamagedError as error:
        yield from error.findings
        return
    if name != place.folder.name:
        message = f"names {name}, which Megatron 0.21 would resume, while the tracker file names {place.folder.name}"
        yield Finding(Code.STEP_UNEXPECTED if name in place.run.folders else Code.POINTER_BROKEN, message, file.path)

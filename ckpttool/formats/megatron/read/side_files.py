"""Reads the small files around a checkpoint's tensors."""

from __future__ import annotations

import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from ckpttool.containers.text import read_yaml
from ckpttool.containers.torch.read import TorchFile, read_torch
from ckpttool.core.errors import DamagedError, damaged
from ckpttool.core.findings import Code, Finding
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Place
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.megatron import INTEGRITY, LATEST_TRAIN_STATE, RUN_CONFIG, TRAIN_STATE, step_folder_name
from ckpttool.formats.megatron.layout.job import Job
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.read.nemo_config import config_beside, in_megatrons_words
from ckpttool.storage.files import File, Folder

_ATTACHED = re.compile(r"(tokenizer|modelopt_state)/.+|modelopt_run_config\.yaml")
_DATALOADER = re.compile(r"mp_rank_[\d_]+/(train_dataloader_dprank\d+\.pt)")


def read_configs(folder: Folder) -> tuple[Settings | None, Settings | None]:
    """Returns `run_config.yaml` and NeMo's config, where they exist."""
    if older := config_beside(folder):
        return None, in_megatrons_words(read_yaml(older))
    own, nemo = folder.find(RUN_CONFIG), folder.parent.find("context/model.yaml") if folder.name == "weights" else None
    return read_yaml(own) if own else None, read_yaml(nemo) if nemo else None


def with_side_files(job: Job, place: Place, reading: Reading) -> Job:
    files = dict(place.folder.walk())
    attachments = {path: file for path, file in files.items() if _ATTACHED.fullmatch(path)}
    dataloaders = {match[1]: file for path, file in files.items() if (match := _DATALOADER.fullmatch(path))}
    if place.wrapped and (context := place.home.folders.get("context")):
        attachments |= {f"../context/{path}": file for path, file in context.walk()}
    reading.claim(files.get(RUN_CONFIG), files.get(INTEGRITY), *attachments.values(), *dataloaders.values())
    train_state = _train_state(reading.open(files[TRAIN_STATE])) if TRAIN_STATE in files else None
    return replace(job, train_state=train_state, attachments=attachments, dataloaders=dataloaders)


def _train_state(loaded: TorchFile) -> dict[str, Any]:
    if not isinstance(loaded.value, dict) or not isinstance(number(loaded.value.get("step")), int):
        raise damaged(Code.FILE_CORRUPT, "holds no training state", loaded.source.path)
    return loaded.value


def folder_named_by(train_state: File) -> str:
    state = _train_state(read_torch(train_state))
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

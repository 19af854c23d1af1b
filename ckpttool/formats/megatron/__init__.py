"""Megatron-LM and Megatron Core: `torch_dist` stores and the legacy `mp_rank_*` folders."""

from __future__ import annotations

import re

from ckpttool.formats.base import Adapter, DigestList, Pointer
from ckpttool.formats.megatron.integrity import read_integrity
from ckpttool.storage.files import Folder

TRACKER = "latest_checkpointed_iteration.txt"
LATEST_TRAIN_STATE = "latest_train_state.pt"
BACKEND = "metadata.json"
COMMON = "common.pt"
RUN_CONFIG = "run_config.yaml"
TRAIN_STATE = "train_state.pt"
INTEGRITY = "integrity.json"
RELEASE = "release"
STEP_FOLDER = re.compile(r"iter_(\d{7,})")
RANK_FOLDER = re.compile(r"mp_rank_(\d{2,})(?:_(\d{3,}))?(?:_(\d{3,}))?")


def step_folder_name(tracked: str) -> str:
    return RELEASE if tracked == RELEASE else f"iter_{int(tracked):07d}"


def _recognises(folder: Folder) -> bool:
    names = folder.files
    if any(map(RANK_FOLDER.fullmatch, folder.folders)):
        return True
    if COMMON in names and BACKEND in names:
        return True
    has_store = any(name == ".metadata" or name.endswith(".distcp") for name in names)
    return (has_store and any(name in names for name in (BACKEND, COMMON, RUN_CONFIG))) or _is_tracked(folder)


def _is_tracked(folder: Folder) -> bool:
    """A save that crashed early has only its name, and the tracker file beside it, to show whose it is."""
    return bool(STEP_FOLDER.fullmatch(folder.name)) and folder.parent.has(TRACKER)


def _wraps(folder: Folder) -> bool:
    """NeMo keeps the store in `weights/` and its configuration in `context/`."""
    return folder.has("context") and "weights" in folder.folders and "context" in folder.folders


ADAPTER = Adapter(
    "megatron",
    "Megatron",
    _recognises,
    (Pointer(TRACKER, step_folder_name),),
    _wraps,
    writes_weights_only=True,
    needs_family=("megatron",),
    has_own_settings=True,
    own_files=re.compile(r".*\.distcp|\.metadata|(common|model_optim_rng|distrib_optim)\.pt"),
    digest_list=DigestList(INTEGRITY, read_integrity),
)

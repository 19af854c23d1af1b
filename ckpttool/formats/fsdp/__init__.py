"""Per-rank FSDP files with no index, as verl and SkyRL write them."""

from __future__ import annotations

import re

from ckpttool.formats.base import Adapter, Pointer
from ckpttool.formats.megatron import RELEASE, TRACKER
from ckpttool.formats.megatron import STEP_FOLDER as MEGATRON_STEP
from ckpttool.storage.files import Folder

MODEL, OPTIMIZER, EXTRA = KINDS = ("model", "optim", "extra_state")
RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d*)_rank_(0|[1-9]\d*)\.pt")
STEP_FOLDER = re.compile(r"global_step_(0|[1-9]\d*)")
FACTS = "fsdp_config.json"
SKYRL_TRACKER = "latest_ckpt_global_step.txt"
ACTOR = "actor"
HUGGING_FACE = "huggingface"


def rank_file_name(kind: str, world: int, rank: int) -> str:
    return f"{kind}_world_size_{world}_rank_{rank}.pt"


def step_folder_name(tracked: str | int) -> str:
    return f"global_step_{int(tracked)}"


def holds_ranks(folder: Folder) -> bool:
    return any(map(RANK_FILE.fullmatch, folder.files))


def _recognises(folder: Folder) -> bool:
    if holds_ranks(folder):
        return True
    if folder.folders.keys() - {HUGGING_FACE} or folder.files.keys() - {FACTS}:
        return False
    # A save that crashed early has only its name, and the tracker file beside it, to show whose it is.
    step = folder.parent if folder.name == ACTOR else folder
    return FACTS in folder.files or (bool(STEP_FOLDER.fullmatch(step.name)) and step.parent.has(TRACKER))


def _is_run(run: Folder) -> bool:
    """The tracker has the name of Megatron's, so the folders beside it tell whose it is."""
    of_megatron = any(name == RELEASE or MEGATRON_STEP.fullmatch(name) for name in run.folders)
    return not of_megatron and any(map(STEP_FOLDER.fullmatch, run.folders))


ADAPTER = Adapter(
    "fsdp",
    "per-rank FSDP",
    _recognises,
    (
        Pointer(TRACKER, step_folder_name, _is_run, any_format=True),
        Pointer(SKYRL_TRACKER, step_folder_name, any_format=True),
    ),
    writes_weights_only=True,
    own_files=RANK_FILE,
)

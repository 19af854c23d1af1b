"""Per-rank FSDP files with no index, as verl and SkyRL write them."""

from __future__ import annotations

import re

from ckpttool.storage.files import Folder

MODEL, OPTIMIZER, EXTRA = KINDS = ("model", "optim", "extra_state")
RANK_FILE = re.compile(r"(model|optim|extra_state)_world_size_([1-9]\d*)_rank_(0|[1-9]\d*)\.pt")
STEP_FOLDER = re.compile(r"global_step_(0|[1-9]\d*)")
FACTS = "fsdp_config.json"
TRACKER = "latest_checkpointed_iteration.txt"
SKYRL_TRACKER = "latest_ckpt_global_step.txt"
ACTOR = "actor"
HUGGING_FACE = "huggingface"


def rank_file_name(kind: str, world: int, rank: int) -> str:
    return f"{kind}_world_size_{world}_rank_{rank}.pt"


def step_folder_name(tracked: str | int) -> str:
    return f"global_step_{int(tracked)}"


def holds_ranks(folder: Folder) -> bool:
    return any(map(RANK_FILE.fullmatch, folder.files))

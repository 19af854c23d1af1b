"""Megatron-LM and Megatron Core: `torch_dist` stores and the legacy `mp_rank_*` folders."""

from __future__ import annotations

import re

TRACKER = "latest_checkpointed_iteration.txt"
LATEST_TRAIN_STATE = "latest_train_state.pt"
BACKEND = "metadata.json"
COMMON = "common.pt"
RUN_CONFIG = "run_config.yaml"
TRAIN_STATE = "train_state.pt"
INTEGRITY = "integrity.json"
RELEASE = "release"
TORCH_DIST, FSDP = "torch_dist", "fsdp_dtensor"
STEP_FOLDER = re.compile(r"iter_(\d{7,})")
RANK_FOLDER = re.compile(r"mp_rank_(\d{2,})(?:_(\d{3,}))?(?:_(\d{3,}))?")


def step_folder_name(tracked: str) -> str:
    return RELEASE if tracked == RELEASE else f"iter_{int(tracked):07d}"


def is_step_name(name: str) -> bool:
    return name == RELEASE or bool(STEP_FOLDER.fullmatch(name))

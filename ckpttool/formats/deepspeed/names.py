"""The names of DeepSpeed's files. `dp` is the data-parallel rank, `mp` is `stage * tp + tensor-parallel rank`."""

from __future__ import annotations

import re

from ckpttool.storage.files import File, Folder

POINTER, UNIVERSAL_POINTER = "latest", "latest_universal"
UNIVERSAL_SUFFIX = "_universal"
UNIVERSAL_FOLDER, UNIVERSAL_INDEX = "zero", "optimizer_state.pt"
NVME_FOLDER = "offloaded_tensors"
OLD_EXPERT_FILE = "expert_0_mp_rank_00_model_states.pt"
SCRIPTS = ("zero_to_fp32.py", "zero_to_torch.py")

DEFAULT_TAG = re.compile(r"global_step\d+(_universal)?")
MODEL = re.compile(r"mp_rank_(\d+)_model_states\.pt")
RANK_MODEL = re.compile(r"zero_pp_rank_(\d+)_mp_rank_(\d+)_model_states\.pt")
OPTIMIZER = re.compile(r"(bf16_)?zero_pp_rank_(\d+)_mp_rank_(\d+)_?optim_states\.pt")
LAYER = re.compile(r"layer_(\d+)(?:-model_(\d+))?-model_states\.pt")
EXPERT = re.compile(r"(?:layer_(\d+)_)?expert_(\d+)_mp_rank_(\d+)_model_states\.pt")
EXPERT_OPTIMIZER = re.compile(r"expp_rank_(\d+)_mp_rank_(\d+)_optim_states\.pt")
ALL = (MODEL, RANK_MODEL, OPTIMIZER, LAYER, EXPERT, EXPERT_OPTIMIZER)


def matching(pattern: re.Pattern[str], folder: Folder) -> list[tuple[re.Match[str], File]]:
    return [(match, file) for name, file in folder.files.items() if (match := pattern.fullmatch(name))]


def model_file(mp: int, dp: int | None = None) -> str:
    """Only stage 3 has one for each data-parallel rank."""
    return ("" if dp is None else f"zero_pp_rank_{dp}_") + f"mp_rank_{mp:02d}_model_states.pt"


def optimizer_file(mp: int, dp: int, bf16: bool) -> str:
    return f"{'bf16_' * bf16}zero_pp_rank_{dp}_mp_rank_{mp:02d}_optim_states.pt"


def layer_file(layer: int, tp_rank: int | None) -> str:
    return f"layer_{layer:02d}" + ("" if tp_rank is None else f"-model_{tp_rank:02d}") + "-model_states.pt"


def expert_file(mp: int, layer: int, expert: int) -> str:
    return f"layer_{layer}_expert_{expert}_mp_rank_{mp:02d}_model_states.pt"


def expert_optimizer_file(mp: int, ep_rank: int) -> str:
    return f"expp_rank_{ep_rank}_mp_rank_{mp:02d}_optim_states.pt"

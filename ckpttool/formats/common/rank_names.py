"""Finds the rank that wrote a file, as far as its name tells."""

from __future__ import annotations

import re

_RULES = (
    (r"__(\d+)_\d+\.distcp$", "rank {}"),
    (r"zero_pp_rank_(\d+)_mp_rank_(\d+)", "dp {}, mp {}"),
    (r"expp_rank_(\d+)_mp_rank_(\d+)", "ep {}, mp {}"),
    (r"^(?:.*/)?mp_rank_(\d+)_model_states", "dp 0, mp {}"),
    (r"mp_rank_(\d{2,})/", "tp {}"),
    (r"pp-(\d+)-of-\d+_dp-(\d+)-of-\d+_tp-(\d+)-of", "pp {}, dp {}, tp {}"),
    (r"pp-(?:rank-)?(\d+)-of-\d+_tp-(?:rank-)?(\d+)-of", "pp {}, dp 0, tp {}"),
    (r"^model/.*\.safetensors$", "not sharded"),
    (r"^zero/", "universal"),
    (r"_rank_(\d+)\.pt$", "rank {}"),
)


def rank_number(relative_path: str) -> int | None:
    """Returns the rank where one axis alone is in the name. With more, it depends on how the job ordered them."""
    match = re.fullmatch(r"(?:rank|dp) (\d+)(?:, mp 0)?", rank_name(relative_path))
    return int(match[1]) if match else None


def rank_name(relative_path: str) -> str:
    """A file whose name gives no rank stands for itself."""
    for pattern, name in _RULES:
        if match := re.search(pattern, relative_path):
            return name.format(*map(int, match.groups()))
    # In Megatron's `mp_rank_01_002`, the second number is the stage or the expert rank, as the job was set up.
    match = re.search(r"(mp_rank_[\d_]+)/", relative_path)
    return match[1] if match else relative_path

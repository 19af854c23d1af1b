"""Spells a job's arguments as Megatron-LM's parser takes them."""

from __future__ import annotations

import shlex
from collections.abc import Mapping
from typing import Any

from ckpttool.formats.megatron.layout.optimizer import Layout
from ckpttool.formats.megatron.layout.slots import Experts
from ckpttool.formats.megatron.layout.switches import ARGUMENTS
from ckpttool.formats.megatron.write.target import Target

_USUAL_LENGTH = 4096


def command_line(launch: Mapping[str, Any], target: Target) -> str:
    """Adds what the parser insists on, and what must agree with the stored arguments."""
    settings = target.settings
    length = launch.get("seq_length") or launch.get("max_position_embeddings") or _USUAL_LENGTH
    arguments = {
        "seq_length": length,
        "micro_batch_size": 1,
        "tokenizer_type": settings.get("tokenizer_type") or "NullTokenizer",
        "vocab_size": settings["vocab_size"],
        "padded_vocab_size": target.vocabulary_rows,
        "add_position_embedding": settings["add_position_embedding"],
    }
    if target.layout is Layout.DP_RESHARDABLE:
        arguments["transformer_impl"] = settings["transformer_impl"]
        is_grouped = target.order.experts is not Experts.SEQUENTIAL
        arguments["moe_grouped_gemm"] = is_grouped if "num_experts" in launch else None
    arguments |= {**launch, "max_position_embeddings": max(length, launch.get("max_position_embeddings", 0))}
    del arguments["world_size"]  # the launcher sets it
    return shlex.join(word for name, value in arguments.items() for word in _words(name, value))


def _words(name: str, value: Any) -> list[str]:
    flag = ARGUMENTS["other_flags"].get(name, "--" + name.replace("_", "-"))
    match value:
        case True if name not in ARGUMENTS["without_on_flag"]:
            return [flag]
        case False if name in ARGUMENTS["off_flags"]:
            return [ARGUMENTS["off_flags"][name]]
        case None | bool():
            return []
        case [str(), *_]:
            return [flag, *value]
        case tuple() | list():
            numbers = ",".join(map(str, value))
            return [flag, numbers if isinstance(value, tuple) else f"[{numbers}]"]
    return [flag, str(value)]

"""Reads from `adapter_config.json` the scale of each update, and whether this is LoRA or DoRA at all."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from typing import Any

from ckpttool.core.errors import UnsupportedError

Config = Mapping[str, Any]

_VARIANTS = {
    "use_qalora": "QA-LoRA",
    "use_bdlora": "BD-LoRA",
    "alora_invocation_tokens": "activated LoRA",
    "arrow_config": "Arrow routing",
    "kasa_config": "KaSA",
    "monteclora_config": "MonteCLoRA",
    "lora_bias": "LoRA with a bias",
    "trainable_token_indices": "trainable tokens",
    "layer_replication": "replicated layers",
}
_HANDLED = ("use_rslora", "use_dora")
# The others, such as PiSSA, OLoRA and LoftQ, subtract their first update from the base.
_LEAVE_THE_BASE_ALONE = ("true", "false", "gaussian", "eva", "orthogonal", "mica", "nora")


def unhandled_kind(config: Config) -> str | None:
    if (kind := config.get("peft_type") or "LORA") != "LORA":
        return f"{kind} (peft_type)"
    unknown = {key: "a variant of LoRA" for key in config if key.startswith("use_") and key not in _HANDLED}
    return next((f"{what} ({key})" for key, what in (unknown | _VARIANTS).items() if config.get(key)), None)


def refusal(kind: str) -> UnsupportedError:
    return UnsupportedError(f"the adapter uses {kind}, which ckpttool neither extracts nor merges")


def require_unchanged_base(config: Config) -> None:
    if str(start := config.get("init_lora_weights", True)).lower() not in _LEAVE_THE_BASE_ALONE:
        raise UnsupportedError(f"init_lora_weights = {start} changes the base's weights, so peft must do this merge")


def parameters_targeted_in(config: Config, module: str) -> set[str]:
    """Returns the bare parameters that `target_parameters` selects in a module, if it should have them."""
    given = config.get("target_parameters")
    targets = [str(target) for target in given] if isinstance(given, list | tuple) else []
    names = ((f"{module}.{target.rpartition('.')[2]}", target) for target in targets)
    return {name for name, target in names if f".{name}".endswith(f".{target}")}


def rank_of(config: Config, module: str) -> Any:
    return _for_module(config, "rank_pattern", module, config.get("r"))


def scale_of(config: Config, module: str, rank: int) -> float:
    alpha = _for_module(config, "alpha_pattern", module, config.get("lora_alpha"))
    if not isinstance(alpha, int | float) or not math.isfinite(alpha):
        raise UnsupportedError(f"the adapter's config gives {module} the alpha {alpha!r}, which is no number")
    return alpha / (math.sqrt(rank) if config.get("use_rslora") else rank)


def _for_module(config: Config, key: str, module: str, otherwise: Any) -> Any:
    """The first pattern that matches a dotted suffix of the module's name wins."""
    try:
        patterns = (config.get(key) or {}).items()
        return next((value for pattern, value in patterns if re.match(rf"(.*\.)?({pattern})$", module)), otherwise)
    except (re.error, AttributeError) as error:
        raise UnsupportedError(f"the adapter's {key} is no table of regular expressions: {error}") from None

"""Reads from a job's settings who holds the precision-aware optimizer's masters, and in what form."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.settings import Settings

AWARE, REMAINDERS = "use_precision_aware_optimizer", "store_param_remainders"
_RECIPE, MASTER_DTYPE, OFFLOAD = "fp8_recipe", "main_params_dtype", "optimizer_cpu_offload"
FOR_REMAINDERS: Mapping[str, Any] = {REMAINDERS: True, _RECIPE: "delayed", MASTER_DTYPE: "fp32", OFFLOAD: False}
"""Megatron-LM's defaults. With any other value a job has whole masters; the recipe counts even without FP8."""
_DTYPE_WORDS = {"torch.float32": "fp32", "torch.float16": "fp16", "torch.bfloat16": "bf16", "torch.uint8": "fp8"}


def as_word(value: Any) -> Any:
    """Spells a saved dtype or enum as the command line does."""
    match plain(value):
        case {"args": [str(word)]}:
            return word
        case other:
            return _DTYPE_WORDS.get(str(other), other)


def unusual(settings: Settings, usual: Settings = FOR_REMAINDERS) -> dict[str, Any]:
    """Returns the settings that are not the `usual` ones: by default, those that rule remainders out."""
    words = {name: as_word(settings[name]) for name in usual if settings.get(name) is not None}
    return {name: word for name, word in words.items() if word != usual[name]}


def has_stale_master(parameter: Parameter, settings: Settings) -> bool:
    """Transformer Engine updates a float32 parameter in place, and goes on saving the master that it began with."""
    if parameter.dtype is not FLOAT32 or not settings.get(AWARE):
        return False
    odd = unusual(settings)
    return OFFLOAD not in odd and (_RECIPE not in odd or MASTER_DTYPE in odd)

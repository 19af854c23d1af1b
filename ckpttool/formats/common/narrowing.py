"""Finds the floating-point tensors of a model that a cast of its weights must leave as they are."""

from __future__ import annotations

import re
from collections.abc import Mapping

from ckpttool.core.arrays.dtypes import DType
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.training.optimizers.builtin import STATE_NAMES

_SCALE = "quantised weights need their exact scales"
_ROUTER = "a router's bias needs its precision"
_BY_NAME = {
    # The biases of all experts drift together, and the small differences between them choose the experts.
    r"(e_score_correction|expert)_bias$|(^|\.)(router|mlp\.gate|ffn\.gate)\.bias$": _ROUTER,
    r"\.(nested_)?(absmax|quant_map)$|\.SCB$|_scale_inv$|(weight|input|activation)_(global_)?scale(_2|_ub)?$": _SCALE,
    r"\.(k|v|kv|q|prob)_scale$": _SCALE,
    rf"\.({'|'.join(STATE_NAMES)})$": "an optimizer's state is no weight",
}
_PATTERNS = {re.compile(pattern): reason for pattern, reason in _BY_NAME.items()}
_PACKED = re.compile(r"(.*\.)(q?weight(_packed)?|W_q)")
_OF_BITSANDBYTES = re.compile(r"(.*\.)weight\.quant_state\..*")


def left_as_they_are(weights: Mapping[str, Tensor], dtype: DType) -> dict[str, str]:
    """Returns the reason, by name, for each weight that must not be cast to `dtype`."""
    integers = (name for name, weight in weights.items() if not weight.dtype.is_float)
    quantised = {match[1] for match in map(_PACKED.fullmatch, integers) if match}
    # bitsandbytes can keep its 4-bit codes in a tensor of a floating-point type, for FSDP's sake.
    quantised |= {match[1] for match in map(_OF_BITSANDBYTES.fullmatch, weights) if match}
    reasons = {}
    for name, weight in weights.items():
        if not weight.dtype.is_float or weight.dtype is dtype or weight.kind is Kind.TRAINED:
            continue
        module, dot, leaf = name.rpartition(".")
        reason = next((why for pattern, why in _PATTERNS.items() if pattern.search(name)), None)
        reason = _SCALE if module + dot in quantised and leaf != "bias" else reason
        if reason and (reason is _SCALE or dtype.itemsize <= weight.dtype.itemsize):
            reasons[name] = reason
    return reasons

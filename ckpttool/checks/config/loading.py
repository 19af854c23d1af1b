"""Finds weights that were saved while still sharded or wrapped, which `from_pretrained` refuses or skips."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ckpttool.checks.config.described import Described
from ckpttool.core.findings import Code, Finding
from ckpttool.core.tensors import Tensor

# Real models have inner modules called `module`, so that word is a wrapper's only at the start.
_WRAPPER = re.compile(
    r"^(?:module|_forward_module|base_model\.model)\.|\b(?:_orig_mod|_(?:checkpoint|fsdp)_wrapped_module|base_layer)\."
)
_OF_PEFT = ("base_model.model.", "base_layer.")


def placeholders(model: Described) -> Iterator[Finding]:
    empty = [tensor for tensor in model.stored_names.values() if tensor.shape == (0,)]
    if model.is_pretrained and any(tensor.is_parameter and not tensor.name.endswith("bias") for tensor in empty):
        message = "weights have the shape [0], as when a ZeRO-3 or FSDP model is saved without gathering it"
        yield Finding(Code.CONFIG_SHAPE_MISMATCH, message, None, tuple(tensor.key for tensor in empty))


def wrapped_names(model: Described) -> Iterator[Finding]:
    # A model's own code may build adapters into it, as Phi-4-multimodal's does.
    return skipped_names(model.stored_names if model.is_pretrained else {}, has_adapters=model.has_own_code)


def skipped_names(weights: Mapping[str, Tensor], has_adapters: bool) -> Iterator[Finding]:
    wrapped: dict[str, list[str]] = {}
    for name, tensor in weights.items():
        if wrapper := next((w for w in _WRAPPER.findall(name) if not (has_adapters and w in _OF_PEFT)), None):
            wrapped.setdefault(wrapper, []).append(tensor.key)
    for wrapper, keys in wrapped.items():
        message = f"from_pretrained would skip the names with `{wrapper}`, and start those weights at random"
        yield Finding(Code.CONFIG_NAME_WRAPPED, f"{message}; save the unwrapped model", None, tuple(keys))

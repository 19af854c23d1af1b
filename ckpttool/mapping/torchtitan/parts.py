"""Tells from its name where a tensor lies in any of torchtitan's language models."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

from ckpttool.core.tensors import Tensor
from ckpttool.mapping.wrappers import unwrapped

OWN_EMBEDDING = "tok_embeddings."
_INPUTS = (OWN_EMBEDDING, "vision_", "audio_")
_LAYER = re.compile(r"layers\.(\d{1,4})\.")


def is_language_model(names: Iterable[str]) -> bool:
    return any(unwrapped(name).startswith(OWN_EMBEDDING) for name in names)


def layer_of(name: str) -> int | None:
    return int(match[1]) if (match := _LAYER.match(unwrapped(name))) else None


def is_input(name: str) -> bool:
    """The embedding and the encoders come before the layers. All else that is in no layer comes after them."""
    return unwrapped(name).startswith(_INPUTS)


def expert_count(weights: Mapping[str, Tensor]) -> int:
    """Returns 0 for a dense model."""
    return next((w.shape[0] for name, w in weights.items() if name.endswith(".router.gate.weight") and w.shape), 0)

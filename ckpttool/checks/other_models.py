"""Weights under `extra/`: those of an average, a teacher or a critic that a job saves beside its model."""

from __future__ import annotations

import re

from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.tensors import Role

_WEIGHT = re.compile(r"\.weight$|(^|\.)shadow_params\.\d+$")


def other_weights(checkpoint: Checkpoint) -> set[str]:
    """The keys of floating-point extras that are named as weights are, or after one of the model's parameters."""
    extras = [tensor for tensor in checkpoint.role(Role.EXTRA).values() if tensor.dtype.is_float]
    own = {name for name, weight in checkpoint.role(Role.MODEL).items() if weight.is_parameter} if extras else set()

    def ends_as_own(name: str) -> bool:
        return any(name[dot.end() :] in own for dot in re.finditer(r"\.", name))

    return {tensor.key for tensor in extras if _WEIGHT.search(tensor.name) or ends_as_own(tensor.name)}

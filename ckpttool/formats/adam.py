"""The hyperparameters that all frameworks' optimizers share."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.engine.fetch import number
from ckpttool.shards.state import ParameterState


def parameter_state(group: Mapping[str, Any], step: Any) -> ParameterState:
    """From a torch parameter group, and the step as a number or a tensor."""
    settings = {key: number(group[key]) for key in ("lr", "eps", "weight_decay") if key in group}
    if group.get("betas") is not None:
        settings["betas"] = tuple(map(number, group["betas"]))
    return ParameterState(None if step is None else int(number(step)), settings)

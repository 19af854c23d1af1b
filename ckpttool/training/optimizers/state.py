"""Reads the step and the hyperparameters of a parameter out of a torch optimizer's group."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from typing import Any

import numpy as np

from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import collected
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import number
from ckpttool.training.optimizers.builtin import OF_CYCLES, SETTINGS_BY_SLOT, SLOTS, SWITCHES
from ckpttool.training.optimizers.registry import NO_SLOTS, optimizer_with, shown_in

_OF_ANY_OPTIMIZER = ("lr", "eps", "weight_decay", "betas")


def hyperparameter_names(roles: Collection[str]) -> tuple[str, ...]:
    """Lists the entries of a group that follow an optimizer with these slots to another framework."""
    table = None if set(roles) <= {*SLOTS, *NO_SLOTS} else optimizer_with(roles)
    own = table.hyperparameters if table else [key for role in sorted(roles) for key in SETTINGS_BY_SLOT.get(role, ())]
    return tuple(dict.fromkeys((*_OF_ANY_OPTIMIZER, *own)))


def parameter_state(group: Mapping[str, Any], step: Any, keys: Iterable[str] = _OF_ANY_OPTIMIZER) -> ParameterState:
    """`keys` come from `hyperparameter_names`. The step and any setting may have been saved as a tensor."""
    keys = table.hyperparameters if (table := shown_in(group)) else keys
    settings = {key: group[key] for key in keys if key in group and (key != "betas" or group[key] is not None)}
    settings |= {key: value for key, value in SWITCHES.items() if group.get(key) is value}
    if "initial_lr" in group and (own := [key for key in OF_CYCLES if key in group]):
        settings |= {key: group[key] for key in ("initial_lr", *own)}
    numbers = {k: tuple(map(number, v)) if isinstance(v, list | tuple) else number(v) for k, v in settings.items()}
    return ParameterState(None if step is None else int(number(step)), numbers, table.name if table else None)


def slots_of(tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, list[Array]]:
    """Returns the optimizer's tensors for those of these parameters that have any, masters aside."""
    own = (t for t in tensors.values() if t.name in names and t.is_optimizer_state and t.role != Role.MASTER)
    return collected((tensor.name, tensor.array) for tensor in own)


def keeps_moments(settings: Mapping[str, Any]) -> bool:
    """Tells whether a group belongs to an optimizer of Adam's kind, which has state after its first step."""
    return "betas" in settings


def step_tensor(step: int) -> Array:
    """Returns the step as torch's optimizers store it."""
    return constant(np.array(step, np.float32))


def group_remarks(groups: Iterable[Mapping[str, Any]]) -> list[Finding]:
    """A schedule-free optimizer moves the weights between two points as its mode changes, and evaluates at one."""
    if not any(group.get("train_mode") is True for group in groups):
        return []
    message = (
        "the schedule-free optimizer was saved in train mode, so the weights are not its average: the run resumes "
        "rightly, but an export is not the model that it evaluates. Call optimizer.eval() before saving"
    )
    return [Finding(Code.FORMAT_REMARK, message)]

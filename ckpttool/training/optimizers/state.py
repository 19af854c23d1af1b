"""Reads the step and the hyperparameters of a parameter out of a torch optimizer's group."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.dtypes import DTYPES
from ckpttool.core.arrays.lazy import Array, constant
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import OtherOptimizerError
from ckpttool.core.findings import Code, Finding, some_of
from ckpttool.core.grouping import collected
from ckpttool.core.state import ParameterState, Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import number
from ckpttool.training.optimizers.builtin import (
    OF_CYCLES,
    OF_THE_JOB,
    OPTIONAL_ENTRIES,
    SETTINGS_BY_SLOT,
    SLOTS,
    SWITCHED_BY,
    SWITCHES,
    USUAL_ENTRIES,
)
from ckpttool.training.optimizers.registry import NO_SLOTS, optimizer_with, shown_in, slot_roles
from ckpttool.training.optimizers.table import Optimizer

_OF_ANY_OPTIMIZER = ("lr", "eps", "weight_decay", "betas")


def hyperparameter_names(roles: Collection[str]) -> tuple[str, ...]:
    """Lists the entries of a group that follow an optimizer with these slots to another framework."""
    table = None if set(roles) <= {*SLOTS, *NO_SLOTS} else optimizer_with(roles)
    own = table.hyperparameters if table else [key for role in sorted(roles) for key in SETTINGS_BY_SLOT.get(role, ())]
    return tuple(dict.fromkeys((*_OF_ANY_OPTIMIZER, *own)))


def parameter_state(
    group: Mapping[str, Any], step: Any, keys: Iterable[str] = _OF_ANY_OPTIMIZER, own: Mapping[str, Any] | None = None
) -> ParameterState:
    """`keys` come from `hyperparameter_names`, and `own` is the parameter's state. Any number may be a tensor."""
    keys = table.hyperparameters if (table := shown_in(group)) else keys
    settings = {key: group[key] for key in keys if key in group and (key != "betas" or group[key] is not None)}
    settings |= {key: value for key, value in SWITCHES.items() if group.get(key) is value}
    if "initial_lr" in group and (of_cycles := [key for key in OF_CYCLES if key in group]):
        settings |= {key: group[key] for key in ("initial_lr", *of_cycles)}
    numbers = {k: tuple(map(number, v)) if isinstance(v, list | tuple) else number(v) for k, v in settings.items()}
    found = {key: number(own[key]) for key in table.scalars if key in own} if table and own else {}
    scalars = {key: float(v) for key, v in found.items() if isinstance(v, float | np.ndarray) and not np.ndim(v)}
    name, updates = table.name if table else None, None if step is None else int(number(step))
    state = ParameterState(updates, numbers, name, keeps_nothing(name, numbers), scalars)
    if own is None or not (further := _further_entries(group, numbers)):
        return state
    unset = tuple(key for key, value in own.items() if value is None and key != "step")
    return replace(state, further=further, as_tensors=tensor_forms(group, further), unset=unset)


def _further_entries(group: Mapping[str, Any], taken: Collection[str]) -> dict[str, Any]:
    """FusedAdam has a `step` in its group that stays 0, and that nothing reads."""
    rest = {key: value for key, value in group.items() if key not in taken and key not in OF_THE_JOB - {*OF_CYCLES}}
    rest |= {key: number(rest[key]) for key in tensor_forms(rest, rest)}
    rest = {key: value for key, value in rest.items() if _is_plain(value) and (key != "step" or value)}
    return rest if rest.keys() - USUAL_ENTRIES - OPTIONAL_ENTRIES - {*OF_CYCLES} else {}


def tensor_forms(group: Mapping[str, Any], keys: Iterable[str]) -> dict[str, tuple[str, Shape]]:
    """Returns the dtype and the shape of those entries that are a number in a tensor."""
    return {key: (own.dtype.name, own.shape) for key in keys if isinstance(own := group[key], Array) and own.size == 1}


def in_tensors(group: Mapping[str, Any], forms: Mapping[str, tuple[str, Shape]]) -> dict[str, Array]:
    """Puts those numbers of a group that have one of these `forms` into tensors again."""
    numbers = ((key, *form) for key, form in forms.items() if type(group.get(key)) in (bool, int, float))
    return {key: constant(np.full(shape, group[key], DTYPES[dtype].numpy)) for key, dtype, shape in numbers}


def _is_plain(value: Any) -> bool:
    values = value if isinstance(value, list | tuple) else [value]
    return all(own is None or type(own) in (bool, int, float, str) for own in values)


def is_switched_off(state: ParameterState | None, role: str) -> bool:
    """Tells whether a group has turned a slot off. Some optimizers, such as SM3, then keep it at zero."""
    return state is not None and {**state.further, **state.settings}.get(SWITCHED_BY.get(role, "")) == 0


def keeps_nothing(optimizer: str | None, settings: Mapping[str, Any]) -> bool:
    """Goes by the group alone. That a save has no tensors shows nothing, since it may have lost them."""
    return bool(optimizer and (table := optimizer_with((), optimizer)) and not table.roles_under(settings))


def slots_of(tensors: Mapping[str, Tensor], names: Collection[str]) -> dict[str, list[Array]]:
    """Returns the optimizer's tensors for those of these parameters that have any, masters aside."""
    own = (t for t in tensors.values() if t.name in names and t.is_optimizer_state and t.role != Role.MASTER)
    return collected((tensor.name, tensor.array) for tensor in own)


def keeps_moments(settings: Mapping[str, Any]) -> bool:
    """Tells whether a group belongs to an optimizer of Adam's kind, which has state after its first step."""
    return "betas" in settings


def _certain_table(state: ParameterState) -> Optimizer | None:
    """Other optimizers borrow the setting that shows a table, so nothing is called lost unless a group has them all."""
    table = optimizer_with((), state.optimizer) if state.optimizer else None
    return table if table and table.hyperparameters.keys() <= state.settings.keys() else None


def needs_state(state: ParameterState) -> bool:
    """Tells whether a parameter's group shows an optimizer that has tensors for it after its first update."""
    return keeps_moments(state.settings) or bool(_certain_table(state) and not state.keeps_nothing)


def has_lost_its_state(checkpoint: Checkpoint) -> bool:
    """Tells whether a run that is past its first step has none of the tensors that its optimizer keeps."""
    is_needed = bool(checkpoint.state.step) and any(map(needs_state, checkpoint.state.parameters.values()))
    is_unread = any(state.part is Part.OPTIMIZER for state in checkpoint.opaque)
    return is_needed and not is_unread and not slot_roles(checkpoint.tensors)


def lacks_some(state: ParameterState, roles: Collection[str]) -> bool:
    """Tells whether a parameter has a part of what the optimizer that its group shows keeps, and not the rest."""
    if not roles or (table := _certain_table(state)) is None or table.slots_vary:
        return False
    return {*roles, *state.scalars} < {*table.roles_under(state.settings), *table.scalars}


def require_same_optimizer(source: Mapping[str, ParameterState], job: Mapping[str, ParameterState]) -> None:
    """Compares what the groups show, which they also do before the first step."""

    def kind(state: ParameterState) -> str:
        usual = "of Adam's kind" if keeps_moments(state.settings) else ""
        return (state.optimizer or usual) + " without momentum" * state.keeps_nothing

    ours, theirs = (sorted(set(map(kind, side.values())) - {""}) for side in (source, job))
    if ours and theirs and ours != theirs:
        raise OtherOptimizerError(
            f"the optimizer is {some_of(ours)}, and the job's is {some_of(theirs)}; --weights-only leaves it out"
        )


def require_same_slots(source: set[str], job: set[str], remedy: str = "") -> None:
    if source and job and source != job:
        kept = f"the optimizer keeps {some_of(sorted(source))}, and the job's keeps {some_of(sorted(job))}"
        raise OtherOptimizerError(f"{kept}; {remedy}--weights-only leaves it out")


def step_tensor(step: float) -> Array:
    """Returns the step, or another scalar, as torch's optimizers store it."""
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

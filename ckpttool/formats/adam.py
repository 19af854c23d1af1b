"""The hyperparameters and the kinds of state that all frameworks' optimizers share."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import ParameterState
from ckpttool.engine.fetch import number

FOLLOW_THE_STEP = ("step", "mu_product", "mu", "eta")
"""Scalars of Adam, NAdam and ASGD that depend on the number of updates alone, and so not on how a tensor is cut."""
FACTORED = ("exp_avg_sq_row", "exp_avg_sq_col", "RMS", "row_var", "col_var")
"""Adafactor's state that has not the weight's shape, in the words of transformers and of torch."""
BOOKKEEPING = frozenset(
    {"params", "param_names", "name", "step", "initial_lr", "max_lr", "min_lr", "moe", "foreach", "fused", "capturable"}
)
"""Entries of a parameter group that do not change what an update computes."""
NOT_BY_ELEMENT = "the optimizer's state is not one value for each element, as under bitsandbytes or Muon"
OWN_SCALARS = "the optimizer keeps scalars whose meaning is not known"
UNREAD_ENTRIES = "the optimizer's file has entries that are not known"


def group_remarks(groups: Iterable[Mapping[str, Any]]) -> list[Finding]:
    """A schedule-free optimizer moves the weights between two points as its mode changes, and evaluates at one."""
    if not any(group.get("train_mode") is True for group in groups):
        return []
    message = (
        "the schedule-free optimizer was saved in train mode, so the weights are not its average: the run resumes "
        "rightly, but an export is not the model that it evaluates. Call optimizer.eval() before saving"
    )
    return [Finding(Code.FORMAT_REMARK, message)]


def parameter_state(group: Mapping[str, Any], step: Any) -> ParameterState:
    """From a torch parameter group, and the step as a number or a tensor."""
    settings = {key: number(group[key]) for key in ("lr", "eps", "weight_decay") if key in group}
    if group.get("betas") is not None:
        settings["betas"] = tuple(map(number, group["betas"]))
    return ParameterState(None if step is None else int(number(step)), settings)

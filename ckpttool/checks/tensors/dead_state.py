"""Finds state that is whole, but that training has not reached. A healthy job can cause it, so this only warns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import TrainingState
from ckpttool.core.tensors import Role
from ckpttool.formats.common.trainer_files import counts_every_optimizer
from ckpttool.training.optimizers.registry import moment_of
from ckpttool.training.optimizers.state import is_switched_off

_STARTS_AT_ZERO = re.compile(r"lora_(B|embedding_A)\b")
_SKIPPED_AT_FIRST = 32
"""Under float16, each step is skipped until the loss scale has come down from its start, which is at most 2**32."""
_SKIPPED_LATER = 0.1
_MOST_OPTIMIZERS = 4


def zero_state(checkpoint: Checkpoint, all_zero: Mapping[str, bool]) -> Iterator[Finding]:
    """Reports zeros where training should have left values. `all_zero` has the key of each tensor that was scanned."""
    state, scanned = checkpoint.state, [tensor for key, tensor in checkpoint.tensors.items() if key in all_zero]
    for tensor in (tensor for tensor in scanned if all_zero[tensor.key] and state.step != 0):
        is_weight = tensor.is_parameter and not tensor.name.endswith("bias")  # stacked experts have 2-D biases
        is_matrix = is_weight and sum(size > 1 for size in tensor.shape) > 1
        if is_matrix and not _STARTS_AT_ZERO.search(tensor.name):
            yield Finding(Code.VALUE_ALL_ZERO, "a weight matrix is all zeros", None, (tensor.key,))
    if not (steps := _steps_trained(state)):
        return
    moments = sorted(filter(moment_of, {tensor.role for tensor in scanned}))
    used = [t for t in scanned if t.role in moments and not is_switched_off(state.parameters.get(t.name), t.role)]
    by_role = {role: [tensor.key for tensor in used if tensor.role == role] for role in moments}
    if dead := [role for role, keys in by_role.items() if keys and all(map(all_zero.get, keys))]:
        message = f"every {' and '.join(dead)} is zero at step {steps}, as in an optimizer that was made anew"
        yield Finding(Code.MOMENTS_ALL_ZERO, message, None, tuple(key for role in dead for key in by_role[role]))
    factors = [t.key for t in scanned if t.role in (Role.MODEL, Role.MASTER) and _STARTS_AT_ZERO.search(t.name)]
    warming_up = steps == 1 and state.scheduler is not None  # the first step may have had a rate of zero
    if factors and all(map(all_zero.get, factors)) and not warming_up:
        message = f"every lora_B is still zero at step {steps}, so the adapter changes nothing"
        yield Finding(Code.ADAPTER_UNTRAINED, message, None, tuple(factors))


def optimizer_behind(checkpoint: Checkpoint) -> Iterator[Finding]:
    """Reports too few updates for the step. Too many are no fault: PPO makes several in each step."""
    state, updates = checkpoint.state, checkpoint.state.updates
    if not updates or not state.step or any(finding.code is Code.STEP_UNEXPECTED for finding in checkpoint.findings):
        return  # a reader that knows how its framework counts has said it better
    skipped = _SKIPPED_AT_FIRST if state.loss_scale is not None else _SKIPPED_AT_FIRST // 2  # torch starts at 2**16
    optimizers = min(_MOST_OPTIMIZERS, -(-state.step // updates)) if counts_every_optimizer(checkpoint) else 1
    expected = (state.step - _skipped(state)) / optimizers
    if updates < expected * (1 - _SKIPPED_LATER) - skipped:
        message = f"the optimizer has counted {updates} updates at step {state.step}; a resume may have lost its state"
        yield Finding(Code.STEP_UNEXPECTED, message)


def _skipped(state: TrainingState) -> int:
    return skipped if isinstance(skipped := state.other.get("skipped_steps"), int) else 0


def _steps_trained(state: TrainingState) -> int:
    """Returns 0 unless some update surely had gradients. Frameworks create the moments by one update without any."""
    updates = state.updates or 0
    if state.step is None:
        return updates if updates > 1 else 0
    all_skipped = state.loss_scale is not None and updates <= 1 and state.step <= _SKIPPED_AT_FIRST
    return 0 if all_skipped or state.step <= _skipped(state) else state.step

"""Gives optimizer state to the parameters that never had a gradient, such as those of an unused vision tower."""

from __future__ import annotations

from dataclasses import replace

from ckpttool.core.arrays.lazy import zeros
from ckpttool.core.checkpoint import by_key
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, Tensor
from ckpttool.mapping.architecture import Model


def with_idle_state(model: Model) -> Model:
    """torch saves none for them, and both ZeRO and FSDP2 load state for every parameter."""
    saved = [tensor for tensor in model.tensors.values() if tensor.is_optimizer_state and tensor.role != Role.MASTER]
    stateful, dtypes = {tensor.name for tensor in saved}, {tensor.role: tensor.dtype for tensor in saved}
    if not (idle := [name for name, state in model.parameters.items() if name not in stateful and not state.step]):
        return model
    fresh = (Tensor(role, name, zeros(dtypes[role], model.weights[name].shape)) for name in idle for role in dtypes)
    step = max(state.step or 0 for state in model.parameters.values())
    parameters = {**model.parameters, **{name: replace(model.parameters[name], step=step) for name in idle}}
    notes = (*model.assumptions, f"{some_of(idle)} had no update, and get moments of zero at step {step}")
    return replace(model, tensors={**model.tensors, **by_key(fresh)}, parameters=parameters, assumptions=notes)

"""One model-parallel rank's optimizer, by parameter name, whichever wrapper saved it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool.containers.inert import Inert
from ckpttool.engine.fetch import fetch
from ckpttool.formats.deepspeed.job import Group, Wrapper
from ckpttool.formats.deepspeed.reading import entry, mismatch
from ckpttool.shards.arrays import Array
from ckpttool.shards.errors import UnsupportedError
from ckpttool.shards.tensors import Role, Tensor
from ckpttool.storage.files import File

STAGE0_SCALER_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")
_WRAPPER_KEYS = ("clip_grad", "overflow", "base_optimizer_state_step")
_MOMENTS = (Role.EXP_AVG, Role.EXP_AVG_SQ)


@dataclass
class OptimizerState:
    file: File
    wrapper: Wrapper
    stage: int | None = None
    groups: list[Group] = field(default_factory=list)
    tensors: list[Tensor] = field(default_factory=list)
    scalars: dict[str, Mapping[str, Any]] = field(default_factory=dict)
    scaling: Mapping[str, Any] = field(default_factory=dict)
    wrapper_state: Mapping[str, Any] = field(default_factory=dict)
    sub_groups: list[list[list[str]]] = field(default_factory=list)
    round_robin: bool | None = None
    """None if the order of the parameters does not show it."""
    has_gaps: bool = False

    @staticmethod
    def around(saved: Mapping[str, Any], wrapper: Wrapper, file: File) -> OptimizerState:
        """From the wrapper's own entries. The parameters are still to be added."""
        stage = saved.get("zero_stage")
        stage = stage.args[0] if isinstance(stage, Inert) and stage.args else stage
        return OptimizerState(
            file,
            wrapper,
            stage if isinstance(stage, int) else None,
            scaling=loss_scaling(saved),
            wrapper_state={key: saved[key] for key in _WRAPPER_KEYS if key in saved},
        )

    def add(self, name: str, arrays: Mapping[str, Array], scalars: Mapping[str, Any]) -> None:
        self.tensors += [Tensor(role, name, array) for role, array in arrays.items()]
        self.scalars[name] = scalars

    @property
    def masters(self) -> dict[str, Array | None]:
        """For every trained parameter."""
        stored = {tensor.name: tensor.array for tensor in self.tensors if tensor.role == Role.MASTER}
        return {name: stored.get(name) for name in self.scalars}


def loss_scaling(saved: Mapping[str, Any]) -> dict[str, Any]:
    """ZeRO pickles its scaler as an object, and stage 0 spreads the same attributes over its dict."""
    scaler = saved.get("loss_scaler")
    scaling = scaler.fields if isinstance(scaler, Inert) else {k: saved[k] for k in STAGE0_SCALER_KEYS if k in saved}
    return {**scaling, "dynamic": bool(saved.get("dynamic_loss_scale"))} if scaling else {}


def torch_groups(inner: Any, file: File) -> list[tuple[dict[str, Any], list[Mapping[str, Any]]]]:
    """A torch optimizer's state dict as each group's settings, and the state of each of its tensors."""
    states, groups = entry(inner, "state", dict, file), []
    for group in entry(inner, "param_groups", list, file):
        members = [states.get(index, {}) for index in entry(group, "params", list, file)]
        if not all(isinstance(state, Mapping) for state in members):
            raise mismatch("holds optimizer state that is no dict", file)
        if group.get("use_muon"):
            raise UnsupportedError(f"{file.path} was saved with Muon, whose state is not cut by element")
        groups.append(({key: value for key, value in group.items() if key != "params"}, members))
    return groups


def sort_state(
    state: Mapping[str, Any], sizes: Sequence[int], file: File, scalar_parameter: bool = False
) -> tuple[dict[str, Array], dict[str, Any]]:
    """A tensor's state as what has one element for each of its own (one of `sizes`), and the scalars."""
    arrays, scalars = {}, {}
    for key, value in state.items():
        if not isinstance(value, Array):
            scalars[key] = value
        elif key == "step" or not (value.shape or scalar_parameter):
            scalars[key] = fetch(value)
        elif value.size in sizes:
            arrays[key] = value
        elif key in _MOMENTS:
            raise mismatch(f"has {value.size} elements of {key} where its parameters need {sizes[0]}", file)
        else:
            raise UnsupportedError(f"{file.path}: the optimizer state {key!r} is not one value for each element")
    return arrays, scalars


def step_of(scalars: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Apex's optimizers count in the group. DeepSpeed's FusedAdam has that entry too, but leaves it at 0."""
    step = scalars.get("step", settings.get("step"))
    return step.item() if hasattr(step, "item") else step

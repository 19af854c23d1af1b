"""Describes one model-parallel rank's optimizer, by parameter name, whichever wrapper saved it."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import starmap
from math import prod
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import flatten, reshape
from ckpttool.core.arrays.views import narrow
from ckpttool.core.state import Part
from ckpttool.core.tensors import Role, Tensor
from ckpttool.engine.fetch import fetch
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT, UNREAD_ENTRIES, Unknown, other_entries
from ckpttool.formats.common.reading import mismatch
from ckpttool.formats.deepspeed.layout.job import Group, Wrapper
from ckpttool.formats.deepspeed.read.context import comparable, entry
from ckpttool.storage.files import File
from ckpttool.training.optimizers.builtin import FOLLOW_THE_STEP
from ckpttool.training.optimizers.low_bit import decoded
from ckpttool.training.optimizers.registry import must_fit_weight

STAGE0_SCALER_KEYS = ("cur_scale", "cur_iter", "last_overflow_iter", "scale_factor", "scale_window", "cur_hysteresis")
_WRAPPER_KEYS = ("clip_grad", "overflow", "base_optimizer_state_step")
_INNER_KEYS = ("optimizer_state_dict", "base_optimizer_state")
_READ_KEYS = (
    *("state", "param_groups", *_INNER_KEYS),
    *("fp32_flat_groups", "single_partition_of_fp32_groups", "fp32_groups_flat", "fp32_groups"),
    *("loss_scaler", "param_slice_mappings", *STAGE0_SCALER_KEYS, *_WRAPPER_KEYS),
)


@dataclass(frozen=True)
class StoredState:
    """This is what one file holds for one of the optimizer's tensors, which may be a flat one."""

    file: File
    label: object
    settings: Mapping[str, Any]
    state: Mapping[str, Any]

    def is_by_element(self, sizes: Sequence[int]) -> bool:
        """Says whether each tensor is a scalar, or has one of `sizes`. A moment of another size is damage instead."""

        def fits(key: str, value: Any) -> bool:
            if not isinstance(value, Array):
                return not holds_tensors(value)
            is_required = key == "step" or (key != Role.MASTER and must_fit_weight(key))
            return not value.shape or value.size in sizes or is_required

        return all(starmap(fits, self.state.items()))

    def as_unknown(self, entries: Mapping[str, Any], reason: str) -> list[Unknown]:
        return [of_file(self.file, f"{self.label}.{key}", value, reason) for key, value in entries.items()]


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
    unknown: list[Unknown] = field(default_factory=list)

    @staticmethod
    def around(saved: Mapping[str, Any], wrapper: Wrapper, file: File) -> OptimizerState:
        """From the wrapper's own entries. The parameters are still to be added."""
        stage = saved.get("zero_stage")
        stage = stage.args[0] if isinstance(stage, Inert) and stage.args else stage
        stage, own = stage if isinstance(stage, int) else None, {k: saved[k] for k in _WRAPPER_KEYS if k in saved}
        return OptimizerState(file, wrapper, stage, scaling=loss_scaling(saved), wrapper_state=own)

    def add(self, name: str, arrays: Mapping[str, Array], scalars: Mapping[str, Any]) -> None:
        self.tensors += [Tensor(role, name, array) for role, array in arrays.items()]
        self.scalars[name] = scalars

    def add_flat(
        self, table: Mapping[str, Shape], starts: Iterable[int], flats: Mapping[str, Array], scalars: Mapping[str, Any]
    ) -> None:
        for (name, shape), start in zip(table.items(), starts, strict=False):
            parts = {role: reshape(narrow(flat, 0, start, start + prod(shape)), shape) for role, flat in flats.items()}
            self.add(name, parts, scalars)

    def understood(
        self, stored: StoredState, sizes: Sequence[int], by_element: bool, scalar_parameter: bool = False
    ) -> tuple[dict[str, Array], dict[str, Any]]:
        """Returns flat tensors and scalars. Unless `by_element`, all but the master and the step is set aside."""
        arrays, scalars = {}, {}
        for key, value in stored.state.items():
            if not by_element and key not in (Role.MASTER, "step"):
                self.unknown += stored.as_unknown({key: value}, NOT_BY_ELEMENT)
            elif not isinstance(value, Array):
                scalars[key] = value
            elif key == "step" or not (value.shape or (scalar_parameter and key not in FOLLOW_THE_STEP)):
                scalars[key] = fetch(value)
            elif value.size in sizes:
                arrays[key] = flatten(value)
            else:
                raise mismatch(f"has {value.size} elements of {key} where its parameters need {sizes[0]}", stored.file)
        return arrays, scalars

    @property
    def adam_steps(self) -> list[Any]:
        steps = {step_of(self.scalars[name], group.settings) for group in self.groups for name in group.names}
        return sorted(comparable(step) for step in steps if step is not None)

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
        groups.append((other_entries(group, ["params"]), list(map(decoded, members))))
    return groups


def of_file(file: File, path: object, value: Any, reason: str) -> Unknown:
    """Optimizer state under the name of its file, which tells the rank."""
    return Unknown(f"{file.name.removesuffix('.pt')}.{path}", value, reason, Part.OPTIMIZER)


def unread_entries(saved: Mapping[str, Any], file: File) -> Iterator[Unknown]:
    """Whatever a wrapper's dict, or the torch optimizer's in it, holds besides the entries that are read."""
    others = other_entries(saved, _READ_KEYS)
    for inner in (saved, *map(saved.get, _INNER_KEYS)):
        if isinstance(inner, Mapping) and "param_groups" in inner:
            held = {index for group in inner["param_groups"] for index in group["params"]}
            others |= other_entries(inner, _READ_KEYS)
            others |= {f"state.{index}": state for index, state in other_entries(inner.get("state"), held).items()}
    for key, value in others.items():
        if holds_tensors(value):
            yield of_file(file, key, value, UNREAD_ENTRIES)


def step_of(scalars: Mapping[str, Any], settings: Mapping[str, Any]) -> Any:
    """Apex's optimizers count in the group. DeepSpeed's FusedAdam has that entry too, but leaves it at 0."""
    step = scalars.get("step", settings.get("step"))
    return step.item() if hasattr(step, "item") else step

"""Collects the optimizers' tensors under the names of their weights, and notes the fields that are not understood."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Any

from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import ParameterState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT, OWN_SCALARS
from ckpttool.formats.state_dict.flatten import KeyPath, joined
from ckpttool.formats.state_dict.optimizer import NAMELESS, Optimizer
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.optimizers.factors import fits_weight
from ckpttool.training.optimizers.low_bit import NESTED, decoded
from ckpttool.training.optimizers.registry import slot_named
from ckpttool.training.optimizers.state import hyperparameter_names, parameter_state

_MASTER_FIELDS = ("master_param", "master_weight", "fp32_param")
_SAME_NAMES = "a second optimizer holds the same parameters as the first"


class Moments:
    def __init__(
        self, leaves: Mapping[KeyPath, Any], replicas: Mapping[KeyPath, tuple[Tile, ...]], weights: Mapping[str, Array]
    ) -> None:
        self._leaves, self._replicas, self._weights = leaves, replicas, weights
        self._by_bare_name = {unwrapped(name): name for name in weights}
        self._nameless: set[str] = set()
        self._members: set[str] = set()
        self._count = 0
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[KeyPath, str] = {}
        self.owners: dict[KeyPath, str] = {}
        self.understood: set[KeyPath] = set()
        self.unknown: dict[KeyPath, str] = {}
        """The reason, for each leaf of an optimizer that has no role."""
        self.parameters: dict[str, ParameterState] = {}
        self.stateful: set[str] = set()
        """The parameters that have state, or that need none."""
        self.step_counters: dict[str, Array] = {}
        self.other: dict[str, Any] = {}
        self.assumptions: list[str] = []

    def add(self, optimizer: Optimizer, by_position: Mapping[str, str]) -> None:
        """The numbers and groups of a later optimizer come after its place in the state dict, to keep them apart."""
        prefix = f"{joined(optimizer.container)}." if self._count else ""
        self._count += 1
        groups = dict(optimizer.members())
        names = {stored: self._name(stored, by_position, prefix) for stored in groups | optimizer.state}
        self._members.update(map(names.__getitem__, groups or names))
        if any(names[stored] in self.stateful for stored in optimizer.state):
            self.unknown |= dict.fromkeys(optimizer.state_paths, _SAME_NAMES)
            return
        keys = hyperparameter_names({field for own in optimizer.state.values() for field in own} - {*_MASTER_FIELDS})
        self.understood |= optimizer.paths - optimizer.state_paths
        numbers = {id(group): at for at, group in enumerate(optimizer.groups.values())}
        for stored, name in names.items():
            fields = optimizer.state.get(stored, {})
            step = self._leaves[fields["step"]] if "step" in fields else groups.get(stored, {}).get("step")
            if fields or name not in self.stateful:
                group, values = groups.get(stored, {}), {field: self._leaves[path] for field, path in fields.items()}
                state = parameter_state(group, step, keys, values)
                self.parameters[name] = replace(state, group=numbers.get(id(group)))
                self.stateful.update([name] * state.keeps_nothing)
            if isinstance(step, Array):
                self.step_counters[name] = step
            self._add_fields(name, fields)
        taken = ("params", "param_names", *keys)
        for label, group in optimizer.groups.items():
            own = f"param_groups.{prefix if label.isdecimal() else ''}{label}"
            self.other |= {f"{own}.{key}": value for key, value in group.items() if key not in taken}
        if self._weights and self._nameless & {names[stored] for stored in optimizer.state}:
            self.assumptions.append(NAMELESS)

    def _name(self, stored: str, by_position: Mapping[str, str], prefix: str) -> str:
        name = by_position.get(stored, stored)
        if name in self._weights:
            return name
        if name.isdecimal():
            self._nameless.add(prefix + name)
            return prefix + name
        return self._by_bare_name.get(unwrapped(name), name)

    def _add_fields(self, name: str, fields: Mapping[str, KeyPath]) -> None:
        fields, values = self._decoded(name, fields)
        arrays = {field: value for field, value in values.items() if isinstance(value, Array)}
        like = self._weights.get(name) or max(arrays.values(), key=lambda array: array.size, default=None)
        roles = {field for field, array in arrays.items() if _is_role(field) and _fits(field, array, like)}
        # Codes mean nothing without their scales, nor a projected moment without its projection.
        is_foreign = any(holds_tensors(values[f]) and _shape(values[f]) != () for f in values.keys() - roles)
        for field, path in fields.items():
            self.stateful.add(name)
            self.owners[path] = name
            if field == "step" or field in self.parameters[name].scalars:
                self.understood.add(path)
            elif field in roles and (field in _MASTER_FIELDS or not is_foreign):
                role = Role.MASTER if field in _MASTER_FIELDS else field
                tensor = Tensor(role, name, arrays[field], replicas=self._replicas.get(path, ()))
                self.tensors[tensor.key] = tensor
                if arrays[field] is self._leaves[path]:
                    self.keys[path] = tensor.key
            elif values[field] is not None:
                self.unknown[path] = NOT_BY_ELEMENT if is_foreign else OWN_SCALARS

    def _decoded(self, name: str, fields: Mapping[str, KeyPath]) -> tuple[Mapping[str, KeyPath], Mapping[str, Any]]:
        """Returns the fields' paths and values. No key stands for decoded values, so a reshard copies the codes."""
        bare = {field.removeprefix(f"{NESTED}."): path for field, path in fields.items()}
        bare = bare if len(bare) == len(fields) else dict(fields)
        stored = {field: self._leaves[path] for field, path in bare.items() if field != "step"}
        values = decoded(stored)
        coded = {bare[field]: name for field, value in stored.items() if values.get(field) is not value}
        self.owners |= coded
        self.understood |= coded.keys()
        return {field: path for field, path in bare.items() if field in values or field == "step"}, values

    def kind_of(self, name: str) -> Kind:
        return Kind.TRAINED if name in self.stateful else Kind.FROZEN if name in self.parameters else Kind.UNKNOWN

    def faults(self) -> Iterator[Finding]:
        # Under a name that no group lists, an optimizer may keep state of its own, as Emo does its average loss.
        of_weights = self._members | {tensor.name for tensor in self.tensors.values() if slot_named(tensor.role)}
        orphans = (set(self.owners.values()) & of_weights) - self._weights.keys() - self._nameless
        if orphans and self.stateful & self._weights.keys():
            message = "the optimizer has state for a weight that is not in the model"
            yield Finding(Code.FORMAT_REMARK, message, None, tuple(sorted(tensor_key(Role.MODEL, n) for n in orphans)))


def _is_role(field: str) -> bool:
    return field.isidentifier() and field not in (Role.MODEL, Role.EXTRA)


def _fits(field: str, array: Array, like: Array | None) -> bool:
    if field in _MASTER_FIELDS or (like is not None and fits_weight(field, array.shape, like.shape)):
        return True
    return bool((slot := slot_named(field)) and not slot.loose)


def _shape(value: Any) -> Any:
    return value.shape if isinstance(value, Array) else None

"""Give each leaf of a state dict its role. A tensor that is not understood goes under `extra/`, so none is lost."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.containers.plain import plain
from ckpttool.families.wrappers import unwrapped
from ckpttool.formats.adam import parameter_state
from ckpttool.formats.adapter import ReadOptions
from ckpttool.formats.state_dict.flatten import KeyPath, Renamed, joined
from ckpttool.formats.state_dict.optimizer import (
    IN_MODULE_ORDER,
    NAMELESS,
    Optimizer,
    find_optimizers,
    names_by_position,
)
from ckpttool.formats.state_dict.remainder import is_training_state, training_state
from ckpttool.formats.state_dict.ties import with_shared_storage_tied, with_stored_head_tied
from ckpttool.shards.arrays import Array
from ckpttool.shards.checkpoint import by_key
from ckpttool.shards.findings import Code, Finding, some_of
from ckpttool.shards.state import ParameterState, TrainingState
from ckpttool.shards.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.shards.tiling import Tile

_MODEL_CONTAINER = re.compile(r"model|module|state_dict|model_state(_dict)?|net|weights")
_COPY_OF_MODEL = re.compile(r"(^|_)(ema|swa|shadow|averaged?|teacher|ref|reference|target)(_|$)", re.IGNORECASE)
_PARAMETER = re.compile(r"(^|\.)weight$")
_MASTER_FIELDS = ("master_param", "master_weight", "fp32_param")


@dataclass(frozen=True)
class Meaning:
    tensors: dict[str, Tensor]
    keys: Mapping[KeyPath, str]
    """The key of the tensor at each path."""
    owners: Mapping[KeyPath, str]
    """The parameter that each leaf of an optimizer's state belongs to."""
    state: TrainingState
    step_counters: Mapping[str, Array]
    findings: tuple[Finding, ...]
    assumptions: tuple[str, ...]
    unresolved: bool


def interpret(
    leaves: Mapping[KeyPath, Any],
    options: ReadOptions,
    replicas: Mapping[KeyPath, tuple[Tile, ...]] | None = None,
    in_module_order: bool = False,
) -> Meaning:
    replicas = replicas or {}
    optimizers = find_optimizers(leaves)
    of_optimizers = {path for optimizer in optimizers for path in optimizer.paths}
    arrays = {path: v for path, v in leaves.items() if isinstance(v, Array) and path not in of_optimizers}
    # State under numbers says nothing about which is the model: any list of tensors has those names.
    optimized = {unwrapped(name) for optimizer in optimizers for name in optimizer.state if not name.isdecimal()}
    weight_paths = _weight_paths(arrays, optimized)
    weights = [Tensor(Role.MODEL, name, arrays[p], replicas=replicas.get(p, ())) for name, p in weight_paths.items()]
    owned = {weight.name: weight.array for weight in with_shared_storage_tied(weights) if not weight.alias_of}

    moments = _Moments(leaves, replicas, weight_paths)
    for optimizer in optimizers:
        names = names_by_position(optimizer, leaves, {}, options.param_order)
        if not names and in_module_order and (names := names_by_position(optimizer, leaves, owned, None)):
            moments.assumptions.append(IN_MODULE_ORDER)
        moments.add(optimizer, names)
    rank = {name: index for index, name in enumerate(() if in_module_order else moments.parameters)}
    weights = [replace(weight, kind=moments.kind_of(weight.name)) for weight in weights]
    weights.sort(key=lambda weight: rank.get(weight.name, len(rank)))
    tied = with_stored_head_tied(with_shared_storage_tied(weights), moments.stateful, moments.tensors, options.resolve)

    keys = {path: tensor_key(Role.MODEL, name) for name, path in weight_paths.items()} | moments.keys
    rest = {path: value for path, value in leaves.items() if path not in keys and path not in moments.understood}
    extras = {
        path: Tensor(Role.EXTRA, joined(path), value, replicas=replicas.get(path, ()))
        for path, value in rest.items()
        if isinstance(value, Array) and not is_training_state(path, value)
    }
    state = training_state({path: value for path, value in rest.items() if path not in extras})
    set_aside = (*_other_models(weight_paths, extras), *_inside_objects(state.other), *_renamed(leaves))
    return Meaning(
        by_key([*tied.weights, *moments.tensors.values(), *extras.values()]),
        keys | {path: tensor.key for path, tensor in extras.items()},
        moments.owners,
        replace(state, parameters=moments.parameters, other={**state.other, **moments.other}),
        moments.step_counters,
        (*tied.findings, *moments.faults()),
        (*set_aside, *moments.assumptions, *([tied.assumed] if tied.assumed else [])),
        unresolved=tied.assumed is not None,
    )


def _weight_paths(arrays: Mapping[KeyPath, Array], optimized: Collection[str]) -> dict[str, KeyPath]:
    """The model's container is the one with the optimizer's names; failing that, the one with a usual name."""
    votes = Counter(path[:i] for path in arrays for i in range(len(path)) if unwrapped(joined(path[i:])) in optimized)
    containers = Counter(path[:-1] for path, array in arrays.items() if not is_training_state(path, array))
    usual = [p[: i + 1] for p in containers for i, part in enumerate(p) if _MODEL_CONTAINER.fullmatch(str(part))]
    if not all(map(_is_copy, containers)):
        usual = [path for path in usual if not _is_copy(path)]
    dotted = {path[:-1] for path in arrays if "." in str(path[-1])} & containers.keys()
    if dotted and () not in dotted:
        del containers[()]  # a loss or a metric that lies beside a state dict
    if votes:
        container = max(votes, key=lambda path: (votes[path], not _is_copy(path), path in usual, len(path)))
    elif usual:
        container = min(usual, key=len)
    elif () in containers or len(containers) == 1:
        container = min(containers, key=len)
    else:  # several models side by side, as a generator and a discriminator: the containers are part of the names
        return {joined(path): path for path in arrays if path[:-1] in containers}
    if not container:
        return {joined(p): p for p, array in arrays.items() if len(p) == 1 and not is_training_state(p, array)}
    return {joined(path[len(container) :]): path for path in arrays if path[: len(container)] == container}


def _is_copy(container: KeyPath) -> bool:
    return any(_COPY_OF_MODEL.search(str(part)) for part in container)


def _other_models(weights: Mapping[str, KeyPath], extras: Mapping[KeyPath, Tensor]) -> Iterator[str]:
    """Only one state dict can be the model, and the choice decides what is judged and exported."""
    others = dict.fromkeys(joined(path[:-1]) for path in extras if _PARAMETER.search(str(path[-1])) and path[:-1])
    if others and weights:
        own = joined(min(weights.values(), key=len)[:-1]) or "the top level"
        fate = "in which NaN is only a warning, and which an export of the weights leaves out"
        yield f"the model is under {own}; the weights under {some_of(list(others))} are extras, {fate}"


def _renamed(paths: Iterable[KeyPath]) -> Iterator[str]:
    if names := [joined(path) for path in paths if path and isinstance(path[-1], Renamed)]:
        yield f"entries of the state dict would have the same name, so the later ones are {some_of(names)}"


def _inside_objects(values: Mapping[str, Any]) -> Iterator[str]:
    """A pickled module, a sparse tensor or a tuple is not opened."""

    def holds_tensors(value: Any) -> bool:
        found: list[Array] = []
        plain(value, found.append)
        return bool(found) and not isinstance(value, Array)

    if holders := [key for key, value in values.items() if holds_tensors(value)]:
        yield f"the tensors inside {some_of(holders)} are no weights; only a reshard keeps them"


class _Moments:
    """Collects the optimizers' tensors under the names of their weights."""

    def __init__(
        self, leaves: Mapping[KeyPath, Any], replicas: Mapping[KeyPath, tuple[Tile, ...]], weights: Collection[str]
    ) -> None:
        self._leaves, self._replicas, self._weights = leaves, replicas, weights
        self._by_bare_name = {unwrapped(name): name for name in weights}
        self.tensors: dict[str, Tensor] = {}
        self.keys: dict[KeyPath, str] = {}
        self.owners: dict[KeyPath, str] = {}
        self.understood: set[KeyPath] = set()
        self.parameters: dict[str, ParameterState] = {}
        self.stateful: set[str] = set()
        self.step_counters: dict[str, Array] = {}
        self.other: dict[str, Any] = {}
        self.assumptions: list[str] = []

    def add(self, optimizer: Optimizer, by_position: Mapping[str, str]) -> None:
        def weight_name(stored: str) -> str:
            name = by_position.get(stored, stored)
            return name if name in self._weights else self._by_bare_name.get(unwrapped(name), name)

        groups = dict(optimizer.members())
        if any(weight_name(stored) in self.stateful for stored in optimizer.state):
            return  # a second optimizer over the same names: its tensors stay extras
        self.understood |= optimizer.paths - {p for fields in optimizer.state.values() for p in fields.values()}
        for stored in groups | optimizer.state:
            name, fields = weight_name(stored), optimizer.state.get(stored, {})
            step = self._leaves[fields["step"]] if "step" in fields else groups.get(stored, {}).get("step")
            self.parameters[name] = parameter_state(groups.get(stored, {}), step)
            if isinstance(step, Array):
                self.step_counters[name] = step
            for field, path in fields.items():
                self._add_field(name, field, path)
        for label, group in optimizer.groups.items():
            known = ("params", "param_names", "lr", "betas", "eps", "weight_decay")
            self.other |= {f"param_groups.{label}.{k}": value for k, value in group.items() if k not in known}
        if self._weights and any(weight_name(stored).isdecimal() for stored in optimizer.state):
            self.assumptions.append(NAMELESS)

    def _add_field(self, name: str, field: str, path: KeyPath) -> None:
        self.stateful.add(name)
        self.owners[path] = name
        role = Role.MASTER if field in _MASTER_FIELDS else field
        if field == "step":
            self.understood.add(path)
        elif (
            isinstance(array := self._leaves[path], Array)
            and role.isidentifier()
            and role not in (Role.MODEL, Role.EXTRA)
        ):
            tensor = Tensor(role, name, array, replicas=self._replicas.get(path, ()))
            self.tensors[tensor.key], self.keys[path] = tensor, tensor.key

    def kind_of(self, name: str) -> Kind:
        return Kind.TRAINED if name in self.stateful else Kind.FROZEN if name in self.parameters else Kind.UNKNOWN

    def faults(self) -> Iterator[Finding]:
        if self.stateful & set(self._weights):
            orphans = [tensor_key(Role.MODEL, name) for name in self.stateful if name not in self._weights]
            if orphans := sorted(key for key in orphans if not key.partition("/")[2].isdecimal()):
                message = "the optimizer has state for a weight that is not in the model"
                yield Finding(Code.FORMAT_REMARK, message, None, tuple(orphans))

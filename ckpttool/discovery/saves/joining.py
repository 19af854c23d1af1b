"""Joins each model of a save with its optimizer, its scheduler and the state that the trainer keeps beside them."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import prod

from ckpttool.core.arrays.tiling import Tile
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.findings import Code, Finding
from ckpttool.core.state import Part, Topology, TrainingState
from ckpttool.core.tensors import Kind, Role, Tensor, tensor_key
from ckpttool.discovery.saves import optimizer_names
from ckpttool.discovery.saves.components import Component
from ckpttool.formats.state_dict.optimizer import NAMELESS
from ckpttool.mapping.lora import belongs_to_lora

_BEYOND_THE_MODELS = 1.05
"""A job may train a few parameters outside its models, such as a loss's temperature."""
_SECOND_COPY = "pytorch_model_fsdp.bin"
"""What accelerate resumes from under FSDP's full state dict. The Trainer saves the same weights for transformers."""


@dataclass(frozen=True, eq=False)
class JoinedModel:
    """This is a model with all that is needed to go on training it. A component that fits no model stands alone."""

    head: Component
    components: Sequence[Component]
    """With the head, and with those that it shares with other models."""
    checkpoint: Checkpoint

    @property
    def name(self) -> str:
        return self.head.name


def join(components: Sequence[Component]) -> list[JoinedModel]:
    """Joins `components`, which have the main model first. That one takes the files of what the models share."""
    readable = {component: component.checkpoint for component in components if component.checkpoint}
    joined: dict[Component, JoinedModel] = {}
    for component, own in readable.items():
        if Part.WEIGHTS in own.parts or component.is_root:
            first = next(iter(joined.values()), None)
            if not first or component.name != _SECOND_COPY:
                joined[component] = JoinedModel(component, [component], own)
            elif both := _with_copy(first.checkpoint, own):
                joined[first.head] = JoinedModel(first.head, [*first.components, component], both)
            else:  # `save_pretrained` has renamed or split some weights. The job's are the copy's, and those an export.
                files = [*first.checkpoint.files, *own.files]
                trained = replace(first.checkpoint, tensors=own.tensors, files=files, containers=own.containers)
                joined[first.head] = JoinedModel(first.head, [*first.components, component], trained)
                joined[component] = JoinedModel(component, first.components, first.checkpoint)
    placed = {component for model in joined.values() for component in model.components}
    rest = [component for component in readable if component not in placed]
    for component in sorted(rest, key=lambda component: Part.OPTIMIZER not in component.parts):
        own = readable[component]
        owners = _owners(component, own, list(joined.values()))
        for model in owners:
            whole = _with(model.checkpoint, own, component.name, takes_files=model is owners[0])
            joined[model.head] = JoinedModel(model.head, [*model.components, component], whole)
        if not owners:
            joined[component] = JoinedModel(component, [component], own)
    return [replace(model, checkpoint=_with_base_frozen(model.checkpoint)) for model in joined.values()]


def _with_base_frozen(model: Checkpoint) -> Checkpoint:
    """`SGD(model.parameters())` lists the base of an adapter too, and has no state to show that it is frozen."""
    stateless = (name for name, state in model.state.parameters.items() if state.keeps_nothing)
    base = {name for name in stateless if not belongs_to_lora(name) and ".modules_to_save." not in name}
    if model.role(Role.MASTER) or not any(name.endswith(".base_layer.weight") for name in base):
        return model
    weights = model.role(Role.MODEL).values()
    frozen = by_key(replace(weight, kind=Kind.FROZEN) for weight in weights if (weight.alias_of or weight.name) in base)
    notes = (*model.assumptions, "the optimizer lists the adapter's base model too, which is taken to be frozen")
    return replace(model, tensors={**model.tensors, **frozen}, assumptions=notes)


def orphans(components: Sequence[Component]) -> Iterator[Finding]:
    """Reports optimizers that fit no model of the save, or that hold more than all its models have.

    Shapes alone do not tell more, since transformers saves experts apart and trains them fused.
    """
    readable = [component.checkpoint for component in components if component.checkpoint]
    models = [own for own in readable if Part.WEIGHTS in own.parts]
    room = _BEYOND_THE_MODELS * sum(model.parameter_count for model in models)
    for own in (own for own in readable if Part.WEIGHTS not in own.parts and len(readable) == len(components)):
        held = sum(map(prod, optimizer_names.state_shapes(own).values()))
        room -= held
        if held and models and (room < 0 or not any(optimizer_names.fit(own, model) for model in models)):
            message = "has state for parameters that the save has no weights for; a model's file may be missing"
            yield Finding(Code.FORMAT_REMARK, message, own.files[0].path)


def _owners(component: Component, own: Checkpoint, models: Sequence[JoinedModel]) -> list[JoinedModel]:
    """Returns a component's models: one for an optimizer or a scheduler, and all in its folder for other state."""
    near = _nearest(component.scope, models)
    if Part.OPTIMIZER in own.parts:
        weighted = [model for model in near if Part.WEIGHTS in model.head.parts]
        fits = {model: optimizer_names.fit(own, model.checkpoint) for model in weighted}
        ranked = sorted(weighted, key=lambda model: (-fits[model], _index(model.name) != _index(component.name)))
        return [model for model in ranked[:1] if fits[model] or len(ranked) == 1 or not own.state.parameters]
    if own.parts == {Part.SCHEDULER}:
        free = [model for model in near if Part.SCHEDULER not in model.checkpoint.parts]
        return sorted(free or near, key=lambda model: _index(component.name) not in _optimizer_indices(model))[:1]
    return near


def _nearest(scope: str, models: Sequence[JoinedModel]) -> list[JoinedModel]:
    """Returns the models in the folder `scope`, or else in the closest folder above it that has any."""
    found = [model for model in models if not scope or (not model.head.is_root and f"{model.name}/".startswith(scope))]
    return found if found or not scope else _nearest(posixpath.join(posixpath.dirname(scope[:-1]), ""), models)


def _index(name: str) -> int:
    """Returns the number that accelerate gives its further models, optimizers and schedulers: `optimizer_1.bin`."""
    match = re.search(r"_(\d{1,4})(\.\w+)?$", name)
    return int(match[1]) if match else 0


def _optimizer_indices(model: JoinedModel) -> set[int]:
    return {_index(component.name) for component in model.components if Part.OPTIMIZER in component.parts}


def _with_copy(model: Checkpoint, copy: Checkpoint) -> Checkpoint | None:
    """Adds a copy's tensors to the model as replicas. Returns None unless each of them is one of the model's."""
    tensors = dict(model.tensors)
    for key, twin in copy.tensors.items():
        if (weight := model.tensors.get(key)) is None or (weight.dtype, weight.shape) != (twin.dtype, twin.shape):
            return None
        if twin.is_stored:
            owner = tensors[tensor_key(Role.MODEL, weight.alias_of or weight.name)]
            tensors[owner.key] = replace(owner, replicas=(*owner.replicas, Tile(twin.array.box.start, twin.array)))
    files, containers = [*model.files, *copy.files], [*model.containers, *copy.containers]
    return replace(model, tensors=tensors, files=files, containers=containers)


def _with(model: Checkpoint, other: Checkpoint, name: str, takes_files: bool) -> Checkpoint:
    remarks = []
    if None not in (model.state.step, other.state.step) and model.state.step != other.state.step:
        message = f"is at step {other.state.step}, and the rest of the save at {model.state.step}"
        remarks.append(Finding(Code.STEP_UNEXPECTED, message, other.files[0].path))
    if not takes_files:
        return replace(model, state=_merged(model.state, other.state, name))
    names, assumptions = _names(other, model, name)
    renamed = {key: _renamed(tensor, names, model, name) for key, tensor in other.tensors.items()}
    parameters = {names.get(stored, stored): state for stored, state in other.state.parameters.items()}
    kinds = {name: Kind.TRAINED if state.keeps_nothing else Kind.FROZEN for name, state in parameters.items()}
    kinds |= {t.name: Kind.TRAINED for t in renamed.values()}
    classed = (replace(t, kind=kinds.get(t.alias_of or t.name, t.kind)) for t in model.role(Role.MODEL).values())
    opaque = (replace(state, keys=tuple(renamed[key].key for key in state.keys)) for state in other.opaque)
    return replace(
        model.with_files_of(replace(other, findings=(*other.findings, *remarks))),
        tensors=by_key([*{**model.tensors, **by_key(classed)}.values(), *renamed.values()]),
        state=_merged(model.state, replace(other.state, parameters=parameters), name),
        topology=other.topology if model.topology == Topology() else model.topology,
        assumptions=tuple(dict.fromkeys((*model.assumptions, *other.assumptions, *assumptions))),
        unresolved=model.unresolved or other.unresolved,
        opaque=(*model.opaque, *opaque),
    )


def _names(optimizer: Checkpoint, model: Checkpoint, component: str) -> tuple[Mapping[str, str], list[str]]:
    """Returns the joined name of each of the optimizer's parameters, and what that assumes."""
    stored = optimizer.state.parameters
    if named := optimizer_names.by_position(optimizer, model):
        assumptions = [optimizer_names.IN_MODULE_ORDER]
    else:
        named = optimizer_names.by_name(optimizer, model)
        assumptions = [NAMELESS] * any(name.isdecimal() for name in stored)
    if any(named.get(name, name) in model.state.parameters for name in stored):  # the model's second optimizer
        return {name: f"{component}.{name}" for name in stored}, []
    return named, assumptions


def _renamed(tensor: Tensor, names: Mapping[str, str], model: Checkpoint, component: str) -> Tensor:
    if tensor.is_optimizer_state:
        tensor = replace(tensor, name=names.get(tensor.name, tensor.name))
    return replace(tensor, name=f"{component}.{tensor.name}") if tensor.key in model.tensors else tensor


def _merged(own: TrainingState, other: TrainingState, name: str) -> TrainingState:
    """Merges two states, and prefers the model's own. A second scheduler or generator is kept beside the first."""
    doubled = {f"{name} {part}": getattr(other, part) for part in ("scheduler", "rng") if getattr(own, part)}
    return replace(
        own,
        step=other.step if own.step is None else own.step,
        parameters={**own.parameters, **other.parameters},
        scheduler=own.scheduler or other.scheduler,
        loss_scale=own.loss_scale or other.loss_scale,
        consumed_samples=other.consumed_samples if own.consumed_samples is None else own.consumed_samples,
        rng=own.rng or other.rng,
        per_rank={**own.per_rank, **other.per_rank},
        has_dataloader=own.has_dataloader or other.has_dataloader,
        other={**other.other, **{key: value for key, value in doubled.items() if value}, **own.other},
        as_saved={**other.loose, **own.loose},
    )

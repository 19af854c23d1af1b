"""Describes how a target job nests its state dict: as in a checkpoint that it saved, or in the usual way."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError
from ckpttool.core.tensors import Role
from ckpttool.formats.dcp.read.reader import Native
from ckpttool.formats.state_dict.flatten import KeyPath, joined, opened
from ckpttool.formats.state_dict.optimizer import find_optimizers
from ckpttool.formats.state_dict.remainder import is_scheduler, scheduler_depth
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.optimizers.state import in_tensors
from ckpttool.training.revision import STEP_NAMES


@dataclass(frozen=True)
class Template:
    model: KeyPath = ("model",)
    optimizer: KeyPath = ("optimizer",)
    scheduler: KeyPath = ("scheduler",)
    step: KeyPath = ("step",)
    flat_optimizer: bool = False
    group_fields: Mapping[str, Any] | None = None
    groups: Sequence[Sequence[str]] | None = None
    scheduler_fields: Mapping[str, Any] | None = None
    accelerate: bool = False
    optimizer_names: Mapping[str, str] = field(default_factory=dict)
    """By the weight's name. `get_optimizer_state_dict` leaves out wrappers that the model's own state dict has."""
    has_plain_steps: bool = False
    """The optimizer keeps each parameter's step as a number, and `dcp.load` takes no tensor for that."""


TORCHTITAN = Template(model=(), scheduler=("lr_scheduler",), step=("train_state", "step"), flat_optimizer=True)


def template_of(like: Checkpoint, usual: Template) -> Template:
    native: Native = like.native
    if like.dialect == "lightning":
        raise UnsupportedError("a Lightning folder cannot be made from another format: its loop state is its own")
    weight = next((key for key in native.keys if key.weight is not None), None)
    values = opened({key.path: key.content for key in native.keys if not key.is_tensor})
    steps = [key.path for key in native.keys if key.path[-1] in STEP_NAMES and key.parameter is None]
    template = replace(
        usual,
        model=weight.path[:-1] if weight else usual.model,
        step=min(steps, key=len, default=usual.step),
        scheduler_fields=like.state.scheduler,
        accelerate=like.dialect == "accelerate",
    )
    if scheduler := next((path for path in values if is_scheduler(path)), None):
        template = replace(template, scheduler=scheduler[: scheduler_depth(scheduler)])
    for optimizer in find_optimizers(values)[:1]:
        path, groups = min(optimizer.paths, key=joined), list(optimizer.groups.values())
        depth = next(i for i, part in enumerate(path) if re.match(r"(param_groups|state)(\.|$)", str(part)))
        flat = not all(label.isdecimal() for label in optimizer.groups)
        # A flattened optimizer repeats a group's fields for each of its parameters.
        alike: dict[str, list[str]] = {} if flat else {str(id(group)): [] for group in groups}  # one may be empty
        weights, stored_as = {unwrapped(name): name for name in like.role(Role.MODEL)}, {}
        for stored, group in optimizer.members():
            stored_as[name := weights.get(unwrapped(stored), stored)] = stored
            alike.setdefault(repr(sorted(group.items())) if flat else str(id(group)), []).append(name)
        template = replace(template, optimizer=path[:depth], flat_optimizer=flat, optimizer_names=stored_as)
        first = next(iter(like.state.parameters.values()), None)
        fields = {**groups[0], **(in_tensors(first.further, first.as_tensors) if first else {})}
        is_plain = any("step" in own for own in optimizer.state.values())
        template = replace(template, groups=list(alike.values()), group_fields=fields, has_plain_steps=is_plain)
    return template

"""Gives an optimizer that was saved apart from its model the names of that model's weights."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Sequence

from ckpttool.containers.text import read_json
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.grouping import grouped, nested
from ckpttool.core.tensors import Role
from ckpttool.formats.common import lora
from ckpttool.formats.common.trainer_files import is_undecayed
from ckpttool.formats.state_dict.numbered import placings
from ckpttool.mapping.architecture import Model
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.optimizers.registry import moment_of, weight_shape

IN_MODULE_ORDER = "the optimizer holds the model's parameters in module order; --param-order FILE gives another"
_ADAPTER_NAME = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")


def state_shapes(optimizer: Checkpoint) -> dict[str, Shape]:
    """Returns the shape of each parameter that has state like its weight, or for its rows and its columns."""
    slots = nested((t.name, t.role, t.shape) for t in optimizer.tensors.values() if t.is_optimizer_state)
    shown = {name: shape for name, own in slots.items() if (shape := weight_shape(own)) is not None}
    like_the_weight = (t for t in optimizer.tensors.values() if t.role == Role.MASTER or moment_of(t.role) == 1)
    return shown | {tensor.name: tensor.shape for tensor in like_the_weight}


def fit(optimizer: Checkpoint, model: Checkpoint) -> float:
    """Scores from 0 to 1 how far the optimizer's parameters are the model's: by name if it has names, else by shape."""
    weights = {name: weight.shape for name, weight in model.role(Role.MODEL).items() if not weight.alias_of}
    names = by_name(optimizer, model)
    shapes = state_shapes(optimizer)
    if names:
        common = sum(shapes.get(stored, weights.get(name)) == weights.get(name) for stored, name in names.items())
    else:
        common = sum((Counter(shapes.values()) & Counter(weights.values())).values())
    return common / max(len(weights), len(optimizer.state.parameters), 1)


def by_name(optimizer: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """Returns the weight for each parameter that has its name, but for wrappers and peft's name of the adapter."""
    weights = {_bare(name): name for name in model.role(Role.MODEL)}
    return {stored: weights[_bare(stored)] for stored in optimizer.state.parameters if _bare(stored) in weights}


def by_position(optimizer: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """Names the numbered parameters. Returns nothing unless the shapes fit the model's known orders in just one way."""
    numbers, shapes = list(optimizer.state.parameters), state_shapes(optimizer)
    is_stateless = Model({}, optimizer.state.parameters).is_stateless
    if not (shapes or is_stateless) or not all(number.isdecimal() for number in numbers):
        return {}
    from ckpttool.mapping.classes.order import layer_norms, module_orders  # most saves have no such optimizer
    from ckpttool.mapping.in_memory import as_trained

    adapters = (read_json(file) for file in model.files if os.path.basename(file.path) == lora.CONFIG)
    config, fitting = model.state.model_config or next(adapters, {}), set()
    try:
        held = as_trained(Model(model.tensors, {}), config).weights
    except (UnsupportedError, UsageError):  # the checks report a model that has lost a part
        return {}
    for order in module_orders([name for name, weight in held.items() if not weight.alias_of], config):
        norms = layer_norms(order, config)
        # The optimizer has one group, or the Trainer's two.
        spared = {name for name in order if is_undecayed(name) or name in norms}
        for groups in ([order], [[name for name in order if (name in spared) == second] for second in (False, True)]):
            if shapes or _has_groups(optimizer, groups):
                weights = {name: held[name].shape for names in groups for name in names}
                fitting |= placings([shapes.get(number) for number in numbers], weights)
    return dict(zip(numbers, fitting.pop(), strict=True)) if len(fitting) == 1 else {}


def _has_groups(optimizer: Checkpoint, groups: Sequence[Sequence[str]]) -> bool:
    """Serves an optimizer without state, of which only the groups' lengths and settings show anything."""
    saved = list(grouped(optimizer.state.parameters.values(), lambda state: state.group).values())
    is_alike = all(own[0].settings == {**saved[0][0].settings, "weight_decay": 0} for own in saved[1:])
    return is_alike and list(map(len, saved)) == [len(names) for names in groups if names]


def _bare(name: str) -> str:
    return _ADAPTER_NAME.sub("", unwrapped(name))

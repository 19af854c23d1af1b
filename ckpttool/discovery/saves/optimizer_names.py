"""Give an optimizer that was saved apart from its model the names of that model's weights."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterator, Mapping

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.tensors import Role
from ckpttool.formats.common.trainer_files import is_undecayed
from ckpttool.formats.peft.names import bare, factor_named
from ckpttool.mapping.wrappers import unwrapped

IN_MODULE_ORDER = "the optimizer holds the model's parameters in module order; --param-order FILE gives another"
_ADAPTER_NAME = re.compile(r"\.(modules_to_save\.)?default(?=\.|$)")


def state_shapes(optimizer: Checkpoint) -> dict[str, Shape]:
    """The shape of each parameter that has state like its weight."""
    like_the_weight = (Role.EXP_AVG, "momentum_buffer", Role.MASTER)
    return {tensor.name: tensor.shape for tensor in optimizer.tensors.values() if tensor.role in like_the_weight}


def fit(optimizer: Checkpoint, model: Checkpoint) -> float:
    """From 0 to 1: how far the optimizer's parameters are the model's, by name where it has names, else by shape."""
    weights = {name: weight.shape for name, weight in model.role(Role.MODEL).items() if not weight.alias_of}
    names = by_name(optimizer, model)
    shapes = state_shapes(optimizer)
    if names:
        common = sum(shapes.get(stored, weights.get(name)) == weights.get(name) for stored, name in names.items())
    else:
        common = sum((Counter(shapes.values()) & Counter(weights.values())).values())
    return common / max(len(weights), len(optimizer.state.parameters), 1)


def by_name(optimizer: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """The weight for each parameter that has its name, but for wrappers and peft's name of the adapter."""
    weights = {_bare(name): name for name in model.role(Role.MODEL)}
    return {stored: weights[_bare(stored)] for stored in optimizer.state.parameters if _bare(stored) in weights}


def by_position(optimizer: Checkpoint, model: Checkpoint) -> dict[str, str]:
    """The weight for each numbered parameter. Empty unless the optimizer holds them all, in one known order."""
    numbers, shapes, weights = list(optimizer.state.parameters), state_shapes(optimizer), model.role(Role.MODEL)
    if not shapes or not all(number.isdecimal() for number in numbers):
        return {}
    fitting = {
        tuple(order)
        for order in _orders(model)
        if len(order) == len(numbers)
        and all(
            shapes.get(n, weights[name].shape) == weights[name].shape for n, name in zip(numbers, order, strict=True)
        )
    }
    return dict(zip(numbers, fitting.pop(), strict=True)) if len(fitting) == 1 else {}


def _orders(model: Checkpoint) -> Iterator[list[str]]:
    """`model.parameters()`, and the Trainer's two groups: those with weight decay, then those without."""
    for order in filter(None, (_module_order(model), *_adapter_orders(model))):
        yield order
        yield sorted(order, key=is_undecayed)


def _adapter_orders(model: Checkpoint) -> Iterator[list[str]]:
    """LoRA's factors follow their modules, A before B. An adapter names no family, so each whose names fit is tried."""
    found = {name: factor_named(bare(name)) for name in model.role(Role.MODEL)}
    factors = {name: factor for name, factor in found.items() if factor}
    if not factors or len(factors) < len(found):
        return
    from ckpttool.mapping.catalog import builtin

    catalog, weights = builtin(), {name: f"{factor.module}.weight" for name, factor in factors.items()}
    for table in {family.in_memory or family.saved for family in catalog.families.values()}:
        naming = catalog.namings[table]
        if all(map(naming.match, weights.values())):
            places = {name: (naming.position(weights[name]), factor.letter) for name, factor in factors.items()}
            yield sorted(places, key=places.__getitem__)


def _module_order(model: Checkpoint) -> list[str]:
    """A safetensors file sorts its tensors by name, so only a known family tells their order."""
    from ckpttool.mapping.catalog import builtin  # slow to load, and most saves have no such optimizer

    config: Mapping[str, object] = model.state.model_config or {}
    family = None if config.get("auto_map") else builtin().families.get(str(config.get("model_type")))
    if family is None or family.in_memory:
        return []
    naming = builtin().namings[family.saved]
    names = [name for name, w in model.role(Role.MODEL).items() if not (w.alias_of or naming.is_rebuilt(name))]
    return sorted(names, key=naming.position) if all(map(naming.match, names)) else []


def _bare(name: str) -> str:
    return _ADAPTER_NAME.sub("", unwrapped(name))

"""Names the numbered parameters of a raw `optimizer.state_dict()`, but only where one choice fits."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UsageError
from ckpttool.formats.common.interleaving import first_and_last_match, interleavings
from ckpttool.formats.state_dict.flatten import KeyPath
from ckpttool.formats.state_dict.optimizer import Optimizer
from ckpttool.training.optimizers.registry import weight_shape
from ckpttool.training.optimizers.state import parameter_state

Names = dict[str, str]
"""By number."""

_MOST_GROUPS = 16


def stated_names(optimizers: Sequence[Optimizer], order: Sequence[str] | None) -> list[Names]:
    """Reads `param_names`, or else `order`, which lists one optimizer's parameters after another's."""
    names = [_recorded(optimizer) for optimizer in optimizers]
    unnamed = {at: o.numbers for at, o in enumerate(optimizers) if o.numbers and not names[at]}
    if not (order and unnamed):
        return names
    if len(order) != (count := sum(map(len, unnamed.values()))):
        whose = "the optimizer has" if len(unnamed) == 1 else f"the {len(unnamed)} optimizers together have"
        raise UsageError(f"--param-order lists {len(order)} parameters, and {whose} {count}")
    given = iter(order)
    return [{number: next(given) for number in unnamed.get(at, ())} or own for at, own in enumerate(names)]


def _recorded(optimizer: Optimizer) -> Names:
    names = [name for group in optimizer.groups.values() for name in group.get("param_names", ())]
    return dict(zip(optimizer.numbers, names, strict=True)) if len(names) == len(optimizer.numbers) else {}


def names_by_shape(
    optimizers: Sequence[Optimizer], leaves: Mapping[KeyPath, Any], weights: Mapping[str, Shape]
) -> list[Names]:
    """Each group is taken to be in module order, as `weights` must be. Optimizers that share none are tried first."""
    if len(optimizers) == 1 and _holds_all_without_state(optimizers[0], len(weights)):
        return [dict(zip(optimizers[0].numbers, weights, strict=True))]
    groups = [
        (at, shapes)
        for at, optimizer in enumerate(optimizers)
        for group in optimizer.groups.values()
        if (shapes := _shapes(optimizer, list(map(str, group.get("params", ()))), leaves))
    ]
    names: list[Names] = [{} for _ in optimizers]
    order = _only_order([list(shapes.values()) for _, shapes in groups], weights)
    if order is None and len(optimizers) > 1:
        return [names_by_shape([optimizer], leaves, weights)[0] for optimizer in optimizers]
    for (at, shapes), own in zip(groups, order or (), strict=False):
        names[at] |= zip(shapes, own, strict=True)
    return names


def _holds_all_without_state(optimizer: Optimizer, weights: int) -> bool:
    """Without state there are no shapes, so only a single group that is as long as the model can be named."""
    groups = [group for group in optimizer.groups.values() if group.get("params")]
    return len(groups) == 1 and len(optimizer.numbers) == weights and parameter_state(groups[0], None).keeps_nothing


def _only_order(groups: Sequence[Sequence[Shape]], weights: Mapping[str, Shape]) -> list[list[str]] | None:
    if len(groups) == 1:
        found = placings(groups[0], weights)
        return [list(found.pop())] if len(found) == 1 else None
    if not groups or len(groups) > _MOST_GROUPS:
        return None

    def advance(name: str, group: int, index: int) -> int | None:
        return index + 1 if groups[group][index] == weights[name] else None

    wanted = {shape for group in groups for shape in group}
    candidates = {name: 1 for name, shape in weights.items() if shape in wanted}
    orders = interleavings(candidates, list(map(len, groups)), 0, advance)
    return orders[0] if orders and len(orders) == 1 else None


def placings(shapes: Sequence[Shape | None], weights: Mapping[str, Shape]) -> set[tuple[str, ...]]:
    """Returns the first and the last way to find `shapes` in order among `weights`, of which some may be frozen.

    If those two are the same, there is no other. None stands for any shape.
    """

    found = first_and_last_match(shapes, list(weights), lambda name, shape: shape in (weights[name], None))
    return set(map(tuple, found))


def _shapes(optimizer: Optimizer, numbers: Sequence[str], leaves: Mapping[KeyPath, Any]) -> dict[str, Shape]:
    """Returns the shape of each parameter whose state shows one."""
    found = {}
    for number in numbers:
        fields = {name.rpartition(".")[2]: leaves[path] for name, path in optimizer.state.get(number, {}).items()}
        shape = weight_shape({name: value.shape for name, value in fields.items() if isinstance(value, Array)})
        if shape is not None:
            found[number] = shape
    return found

"""Finds the table of an optimizer, among the built-in ones and those that other packages add."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from functools import cache
from typing import Any

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.errors import UsageError
from ckpttool.core.tensors import Role, Tensor
from ckpttool.training.optimizers.builtin import ADAM, BUILTIN, SLOTS
from ckpttool.training.optimizers.table import Bounds, Geometry, Optimizer, Slot

ENTRY_POINT = "ckpttool.optimizers"
NO_SLOTS = (Role.MODEL, Role.MASTER, Role.EXTRA, "step")
_registered: list[Optimizer] = []


def register_optimizer(table: Optimizer) -> None:
    """Adds an optimizer for this process. A package adds one for good with an entry point in `ckpttool.optimizers`."""
    if not table.slots or set(table.roles) & set(NO_SLOTS) or not all(map(str.isidentifier, table.roles)):
        raise UsageError(f"the optimizer {table.name} needs slots whose names are identifiers, and none of {NO_SLOTS}")
    if table.hyperparameters and "lr" not in table.hyperparameters:
        raise UsageError(f"the hyperparameters of the optimizer {table.name} must include lr")
    _registered.append(table)


@cache
def _load_entry_points() -> None:
    from importlib.metadata import entry_points  # slow, and needed only for state that no built-in table has

    for entry in entry_points(group=ENTRY_POINT):
        try:
            register_optimizer(entry.load())
        except Exception as error:
            raise UsageError(f"the optimizer {entry.value} cannot be loaded ({error}); mend or uninstall it") from error


def tables() -> Iterator[Optimizer]:
    """Yields the built-in tables first, so that a search which ends among them looks at no other package."""
    yield from BUILTIN
    _load_entry_points()
    yield from _registered


def slot_named(name: str) -> Slot | None:
    if name in SLOTS or name in NO_SLOTS:
        return SLOTS.get(name)
    return next((slot for table in tables() for slot in table.slots if slot.name == name), None)


def moment_of(role: str) -> int | None:
    return slot.moment if (slot := slot_named(role)) else None


def must_fit_weight(role: str) -> bool:
    """Whether a tensor of this role is damaged unless it has one value for each element of its weight."""
    slot = slot_named(role)
    return role == Role.MASTER or bool(slot and slot.geometry is Geometry.ELEMENT and not slot.loose)


def slot_roles(tensors: Mapping[str, Tensor]) -> set[str]:
    """Returns the roles of the optimizer's own tensors, which the masters are not."""
    return {tensor.role for tensor in tensors.values() if tensor.is_optimizer_state} - {Role.MASTER}


def optimizer_with(roles: Collection[str], shown: str | None = None) -> Optimizer | None:
    """Finds the table with hyperparameters that has just these slots. A run that shows none is taken to use Adam.

    `shown` is the name that the parameter's group has given.
    """
    wanted = set(roles) - set(NO_SLOTS)
    named = (table for table in tables() if (table.name == shown if shown else not table.shown_by))
    return next((t for t in named if t.hyperparameters and (t.has(wanted) or not wanted)), None)


def shown_in(group: Mapping[str, Any]) -> Optimizer | None:
    """Finds the table that a group shows. A variant, such as NorMuon, comes after its original and wins."""

    def shows(keys: str) -> bool:
        return all(group.get(key, False) is not False for key in keys.split())

    return next((table for table in reversed(BUILTIN) if any(map(shows, table.shown_by))), None)


def bounds_of(roles: Collection[str]) -> Bounds:
    """Returns the bounds of the optimizer that has just these slots."""
    return next((table.bounds for table in tables() if set(table.roles) == set(roles)), Bounds())


def complete_table(roles: Collection[str]) -> Optimizer | None:
    """Finds the optimizer whose slots one parameter has in full, so that another with only some has lost the rest."""
    return ADAM if set(ADAM.roles) <= set(roles) else None if set(roles) <= SLOTS.keys() else optimizer_with(roles)


def weight_shape(slots: Mapping[str, Shape]) -> Shape | None:
    """Infers a weight's shape from those of its slots."""
    shapes = {slot.geometry: slots[name] for name in reversed(list(slots)) if (slot := slot_named(name))}
    rows, columns = shapes.get(Geometry.ROW), shapes.get(Geometry.COLUMN)
    if rows is None or columns is None:
        return shapes.get(Geometry.ELEMENT)
    # torch's Adafactor keeps the other axis with a length of 1, and transformers' drops it.
    keeps_axes = len(rows) > 1 and len(columns) > 1 and rows[-1] == columns[-2] == 1
    return (rows[:-1] if keeps_axes else rows) + columns[-1:]

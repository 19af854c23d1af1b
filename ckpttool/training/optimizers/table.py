"""The types in which an optimizer is described."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any

from ckpttool.core.arrays.boxes import Shape


class Geometry(Enum):
    """Says which values of a slot belong to which elements of its weight."""

    ELEMENT = "one value for each element"
    ROW = "one value for each row"
    COLUMN = "one value for each column"
    LONGER_SIDE = "one value for each row, or for each column if there are more of those"
    SCALAR = "one value for the whole weight"


@dataclass(frozen=True)
class Slot:
    """One tensor that an optimizer keeps for each parameter. Its name is the key in torch's state, and its role."""

    name: str
    geometry: Geometry = Geometry.ELEMENT
    moment: int | None = None
    """1 for a decaying sum of gradients, and 2 for one of their squares, which is never negative."""
    limit: float = math.inf
    """A value beyond this is suspect. It lies far above a healthy run's, and far below what a flipped bit gives."""
    loose: bool = False
    """Other optimizers give this name to state of other shapes, so an unexpected shape is no damage."""
    drops_axis: bool = False
    """A slot by row or column lacks the other axis. Otherwise it has that with a length of 1."""

    def axis_for(self, weight: Shape) -> int | None:
        """Returns the axis of a weight along which one value serves, if there is just one such."""
        if self.geometry in (Geometry.ELEMENT, Geometry.SCALAR) or len(weight) < 2:
            return None
        is_wide = self.geometry is Geometry.LONGER_SIDE and weight[-1] > weight[-2]
        return len(weight) - (2 if is_wide or self.geometry is Geometry.COLUMN else 1)

    def shape_for(self, weight: Shape) -> Shape:
        if (axis := self.axis_for(weight)) is None:
            return () if self.geometry is Geometry.SCALAR else weight
        return (*weight[:axis], *[1] * (not self.drops_axis), *weight[axis + 1 :])


@dataclass(frozen=True)
class Words:
    """How one framework spells an optimizer."""

    name: str = ""
    """The value of the framework's option that chooses it."""
    group: Mapping[str, Any] = field(default_factory=dict)
    """The entries that a parameter group has there besides the hyperparameters."""
    defaults: Mapping[str, Any] = field(default_factory=dict)
    """The hyperparameters that have a default of the framework's own."""
    options: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    """The options that set each hyperparameter, one for each of its numbers."""
    dtype_options: tuple[str, ...] = ()
    """The options that set the dtype of each slot."""
    beside: Mapping[str, Any] = field(default_factory=dict)
    """The further entries of the groups of an AdamW that serves beside it."""
    spares: tuple[str, ...] = ()
    """The job gives it every matrix whose name has none of these words."""
    traits: str = ""
    """Where frameworks' updates differ: how this one's goes."""

    def arguments(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Spells hyperparameters as the framework's options."""
        numbers = {key: settings[key] if len(names) > 1 else [settings[key]] for key, names in self.options.items()}
        return {name: n for key, names in self.options.items() for name, n in zip(names, numbers[key], strict=True)}


@dataclass(frozen=True)
class Bounds:
    """Names the slots whose arithmetic bounds them. `bounds.py` works the bounds out."""

    mean: str = ""
    """The average of the gradients, which decays by the first of `betas`."""
    square: str = ""
    """The average of their squares, which decays by the second. A weight moves by the mean over the root of this."""
    rising: str = ""
    """A slot in which no element ever shrinks."""
    stride: float | None = None
    """For an optimizer without `square`: the largest update, in units of the learning rate."""


@dataclass(frozen=True)
class Optimizer:
    """An optimizer's table. With slots alone, its state is checked and resharded, and converted only with `--like`."""

    name: str
    slots: tuple[Slot, ...]
    hyperparameters: Mapping[str, Any] = field(default_factory=dict)
    """The entries of a parameter group that follow the run to another framework, with their defaults."""
    frameworks: Mapping[str, Words] = field(default_factory=dict)
    """Those that have it, of `torch`, `torchtitan`, `deepspeed`, `megatron` and `nanotron`."""
    bounds: Bounds = Bounds()
    shown_by: tuple[str, ...] = ()
    """Where others have the same slots: the entries of a group, of which any shows that it is this one's.

    Several that show it only together are joined by spaces.
    """
    counts_steps: bool = True
    step_is_tensor: bool = True
    slots_vary: bool = False
    """A parameter has only some of the slots, according to its shape and the settings."""
    only_with: Mapping[str, str] = field(default_factory=dict)
    """The slots that it keeps only while a hyperparameter is neither 0 nor false, each with that one's name."""
    scalars: tuple[str, ...] = ()
    """The numbers that it keeps beside a parameter's step. They must not depend on the gradients."""
    needs_adam: bool = False
    """It takes matrices alone, and AdamW serves beside it."""

    @property
    def roles(self) -> tuple[str, ...]:
        return tuple(slot.name for slot in self.slots)

    @property
    def is_factored(self) -> bool:
        """Tells whether it keeps a matrix's state as rows and columns, and a vector's by element."""
        return any(slot.geometry is Geometry.COLUMN for slot in self.slots)

    def has(self, roles: set[str]) -> bool:
        return roles <= set(self.roles) and (self.slots_vary or set(self.roles) - roles <= self.only_with.keys())

    def roles_under(self, settings: Mapping[str, Any]) -> set[str]:
        """Returns the slots that a group with these settings keeps. One that is not recorded counts as on."""
        return {role for role in self.roles if settings.get(self.only_with.get(role, ""), True)}

"""Defines what a checkpoint holds besides tensors, in one form for all frameworks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any


class Part(str, Enum):
    """These are the six things that a resume needs."""

    WEIGHTS = "weights"
    OPTIMIZER = "optimizer"
    SCHEDULER = "scheduler"
    RNG = "rng"
    DATA = "data"
    STEP = "step"

    @property
    def label(self) -> str:
        return {"rng": "RNG", "data": "data position"}.get(self.value, self.value)


@dataclass(frozen=True)
class Topology:
    """A topology has a job's degrees of parallelism. None means that the checkpoint does not record one."""

    tp: int | None = None
    pp: int | None = None
    dp: int | None = None
    ep: int | None = None
    vpp: int | None = None
    zero_stage: int | None = None
    ranks: int | None = None

    def __str__(self) -> str:
        degrees = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in ("zero_stage", "ranks")}
        shown = [f"{name.upper()} {n}" for name, n in degrees.items() if n and (n > 1 or name == "dp")]
        words = [" x ".join(shown)] if shown else [f"{self.ranks} rank{'s' * (self.ranks != 1)}"] if self.ranks else []
        return ", ".join(words if self.zero_stage is None else [f"ZeRO-{self.zero_stage}", *words])


@dataclass(frozen=True)
class Edit:
    """This is a value of the run that the user has changed. The seal records it."""

    what: str
    before: int | float
    after: int | float
    note: str = ""

    def __str__(self) -> str:
        return f"{self.what} from {self.before} to {self.after}"


@dataclass(frozen=True)
class ParameterState:
    """This is the optimizer's view of one trained parameter."""

    step: int | None
    """Updates that the optimizer has counted, for Adam's bias correction."""
    settings: Mapping[str, Any]
    """The recorded hyperparameters, such as `lr`, under the names in the optimizer's table."""
    optimizer: str | None = None
    """The name of that table, where the group shows it and the tensors alone would not."""
    keeps_nothing: bool = False
    """Its group shows that the optimizer has no tensor for it at any step, as under SGD without momentum."""
    scalars: Mapping[str, float] = field(default_factory=dict)
    """The numbers that the optimizer keeps for it beside the step, such as NAdam's `mu_product`."""
    group: int | None = field(default=None, compare=False)
    """The number of its group, where a state dict has one."""
    further: Mapping[str, Any] = field(default_factory=dict, compare=False)
    """The rest of its group, if that has entries that no table knows, as another package's optimizer does."""
    as_tensors: Mapping[str, tuple[str, tuple[int, ...]]] = field(default_factory=dict, compare=False)
    """The dtype and the shape of each number in `further` that the group keeps as a tensor."""
    unset: tuple[str, ...] = field(default=(), compare=False)
    """The entries of its own state that such an optimizer keeps at None."""


@dataclass(frozen=True)
class TrainingState:
    """Here None means absent. Only `rng` and `per_rank` may change when a run is saved at another topology."""

    step: int | None = None
    parameters: Mapping[str, ParameterState] = field(default_factory=dict)
    """By the name of the `model` tensor, for every parameter that the optimizer holds."""
    scheduler: Any = None
    loss_scale: float | None = None
    consumed_samples: int | None = None
    rng: Any = None
    per_rank: Mapping[str, Any] = field(default_factory=dict)
    """State that belongs to one rank, such as a dataloader's."""
    has_dataloader: bool = False
    """A dataloader's own state, in `per_rank` or `other`, gives the data position."""
    model_config: Mapping[str, Any] | None = None
    """The model's settings in the framework's own words."""
    other: Mapping[str, Any] = field(default_factory=dict)
    """The remainder, under the framework's own names."""
    step_is_named: bool = False
    """No file records `step`, and it is the number in the save's name."""
    as_saved: Mapping[str, Any] | None = field(default=None, compare=False, repr=False)
    """What `loose` gives, where the fields above have only outlines that serve to show and to compare."""

    @property
    def loose(self) -> Mapping[str, Any]:
        """Returns the values that belong to no model, optimizer or scheduler, as a job would get them back."""
        rng = self.rng if isinstance(self.rng, Mapping) else {}
        return {**self.other, **self.per_rank, **rng} if self.as_saved is None else self.as_saved

    @property
    def updates(self) -> int | None:
        """Returns the most updates that the optimizer has counted for any parameter."""
        return max((p.step for p in self.parameters.values() if p.step is not None), default=None)

"""Describes a checkpoint apart from the values of its tensors: what the readers find, and the writer lays out."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.core.arrays.records import Source
from ckpttool.engine.fetch import number
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron.buffers.flat import FlatBuffer
from ckpttool.formats.megatron.layout.grid import Grid
from ckpttool.formats.megatron.layout.objects import Loader, ObjectKey
from ckpttool.formats.megatron.layout.optimizer import Group, Optimizer
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.settings import Settings

SAMPLE_COUNTERS = ("consumed_train_samples", "skipped_train_samples", "consumed_valid_samples")
SCHEDULERS = ("opt_param_scheduler", "lr_scheduler", "lr_schedulers")


@dataclass(frozen=True)
class FsdpKeys:
    """Megatron-FSDP goes by module names, behind the wrappers that the job put around its model."""

    model: str = "module."
    optimizer: str = "module.module.module."
    groups: Mapping[str, Group] = field(default_factory=dict)
    """Each parameter's copy of its group's settings, by its module name."""


@dataclass(frozen=True)
class Job:
    common: Mapping[str, Any]
    """The dict that all ranks share: `args`, counters and the scheduler."""
    settings: Settings
    grid: Grid
    parameters: Mapping[str, Parameter]
    optimizer: Optimizer | None = None
    objects: Mapping[ObjectKey, Loader] = field(default_factory=dict)
    """Those that do not depend on the topology, such as each layer's `_extra_state`."""
    rng: Mapping[tuple[int, int], Sequence[Loader]] = field(default_factory=dict)
    """By pipeline and tensor rank. Data-parallel rank d takes entry d modulo their number."""
    run_config: Mapping[str, Any] | None = None
    train_state: Mapping[str, Any] | None = None
    attachments: Mapping[str, Source] = field(default_factory=dict)
    """Files to copy, such as the tokenizer's, by their path from the step's folder."""
    dataloaders: Mapping[str, Source] = field(default_factory=dict)
    """One file for each data-parallel rank, by its name."""
    obstacles: Sequence[str] = ()
    """Why the job can be read and not written again."""
    unjoined: str | None = None
    """Why some of the model's tensors are not among `parameters`."""
    for_both_layers: bool = False
    """It has the names of local layers, and is written so that Transformer Engine's load it too."""
    copied: Collection[str] = ()
    """The keys of stored tensors that are no part of the model, and are written again as they are."""
    fsdp: FsdpKeys | None = None
    """Only for a job that saved `fsdp_dtensor`."""

    @property
    def vocabulary_rows(self) -> int | None:
        """Padding included."""
        return max((p.shape[0] for p in self.parameters.values() if p.is_vocabulary and p.shape), default=None)

    @property
    def has_experts(self) -> bool:
        return any(parameter.is_expert for parameter in self.parameters.values())

    @property
    def iteration(self) -> Any:
        return number(self.common.get("iteration", self.common.get("global_step")))

    @property
    def step(self) -> int | None:
        step = number(self.train_state["step"]) if self.train_state else self.iteration
        return step if isinstance(step, int) else None

    @property
    def sample_counters(self) -> dict[str, int]:
        counters = {**arguments(self.common), **(self.train_state or {})}
        return {name: int(number(counters[name])) for name in SAMPLE_COUNTERS if counters.get(name) is not None}


@dataclass(frozen=True)
class Contents:
    """Each of the storage formats is read into this form."""

    dialect: str
    job: Job
    weights: Mapping[str, Assembled]
    states: Mapping[str, Mapping[str, Assembled]]
    """Optimizer tensors by role and name."""
    buffers: Sequence[FlatBuffer] = ()
    """Optimizer tensors that have no names yet."""
    other: Mapping[str, Any] = field(default_factory=dict)
    """Values of the job's own that lie outside the common dict."""


def arguments(common: Mapping[str, Any]) -> dict[str, Any]:
    args = common.get("args")
    return args.fields if isinstance(args, Inert) else {}

"""Describes a DeepSpeed job without its tensors: all that is needed to lay them out again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from functools import cached_property
from typing import Any

from ckpttool.core.state import Topology
from ckpttool.engine.fetch import number
from ckpttool.formats.deepspeed.config import Config, decoded
from ckpttool.storage.files import File
from ckpttool.training import groups as training
from ckpttool.training.counters import Counters

NEWEST_VERSION = "0.20.3"
TIED = "tied_modules."
DEFAULT_SUB_GROUP_SIZE = 10**9

Runs = tuple[tuple[int, int], ...]


class Wrapper(Enum):
    """The class that DeepSpeed puts around the user's optimizer. It decides the form of the saved state."""

    PLAIN = "plain"
    """None: stage 0 in fp32."""
    UNFUSED = "FP16_UnfusedOptimizer"
    FUSED = "FP16_Optimizer"
    ZERO = "DeepSpeedZeroOptimizer"
    ELASTIC = "DeepSpeedZeroOptimizer with elastic_checkpoint"
    BF16 = "BF16_Optimizer"
    STAGE3 = "DeepSpeedZeroOptimizer_Stage3"

    @property
    def is_sharded(self) -> bool:
        """Each data-parallel rank has an optimizer file."""
        return self not in (Wrapper.PLAIN, Wrapper.UNFUSED, Wrapper.FUSED)

    @property
    def is_flat(self) -> bool:
        """The optimizer sees vectors of joined weights, and not the weights themselves."""
        return self not in (Wrapper.PLAIN, Wrapper.UNFUSED)


@dataclass(frozen=True)
class Layout:
    stage: int
    dp: int
    wrapper: Wrapper
    tp: int = 1
    pp: int = 1
    round_robin: bool = False
    aligned: bool = False
    sub_group_size: int | None = None
    """None if the checkpoint does not record it."""
    universal: bool = False

    @property
    def ranks(self) -> int:
        return self.dp * self.tp * self.pp


@dataclass(frozen=True)
class Group(training.Group):
    """One parameter group over the whole model. Each rank holds those of `names` that it has, in this order."""

    ep: int | None = None
    """Only a group of experts has one."""
    schedule: Mapping[str, Any] = field(default_factory=dict)
    """This group's element of each list that the scheduler keeps by group."""


@dataclass(frozen=True)
class Split:
    """How tensor parallelism cuts a parameter. One that is not cut has none."""

    axis: int
    runs: tuple[Runs, ...]
    """For each rank, the ranges of the axis that its shard holds, in order: one, or several for a fused parameter."""

    @property
    def widths(self) -> list[int]:
        return [sum(stop - start for start, stop in runs) for runs in self.runs]

    @property
    def length(self) -> int:
        return max(stop for runs in self.runs for _, stop in runs)


@dataclass(frozen=True)
class Pipeline:
    """An owner is what a parameter's name starts with: a layer's number, or `tied_modules.<key>`."""

    files: Mapping[int, str]
    """The owner whose weights each layer's file holds. A layer that is only a function has no file."""
    stages: tuple[tuple[str, ...], ...]
    """The owners on each stage, in module order: tied modules first."""
    orders: tuple[tuple[str, ...], ...] = ()
    """The trained parameters of each stage, in its optimizer's order."""

    def order_on(self, stage: int, groups: Sequence[Group]) -> tuple[str, ...]:
        """The order in which an optimizer gets a stage's parameters if it follows the module's."""
        position = {owner: index for index, owner in enumerate(self.stages[stage])}
        held = ([name for name in group.names if owner_of(name) in position] for group in groups)
        return tuple(name for names in held for name in sorted(names, key=lambda name: position[owner_of(name)]))


def owner_of(name: str) -> str:
    return ".".join(name.split(".")[: 2 if name.startswith(TIED) else 1])


@dataclass(frozen=True)
class Experts:
    counts: Mapping[str, int]
    """By the name of the MoE layer, in module order."""
    data_first: bool = False
    """`use_data_before_expert_parallelism`: neighbouring ranks share experts instead of dividing them."""


@dataclass(frozen=True)
class Trainer:
    """The folder that transformers or accelerate put around DeepSpeed's."""

    files: Mapping[str, File]
    """Those that do not depend on the topology."""
    rng_files: Sequence[File]
    scheduler: Any
    model_config: Mapping[str, Any] | None
    progress: Mapping[str, Any] | None
    """The contents of `trainer_state.json`."""


@dataclass(frozen=True)
class Job:
    layout: Layout
    engine: Mapping[str, Any]
    """The model file's own entries that any layout keeps: counters, scheduler, `ds_config`, version."""
    groups: tuple[Group, ...] = ()
    scalars: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """For each trained parameter, the optimizer state that is not per element. A saved tensor is a NumPy array."""
    scaling: Mapping[str, Any] = field(default_factory=dict)
    """The loss scaler's attributes. Empty if the job has none."""
    wrapper_state: Mapping[str, Any] = field(default_factory=dict)
    """`clip_grad` and the like."""
    clients: Sequence[Sequence[Mapping[str, Any]]] = (({},),)
    """The user's own entries, by model-parallel rank and then by data-parallel rank."""
    module_extras: Mapping[str, Any] = field(default_factory=dict)
    """Entries of the module's state dict that are no weights, and stage 3's stand-ins for those left out."""
    module_metadata: Any = None
    has_all_frozen: bool = True
    """False if frozen parameters may have been left out of the save."""
    sub_groups: Sequence[Sequence[Sequence[str]]] = ()
    """Stage 3's cut of each group, as the first model-parallel rank saved it."""
    splits: Mapping[str, Split] | None = field(default_factory=dict)
    """None if they are unknown; each tensor-parallel rank's tensors then have names of their own."""
    split_record: Any = None
    """`universal_checkpoint_info` as it was saved."""
    consumed_samples: int | None = None
    """Under AutoTP this is not the engine's `global_samples`."""
    pipeline: Pipeline | None = None
    experts: Experts | None = None
    trainer: Trainer | None = None

    @property
    def config(self) -> Mapping[str, Any]:
        """Empty if the job was given the path of its configuration, which is then all that it saved."""
        config = self.engine.get("ds_config")
        return config if isinstance(config, Mapping) else {}

    @cached_property
    def settings(self) -> Config:
        return decoded(self.config, Config)

    @property
    def global_batch(self) -> int | None:
        config = self.settings
        micro, accumulation = config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps
        if micro is not None and (accumulation or not config.train_batch_size):
            return micro * (accumulation or 1) * self.layout.dp
        if config.train_batch_size is not None:
            return config.train_batch_size // (self.layout.tp if config.tensor_parallel.autotp_size else 1)
        return Counters(number(self.engine.get("global_steps")), consumed_samples=self.consumed_samples).batch

    @property
    def counts_per_sample(self) -> int:
        """Under AutoTP each tensor-parallel rank adds its samples to `global_samples`. Under an `mpu`, one does."""
        return 1 if number(self.engine.get("global_samples")) == self.consumed_samples else self.layout.tp

    @property
    def version(self) -> Any:
        """ZeRO refuses state without one."""
        return self.engine.get("ds_version") or NEWEST_VERSION

    @property
    def clipping(self) -> dict[str, Any]:
        return {key: value for key, value in self.wrapper_state.items() if key == "clip_grad"}

    @property
    def is_recent(self) -> bool:
        """Saved by a release that records its parallel dimensions. Output keeps to the source's generation."""
        return "checkpoint_parallel_dimensions" in self.engine

    @property
    def ep(self) -> int:
        return max((group.ep or 1 for group in self.groups), default=1)

    @property
    def topology(self) -> Topology:
        at = self.layout
        return Topology(tp=at.tp, pp=at.pp, dp=at.dp, ep=self.ep, zero_stage=at.stage, ranks=at.ranks)

"""The entries of nanotron's documents that ckpttool reads. The writer carries the others over as they are."""

from __future__ import annotations

from collections.abc import Mapping
from math import prod
from typing import Annotated, Any

import msgspec
from msgspec import Struct

from ckpttool.containers.typed import typed
from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.nanotron import RUN_CONFIG

Whole = Annotated[int, msgspec.Meta(ge=0)]
Size = Annotated[int, msgspec.Meta(ge=1)]
Number = int | float


class Stage(Struct, frozen=True):
    consumed_train_samples: Whole
    consumed_tokens_per_dataset_folder: dict[str, Whole] | None = None


class Progress(Struct, frozen=True):
    """The `metas` of `checkpoint_metadata.json`."""

    last_train_step: Whole
    consumed_train_samples: Whole
    data_stages: list[Stage] | None = None
    last_stage_idx: int | None = None

    def __post_init__(self) -> None:
        if self.data_stages and self.last_stage_idx not in (None, *range(len(self.data_stages))):
            raise ValueError(f"it has {len(self.data_stages)} data stages, and last_stage_idx {self.last_stage_idx}")


class Metadata(Struct, frozen=True):
    version: Annotated[str, msgspec.Meta(pattern=r"^\d+(\.\d+)*$")]
    tp: Size
    dp: Size
    metas: dict[str, Any]

    def __post_init__(self) -> None:
        if self.metas:  # a save of the weights alone has none
            typed(self.metas, Progress, ValueError)


class Degrees(Struct, frozen=True):
    tp_size: Size
    pp_size: Size
    dp_size: Size


class OptimizerConfig(Struct, frozen=True):
    parallelism: Degrees


class Parallelism(Struct, frozen=True):
    dp: int | None = None
    tp: int | None = None
    pp_engine: str | None = None
    tp_mode: str | None = None


class Tokens(Struct, frozen=True):
    sequence_length: int | None = None
    micro_batch_size: int | None = None
    batch_accumulation_per_replica: int | None = None


class Scheduler(Struct, frozen=True):
    lr_warmup_steps: int | None = None
    lr_warmup_style: str | None = None
    lr_decay_starting_step: int | None = None
    lr_decay_steps: int | None = None
    lr_decay_style: str | None = None
    min_decay_lr: Number | None = None


class RunConfig(Struct, frozen=True):
    """Only writers decode `config.yaml`, since a resume does not read it."""

    parallelism: Parallelism = Parallelism()
    tokens: Tokens = Tokens()
    learning_rate_scheduler: Scheduler | None = None
    make_vocab_size_divisible_by: int | None = None

    @staticmethod
    def of(config: Mapping[str, Any] | None) -> RunConfig:
        """The last two fields come from inside the sections `optimizer` and `model`."""
        sections = {key: section for key, section in (config or {}).items() if isinstance(section, dict)}
        entries = {**sections.get("optimizer", {}), **sections.get("model", {}), **sections}
        return typed(entries, RunConfig, lambda why: UnsupportedError(f"in {RUN_CONFIG}, {why}"), strict=False)

    @property
    def batch(self) -> int | None:
        """The global batch, in samples."""
        sizes = (self.tokens.micro_batch_size, self.tokens.batch_accumulation_per_replica, self.parallelism.dp)
        return prod(size or 0 for size in sizes) or None

"""The `--set` keys of the DeepSpeed writer. Where DeepSpeed has a word for a setting, that is its key."""

from __future__ import annotations

from typing import Literal

import msgspec

from ckpttool.formats.draft import Draft
from ckpttool.training.groups import Grouping
from ckpttool.training.settings import Count, Settings

OPTIONS = ("tp", "pp", "dp", "ep", "pp_layout", "zero_stage")


class ZeroSettings(Settings, frozen=True):
    sub_group_size: Count | None = None
    round_robin_gradients: bool | None = None
    parameter_alignment: bool | None = None
    bf16_optimizer: bool | None = None
    fused_adam: bool | None = None
    gradient_clipping: float | None = None
    universal: bool | None = None
    num_key_value_heads: Count | None = None
    vocab_parallel_embedding: bool | None = None
    pipeline: bool | None = None
    partition_method: Literal["uniform", "parameters"] | None = None
    pipeline_layers: Count | None = None
    max_group_size: Count | None = None


class ConvertSettings(ZeroSettings, frozen=True):
    """A run from another framework takes these as well."""

    global_batch_size: Count | None = msgspec.field(default=None, name="train_batch_size")
    moe: bool | None = None
    param_groups: Grouping | None = None


ZeroDraft = Draft[ZeroSettings]

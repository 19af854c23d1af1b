"""Lists what each release of torchtitan calls the options that a resumed job needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.mapping.architecture import HEAD


@dataclass(frozen=True)
class TitanOptions:
    excluded: str
    rank_batch: str
    global_batch: str
    enabled: Mapping[str, Any]
    counts_tokens: bool = False
    """Batches are measured in tokens, not in samples."""
    groups_by_pattern: bool = False
    """A job may have several parameter groups. Each takes the saved settings of its first parameter."""

    def batch_of(self, samples: int, sequence_length: int | None) -> dict[str, Any]:
        if not self.counts_tokens:
            return {self.global_batch: samples}
        tokens = samples * sequence_length if sequence_length else f"{samples} x training.max_context_length"
        return {self.global_batch: tokens}


_OLD = TitanOptions(
    "checkpoint.exclude_from_loading",
    "training.local_batch_size",
    "training.global_batch_size",
    {"checkpoint.enable": True},
)
_NEW = TitanOptions(
    "checkpointer.exclude_from_loading",
    "training.num_tokens_per_microbatch_per_dp_rank",
    "training.num_tokens_per_train_step",
    {"checkpointer": "CheckpointManager.Config()"},
    counts_tokens=True,
    groups_by_pattern=True,
)
RELEASES = {"0.2": _OLD, "0.4": _NEW}


def titan_options(weights: Iterable[str]) -> TitanOptions:
    """No version is recorded, but 0.4 fuses gate and up as `w13`, and no longer calls its head `output`."""
    return _NEW if any(".w13." in name or name == HEAD for name in weights) else _OLD

"""Lists what each release of torchtitan calls the options that a resumed job needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpttool.core.errors import UsageError
from ckpttool.core.tensors import Tensor
from ckpttool.formats.common.dcp_store.grid import Mesh
from ckpttool.formats.plan import require_divisor
from ckpttool.mapping.architecture import HEAD
from ckpttool.mapping.torchtitan.parts import expert_count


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
    experts_span_tp: bool = False
    """EP must be at least TP."""

    def experts_of(self, weights: Mapping[str, Tensor], mesh: Mesh, ep: int | None) -> dict[str, Any]:
        """EP borrows the ranks of FSDP and TP, and leaves the checkpoint's keys as they are."""
        experts = expert_count(weights)
        least = mesh.tp if experts and self.experts_span_tp else 1
        if (ep := ep or least) < least:
            raise UsageError(f"torchtitan needs an EP of at least TP {mesh.tp} for a model with experts")
        if ep == 1:
            return {}
        if not experts:
            raise UsageError("--ep does not apply to a model without experts")
        require_divisor("EP", ep, {"experts": experts, "ranks of FSDP and TP": mesh.dp // mesh.replicate * mesh.tp})
        return {"parallelism.expert_parallel_degree": ep}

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
    experts_span_tp=True,
)
RELEASES = {"0.2": _OLD, "0.4": _NEW}


def titan_options(weights: Iterable[str]) -> TitanOptions:
    """No version is recorded, but 0.4 fuses gate and up as `w13`, and no longer calls its head `output`."""
    return _NEW if any(".w13." in name or name == HEAD for name in weights) else _OLD

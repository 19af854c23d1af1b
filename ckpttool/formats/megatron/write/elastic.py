"""Says whether Megatron loads a checkpoint at another topology by itself."""

from __future__ import annotations

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.formats.megatron.layout.optimizer import Layout
from ckpttool.formats.megatron.write.options import draft_for
from ckpttool.formats.megatron.write.target import choose_target
from ckpttool.formats.plan import Request
from ckpttool.training.vocabulary import MULTIPLE


def loads_at(checkpoint: Checkpoint, request: Request) -> bool:
    """Only whole tensors suit any topology. Flat buffers depend on the buckets, whose default size goes with DP."""
    job = checkpoint.native
    is_whole = job.optimizer and job.optimizer.layout in (Layout.NON_DISTRIBUTED, Layout.FULLY_RESHARDABLE)
    is_by_rank = job.dataloaders or job.settings.get("data_parallel_random_init")
    if checkpoint.dialect != "torch_dist" or not is_whole or is_by_rank:
        return False
    target = choose_target(job, draft_for(request))
    return bool(
        target.vocabulary_rows == job.vocabulary_rows
        and target.settings.get(MULTIPLE) == job.settings.get(MULTIPLE)
        and (target.grid.ep > 1) == (job.grid.ep > 1)  # expert parallelism chains a second optimizer
    )

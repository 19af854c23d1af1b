"""The Trainer stores no data position. It skips as many batches as it has taken steps, at the new job's batch size."""

from __future__ import annotations

from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from ckpttool.containers.pickle.inert import Inert
from ckpttool.formats.deepspeed.layout.job import Job
from ckpttool.formats.deepspeed.write.launch import ACCUMULATION
from ckpttool.formats.plan import Fate, Outcome
from ckpttool.formats.trainer.saved import TrainerSave
from ckpttool.training.batch import degrees_that_divide, largest_micro_batch

PER_DEVICE = "per_device_train_batch_size"


@dataclass(frozen=True)
class Batch:
    """That of the run so far. None means that the save does not record it."""

    total: int | None = None
    per_device: int | None = None
    ranks: int | None = None

    @staticmethod
    def of(save: TrainerSave) -> Batch:
        """Not from `trainer_state.json`, whose batch size outlives a resume with another."""
        job, arguments = save.checkpoint.native, save.arguments
        if isinstance(job, Job):
            return Batch(job.global_batch, job.settings.train_micro_batch_size_per_gpu, job.layout.dp)
        state = arguments.get("distributed_state")
        ranks = state.fields.get("num_processes") if isinstance(state, Inert) else None
        if not ranks or arguments.get("auto_find_batch_size") or arguments.get("parallelism_config"):
            return Batch(ranks=len(save.generators) or None)
        ranks *= max(arguments.get("_n_gpu", 1), 1)  # one process may drive several devices
        return Batch(arguments[PER_DEVICE] * arguments[ACCUMULATION] * ranks, arguments[PER_DEVICE], ranks)

    def changes_at(self, dp: int) -> bool:
        return bool(self.total and self.total % dp)

    def launch(self, dp: int) -> dict[str, Any]:
        """The arguments that keep the global batch, if any do."""
        if self.total is None:
            share = f"{Fraction(self.ranks, dp)} x its old value" if self.ranks else f"the global batch / {dp}"
            return {f"{PER_DEVICE} x {ACCUMULATION}": share}
        if self.changes_at(dp):
            return {}
        per_device = largest_micro_batch(self.total // dp, self.per_device or 1)
        return {PER_DEVICE: per_device, ACCUMULATION: self.total // dp // per_device}

    def data_position(self, step: int, dp: int, wanted: int | None = None, consumed: int | None = None) -> Outcome:
        """`wanted` is the new job's global batch, where the user gives one."""
        if self.total is None:
            return Outcome(Fate.REMAPPED, "the Trainer finds it from the step, rightly only if the global batch stays")
        consumed = step * self.total if consumed is None else consumed
        below = self.total // dp * dp
        sizes = [wanted] if wanted else [below, below + dp] if self.changes_at(dp) else [self.total]
        gaps = {size: step * size - consumed for size in sizes if size}
        if not any(gaps.values()):
            return Outcome(Fate.KEPT, f"the Trainer finds it from the step, at a global batch of {self.total}")
        effects = ", and ".join(
            f"at a global batch of {size} it {'skips' if gap > 0 else 'repeats'} {abs(gap)} samples"
            for size, gap in gaps.items()
        )
        remedy = f"; DP {degrees_that_divide(self.total, dp)} keeps it" if self.changes_at(dp) else ""
        return Outcome(Fate.REMAPPED, f"not kept: the Trainer finds it from the step, so {effects}{remedy}")

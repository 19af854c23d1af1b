"""Says how far a run has come, in the same terms for every framework."""

from __future__ import annotations

from dataclasses import dataclass

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.training.schedules import PER_GROUP, Schedule, schedule_in


@dataclass(frozen=True)
class Counters:
    """How far a run has come. None means that the source does not say."""

    step: int | None = None
    schedule: Schedule | None = None
    consumed_samples: int | None = None
    """Each counted once, whatever the topology."""
    global_batch: int | None = None
    sequence_length: int | None = None
    loss_scale: float | None = None

    @property
    def position(self) -> int | None:
        """Where a new scheduler must stand."""
        return self.schedule.position if self.schedule else self.step

    @property
    def schedule_or_step(self) -> Schedule:
        return self.schedule or Schedule(self.step or 0)

    @property
    def batch(self) -> int | None:
        """The global batch as it is recorded, or else as the samples and the steps imply it."""
        step, samples = self.step, self.consumed_samples
        return self.global_batch or (samples // step if step and samples and samples % step == 0 else None)


def torch_counters(source: Checkpoint) -> Counters:
    """Reads the counters of a job that uses torch's own optimizer and scheduler."""
    state = source.state
    saved = {key.removeprefix("0."): value for key, value in (state.scheduler or {}).items()}
    # The entries of a second scheduler, and lists that DCP has opened, fit no other groups.
    heads = {key.partition(".")[0] for key in saved if "." in key}
    schedule = schedule_in(saved, is_whole=not any(head.isdecimal() or head in PER_GROUP for head in heads))
    step = state.updates if state.step is None else state.step
    return Counters(step, schedule, state.consumed_samples, loss_scale=state.loss_scale)

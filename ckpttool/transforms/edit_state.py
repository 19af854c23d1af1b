"""Edits the training state before a resume, for `--lr`, `--step`, `--consumed-samples` and `--skip-samples`."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.state import Edit, Part
from ckpttool.engine.fetch import number
from ckpttool.formats.base import Format
from ckpttool.formats.plan import Request, StateEdits
from ckpttool.formats.registry import format_of
from ckpttool.formats.state_dict.flatten import flattened, joined
from ckpttool.training.counters import Counters
from ckpttool.training.revision import Revision, most_skipped
from ckpttool.transforms.base import Transform

_RECURSIVE = {"T_max", "T_0", "gamma", "total_iters", "_milestones", "num_bad_epochs"}
"""These keys show a torch scheduler that works each rate out from the one before, and not from its position."""


@dataclass(frozen=True)
class EditState(Transform):
    revision: Revision
    edits: tuple[Edit, ...]
    edits_parts: frozenset[Part] = frozenset()

    @staticmethod
    def of(request: Request, checkpoint: Checkpoint, counts: Format) -> EditState:
        """`counts` is the format that can interpret the checkpoint's counters."""
        wanted = request.state_edits
        if Part.OPTIMIZER not in checkpoint.parts:
            raise UsageError(f"{wanted.option} edits a run that goes on, and the source has no optimizer")
        counters, edits = counts.counters_of(checkpoint), []
        revision = Revision(old_step=counters.step, batch=counters.batch)
        if wanted.lr is not None:
            peak = _peak(wanted.lr, checkpoint, counters)
            _require_unopposed(wanted.lr, checkpoint, request)
            revision = replace(revision, rate=wanted.lr / peak)
            least = counters.schedule and counters.schedule.min_lr
            also = f", and a least rate of {revision.scaled(least)}" if least else ""
            note = f"every saved rate is scaled alike; give the job's own settings this peak too{also}"
            edits.append(Edit("peak learning rate", peak, wanted.lr, note))
        if wanted.step is not None:
            step = _movable_step(wanted.step, checkpoint, counters)
            revision = replace(revision, steps=wanted.step - step)
            note = "the scheduler and the optimizer's count move along; the first update may have the saved rate"
            edits.append(Edit("step", step, wanted.step, note))
        if wanted.consumed_samples is not None or wanted.skip_samples is not None:
            before, after = _samples(wanted, checkpoint, counters)
            revision = replace(revision, samples=after - before)
            edits.append(Edit("consumed samples", before, after))
        moves = revision.steps or revision.rate != 1
        parts = {Part.OPTIMIZER: moves, Part.SCHEDULER: moves, Part.STEP: revision.steps, Part.DATA: revision.samples}
        return EditState(revision, tuple(edits), frozenset(part for part in parts if parts[part]))

    def __call__(self, checkpoint: Checkpoint) -> Checkpoint:
        revision, state = self.revision, checkpoint.state
        parameters = {
            name: replace(own, step=revision.step(own.step), settings=revision.of_rates(dict(own.settings)))
            for name, own in state.parameters.items()
        }
        state = replace(
            state,
            step=revision.step(state.step),
            parameters=parameters,
            scheduler=revision(state.scheduler),
            consumed_samples=None if state.consumed_samples is None else state.consumed_samples + revision.samples,
        )
        edited = replace(checkpoint, state=state, edits=(*checkpoint.edits, *self.edits))
        return format_of(checkpoint).revised(edited, revision)

    def answered(self, request: Request) -> Request:
        return replace(request, revision=self.revision)


def _peak(wanted: float, checkpoint: Checkpoint, counters: Counters) -> float:
    """Without a scheduler, the highest of the present rates is the peak."""
    if not 0 < wanted < math.inf:
        raise UsageError("--lr must be above zero")
    rates = (own.settings.get("lr") or 0 for own in checkpoint.state.parameters.values())
    if Part.SCHEDULER not in checkpoint.parts:
        peak = max(rates, default=None)
    elif _named(checkpoint.state.scheduler, "cycle_momentum"):
        # torch's cyclic schedulers start from `base_lrs` and rise. OneCycleLR leaves its peaks in the groups.
        peaks = _named(checkpoint.state.scheduler, "max_lrs") or _named(checkpoint.state.other, "max_lr")
        peak = max(map(number, peaks), default=None)
    else:
        peak = counters.schedule.peak_lr if counters.schedule else None
    if not peak:
        raise UnsupportedError("--lr: the source does not record its peak learning rate; set it in the job instead")
    return float(peak)


def _named(state: Any, name: str) -> list[Any]:
    """Returns the values under this name at any depth. A list gives its members."""
    found = (value for path, value in flattened(state).items() if name in joined(path).split("."))
    return [member for value in found for member in (value if isinstance(value, list) else [value])]


def _require_unopposed(peak: float, checkpoint: Checkpoint, request: Request) -> None:
    """`--set` comes before the source's schedule, and so does `--like` for a target that saves its job's settings."""
    for key in request.settings.keys() & {"lr", "learning_rate"}:
        raise UsageError(f"--lr and --set {key} both give the peak; leave the second out")
    like = request.like
    if like and like.format != checkpoint.format and (theirs := format_of(like)).has_own_settings:
        schedule = theirs.counters_of(like).schedule
        if schedule and schedule.peak_lr not in (None, peak):
            raise UsageError(f"--lr {peak} contradicts --like, whose job has a peak of {schedule.peak_lr}")


def _movable_step(wanted: int, checkpoint: Checkpoint, counters: Counters) -> int:
    if wanted < 0:
        raise UsageError("--step must be at least 0")
    if (step := counters.step) is None:
        raise UnsupportedError("--step: the source records no step")
    if Part.SCHEDULER not in checkpoint.parts:
        return step
    skipped = most_skipped(step) if counters.loss_scale else 0
    if counters.schedule is None or not 0 <= step - counters.schedule.position <= skipped:
        raise UnsupportedError("--step: the source's scheduler does not count its steps, so it cannot move along")
    if any(_named(checkpoint.state.scheduler, key) for key in _RECURSIVE):
        raise UnsupportedError("--step: the source's scheduler works from its last rate, so it cannot move along")
    return step


def _samples(wanted: StateEdits, checkpoint: Checkpoint, counters: Counters) -> tuple[int, int]:
    option = "--consumed-samples" if wanted.skip_samples is None else "--skip-samples"
    if wanted.consumed_samples is not None and wanted.skip_samples is not None:
        raise UsageError("--consumed-samples and --skip-samples both set the data position; give one")
    if checkpoint.state.has_dataloader:
        raise UnsupportedError(f"{option}: the job's dataloader keeps its place in a state of its own")
    if (before := counters.consumed_samples) is None:
        raise UnsupportedError(f"{option}: the source counts no samples; if its job goes by the step, use --step")
    after = before + (wanted.skip_samples or 0) if wanted.consumed_samples is None else wanted.consumed_samples
    if after < 0:
        raise UsageError(f"{option} would leave {after} samples consumed")
    return before, after

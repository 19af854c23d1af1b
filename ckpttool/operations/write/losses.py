"""Says what a write keeps of the six parts of a resume, and refuses to drop one without consent."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Set

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.state import Part
from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.training.optimizers.low_bit import Coder

LOSSES = ("optimizer", "scheduler", "data", "vocab", "all")


def allowed_losses(allowed: str | Iterable[str]) -> frozenset[str]:
    texts = [allowed] if isinstance(allowed, str) else allowed
    losses = frozenset(word.strip().lower() for text in texts for word in text.split(",")) - {Part.RNG.value}
    for loss in losses - set(LOSSES):
        raise UsageError(f"--allow-loss {loss}: use one of {', '.join(LOSSES)}")
    return losses


def outcomes_of(
    source: Checkpoint, taken: Checkpoint, plan: Plan, coder: Coder, edited: Set[Part] = frozenset()
) -> dict[Part, Outcome]:
    """Says what becomes of each part, where the writer was given `taken` of all that the `source` has."""
    had, has = source.parts, taken.parts
    usual = {part: Outcome(Fate.KEPT if part in has else Fate.DROPPED if part in had else Fate.ABSENT) for part in Part}
    told = {part: o for part, o in plan.outcomes.items() if not (o.fate is Fate.ABSENT and part in had)}
    outcomes = usual | {p: o if p in had or o.fate is not Fate.DROPPED else usual[p] for p, o in told.items()}
    for state in dict.fromkeys((*taken.opaque, *(own for own in source.opaque if own.is_decoded))):
        if not state.part or outcomes[state.part].fate is Fate.DROPPED:
            continue
        if not state.is_decoded:
            outcomes[state.part] = Outcome(Fate.COPIED, f"not understood: {state.reason}")
        elif not coder.library:
            outcomes[state.part] = Outcome(Fate.REMAPPED, "dequantised")
        elif coder.cut:
            outcomes[state.part] = Outcome(Fate.REMAPPED, f"dequantised where blocks are cut: {some_of(coder.cut, 2)}")
    for part in (part for part in edited if outcomes[part].fate is Fate.KEPT):
        outcomes[part] = Outcome(Fate.REMAPPED, "; ".join(filter(None, ("edited", outcomes[part].note))))
    return outcomes


def require_consent(outcomes: Mapping[Part, Outcome], source: Checkpoint, request: Request, excused: Set[Part]) -> None:
    """Refuses to drop a part without `--allow-loss`, unless a transform or the choice of an export has `excused` it."""
    # Some formats store counters beside weights alone. At zero they hold nothing to lose.
    state = source.state
    matters = {Part.RNG: False, Part.STEP: state.step, Part.DATA: state.consumed_samples or state.has_dataloader}
    for part, outcome in outcomes.items():
        is_allowed = part in excused or request.allows_loss(part.value)
        if outcome.fate is Fate.DROPPED and matters.get(part, True) and not is_allowed:
            flag = part.value if part.value in LOSSES else "all"
            why = f": {outcome.note}" if outcome.note else ""
            raise UsageError(f"the {part.label} would be lost{why}. To accept that, add --allow-loss {flag}")

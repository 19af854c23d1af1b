"""What a write keeps of the six resume parts, and the consent that dropping one needs."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from ckpttool.formats.plan import Fate, Outcome, Plan, Request
from ckpttool.shards.checkpoint import Checkpoint
from ckpttool.shards.errors import UsageError
from ckpttool.shards.state import Part

LOSSES = ("optimizer", "scheduler", "data", "vocab", "all")


def allowed_losses(allowed: str | Iterable[str]) -> frozenset[str]:
    texts = [allowed] if isinstance(allowed, str) else allowed
    losses = frozenset(word.strip().lower() for text in texts for word in text.split(",")) - {Part.RNG.value}
    for loss in losses - set(LOSSES):
        raise UsageError(f"--allow-loss {loss}: use one of {', '.join(LOSSES)}")
    return losses


def outcomes_of(source: Checkpoint, taken: Checkpoint, plan: Plan) -> dict[Part, Outcome]:
    had, has = source.parts, taken.parts
    usual = {part: Outcome(Fate.KEPT if part in has else Fate.DROPPED if part in had else Fate.ABSENT) for part in Part}
    told = {part: o for part, o in plan.outcomes.items() if not (o.fate is Fate.ABSENT and part in had)}
    return usual | {part: o if part in had or o.fate is not Fate.DROPPED else usual[part] for part, o in told.items()}


def require_consent(outcomes: Mapping[Part, Outcome], source: Checkpoint, request: Request) -> None:
    # Some formats store counters beside weights alone. At zero they hold nothing to lose.
    state = source.state
    matters = {Part.RNG: False, Part.STEP: state.step, Part.DATA: state.consumed_samples or state.has_dataloader}
    for part, outcome in outcomes.items():
        if outcome.fate is Fate.DROPPED and matters.get(part, True) and not request.allows_loss(part.value):
            flag = part.value if part.value in LOSSES else "all"
            why = f": {outcome.note}" if outcome.note else ""
            raise UsageError(f"the {part.label} would be lost{why}. To accept that, add --allow-loss {flag}")

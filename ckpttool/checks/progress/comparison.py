"""Names what happened between two saves, from the tallies of their regions."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property

from ckpttool.checks.progress.regions import Quantity, Region, Tallies, Tally
from ckpttool.checks.progress.stretch import Side, Stretch
from ckpttool.checks.progress.swaps import swapped_files
from ckpttool.checks.progress.symptoms import Sign, Symptom, symptom
from ckpttool.checks.saves.previous import SPARSELY_USED
from ckpttool.checks.tensors.bounds import MARGIN
from ckpttool.checks.tensors.breaches import Breach, beyond_doubt, is_everywhere, joined
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.mapping.tables.usual_names import TASK_HEAD

_WEIGHT_MARGIN = 2
"""Rounding can double an update, and so can Nesterov's momentum."""
_NO_CHANCE = 8
_SKIPPED_IN_A_ROW = 32
_CANNOT = {
    Quantity.WEIGHT: "further than any update could take it",
    Quantity.SQUARE: "faster than a second moment can decay",
    Quantity.RISING: "though it never shrinks",
}


@dataclass
class Comparison:
    now: Side
    before: Side
    paired: Mapping[str, Stretch]
    tallies: Tallies
    was_still: Collection[str] | None
    """The parameters that did not move in the stretch before this one, if there was one."""
    notes: list[str] = field(default_factory=list)
    """What could not be judged, and what looks like a fault and has another cause."""

    def symptoms(self) -> list[Symptom]:
        compared = [tally for own in self.tallies.values() for tally in own.values() if tally.compared]
        if not compared:
            self.notes.append("it shares no tensor with the save before, so nothing was compared")
            return []
        if all(tally.is_unchanged for tally in compared):
            return list(self._repeated())
        if self._has_lost_count():
            return list(self._optimizer_lost("the optimizer counts its updates anew"))
        if cut := {region.name for region, tally in self._of(Quantity.WEIGHT).items() if tally.is_renormalised}:
            self.notes.append(f"rows of {some_of(sorted(cut))} were cut down to one length, as max_norm does")
        broken = [*self._replaced()] or [found for quantity in _CANNOT for found in self._broken(quantity)]
        return [*broken, *self._zeroed(), *self._halted()]

    @cached_property
    def still(self) -> set[str]:
        """Returns the parameters of which no weight moved."""
        return self._unchanged(Quantity.WEIGHT)

    def _of(self, quantity: Quantity) -> dict[Region, Tally]:
        return {
            region: own[quantity] for region, own in self.tallies.items() if quantity in own and own[quantity].compared
        }

    def _unchanged(self, quantity: Quantity) -> set[str]:
        tallies = self._of(quantity)
        return {region.name for region in tallies} - {region.name for region, tally in tallies.items() if tally.changed}

    def _keys(self, quantity: Quantity, regions: Iterable[Region]) -> list[str]:
        return [tensor.key for region in regions if (tensor := quantity.of(self.now.parameters[region.name]))]

    def _repeated(self) -> Iterator[Symptom]:
        now, before = self.now.checkpoint.state, self.before.checkpoint.state
        steps = 0 if now.step is None or before.step is None or now.step_is_named else now.step - before.step
        may_skip = _SKIPPED_IN_A_ROW if now.loss_scale or before.loss_scale else 1
        has_learned = any(tally.nonzero for tally in self._of(Quantity.MEAN).values()) or not self.now.has_state
        if 0 < steps <= may_skip or not has_learned:
            self.notes.append("nothing changed since the save before, as when an overflow makes the optimizer skip")
        else:
            message = (
                "it holds the same weights and optimizer state as the save before, so nothing was learned in between"
            )
            yield symptom(Sign.SAVE_REPEATED, message, self.now.has_state and self.before.has_state)

    def _has_lost_count(self) -> bool:
        """Tells whether the optimizer began again. With a loss scale, a count that lags may be skipped steps."""
        now, before = self.now.checkpoint.state, self.before.checkpoint.state
        if now.updates is None or not before.updates or not (self.now.has_state and self.before.has_state):
            return False
        steps = 0 if self.now.step is None or self.before.step is None else self.now.step - self.before.step
        if now.updates == before.updates:  # some frameworks keep no count up to date
            return now.updates == steps and before.updates == self.before.step
        is_anew = now.updates <= steps and before.updates > (_SKIPPED_IN_A_ROW if now.loss_scale else 2)
        # A trainer's step may count micro-batches, tokens, or the updates of several optimizers.
        pace = before.updates / max(self.before.step or 0, before.updates)
        goes_on = now.updates > pace * steps + before.updates / 2
        return now.updates < before.updates or (is_anew and not goes_on)

    def _optimizer_lost(self, evidence: str, breaches: Collection[Breach] = ()) -> Iterator[Symptom]:
        now, before = self.now.checkpoint.state.updates, self.before.checkpoint.state.updates
        if self.now.parameters.keys() > self.before.parameters.keys():
            self.notes.append("the optimizer was made anew with more parameters, as when layers are unfrozen")
            return
        counts = f" ({now} now, and {before} in the save before)" if not breaches else ""
        message = f"{evidence}{counts}: a resume lost the optimizer's state" + ", or misplaced it" * bool(breaches)
        tensors = [breach.name for breach in breaches] or self._keys(Quantity.MEAN, self.tallies)
        yield symptom(Sign.OPTIMIZER_LOST, message, True, tensors)

    def _breaches(self, quantity: Quantity, margin: float = 1) -> tuple[list[Breach], bool]:
        """Returns the breaches of a quantity's bound, and whether they are everywhere."""
        judged = {region: tally for region, tally in self._of(quantity).items() if tally.is_bounded}
        breaches = joined(breach for tally in judged.values() for breach in tally.breaches if breach.excess > margin)
        return breaches, is_everywhere(breaches, len({r.name for r in judged}), len({r.file for r in judged}))

    def _replaced(self) -> Iterator[Symptom]:
        """Explains a bound that fails in whole files."""
        found = {quantity: self._breaches(quantity, MARGIN) for quantity in _CANNOT}
        swapped = {file for quantity, (own, _) in found.items() for file in swapped_files(quantity, own, self.paired)}
        breaches = [breach for own, _ in found.values() for breach in own]
        if swapped:
            message = "ranks hold each other's shards: what each has can follow only from what the other had"
            yield symptom(Sign.SHARDS_SWAPPED, message, True, (b.name for b in breaches if b.file in swapped), swapped)
        elif found[Quantity.SQUARE][1] and found[Quantity.WEIGHT][1]:
            message = (
                "neither weights nor moments follow from the save before: shards changed places, or are another run's"
            )
            yield symptom(Sign.SHARDS_SWAPPED, message, True, (b.name for b in breaches), (b.file for b in breaches))
        elif found[Quantity.SQUARE][1] or found[Quantity.RISING][1]:
            yield from self._optimizer_lost("second moments shrank all over, faster than they can decay", breaches)

    def _broken(self, quantity: Quantity) -> Iterator[Symptom]:
        breaches, everywhere = self._breaches(quantity, 1 if quantity is Quantity.WEIGHT else MARGIN)
        zero = {breach for tally in self._of(quantity).values() if _is_zero(tally) for breach in tally.breaches}
        certain = [] if everywhere else breaches
        if quantity is Quantity.WEIGHT:
            certain = beyond_doubt(certain, len({region.file for region in self.tallies}), _WEIGHT_MARGIN)
            if any(breach.excess > _WEIGHT_MARGIN for breach in set(breaches) - zero - set(certain)):
                self.notes.append(
                    "weights moved further than the saved learning rates allow in too many places to judge"
                )
            certain = sorted({*certain, *zero})  # no learning rate explains a block of zeros
        for is_zero, own in grouped(certain, zero.__contains__).items():
            worst, count = max(own, key=lambda breach: breach.excess), sum(breach.elements for breach in own)
            message = f"element {list(worst.position)} of {worst.name} went {worst.detail}, {_CANNOT[quantity]}"
            message += f"; {count:,} elements did" * (count > 1)
            if is_zero:
                message = f"whole shards of a {quantity.value} are zero: {message}"
            sign = Sign.SHARDS_ZERO if is_zero else Sign.BOUND_BROKEN
            yield symptom(sign, message, True, (breach.name for breach in own), (breach.file for breach in own))

    def _zeroed(self) -> Iterator[Symptom]:
        """Finds first moments of zero. A gradient that raised the second moment has left one."""
        risen = {region for region, tally in self._of(Quantity.SQUARE).items() if tally.risen >= _NO_CHANCE}
        means = self._of(Quantity.MEAN)
        if zero := [r for r in means if r in risen and not means[r].nonzero and not SPARSELY_USED.search(r.name)]:
            message = "whole shards of a first moment are zero, though their second moment shows gradients"
            yield symptom(Sign.SHARDS_ZERO, message, True, self._keys(Quantity.MEAN, zero), (r.file for r in zero))

    def _halted(self) -> Iterator[Symptom]:
        """Finds what should have changed and has not: some ranks' shards, or whole parameters."""
        stale: list[tuple[str, Region]] = []
        stopped: dict[Region, bool] = {}
        for quantity in (Quantity.WEIGHT, Quantity.MEAN, Quantity.SQUARE):
            tallies, whole = self._of(quantity), self._unchanged(quantity)
            moving = {region.file for region, tally in tallies.items() if tally.changed}
            for region, tally in tallies.items():
                stretch, due = (
                    self.paired[region.name],
                    tally.sure_to_move if quantity is Quantity.WEIGHT else tally.alive,
                )
                if tally.changed or due < _NO_CHANCE or SPARSELY_USED.search(region.name):
                    continue
                was_updated = bool(stretch.updates)
                if region.name not in whole or (was_updated and moving and region.file not in moving):
                    stale += ((key, region) for key in self._keys(quantity, [region]))
                elif quantity is Quantity.WEIGHT or region.name in self.still:
                    stopped[region] = stopped.get(region, False) or quantity is Quantity.WEIGHT
                elif was_updated:
                    stale += ((key, region) for key in self._keys(quantity, [region]))
        if stale:
            message = "shards are the same as in the save before, though updates have changed the rest"
            yield symptom(Sign.SHARDS_STALE, message, True, (key for key, _ in stale), (r.file for _, r in stale))
        if idle := self._idle_heads({region.name for region in stopped}):
            stopped = {region: is_proved for region, is_proved in stopped.items() if region.name not in idle}
            self.notes.append(f"{some_of(sorted(idle))} had no gradient, as in a head that no batch has used")
        yield from self._stopped({**dict.fromkeys(self._at_rate_zero(), False), **stopped})

    def _idle_heads(self, names: set[str]) -> set[str]:
        """Picks those that the optimizer has passed over with their whole head, while it trained another head."""
        heads = {r.name: match[0] for r in self._of(Quantity.WEIGHT) if (match := TASK_HEAD.match(r.name))}
        trained = {head for name, head in heads.items() if name not in self.still}
        passed_over = names & heads.keys() & self._unchanged(Quantity.MEAN)
        return {name for name in passed_over if trained and heads[name] not in trained}

    def _at_rate_zero(self) -> Iterator[Region]:
        """Yields what has moved before, and now has no learning rate while others have."""
        if self.was_still is not None and any(stretch.rates[1] for stretch in self.paired.values()):
            idle = {name for name in self.still if self.paired[name].now.setting("lr") == 0}
            yield from (r for r in self.tallies if r.name in idle and not SPARSELY_USED.search(r.name))

    def _stopped(self, regions: Mapping[Region, bool]) -> Iterator[Symptom]:
        for is_proved, own in grouped(
            (r for r in regions if r.name not in (self.was_still or ())), regions.get
        ).items():
            why = (
                "though its moments and its learning rate call for it"
                if is_proved
                else "as if it were frozen or cut off from the loss"
            )
            message = f"a parameter that was being trained has not moved since the save before, {why}"
            tensors = [f"model/{region.name}" for region in own]
            yield symptom(Sign.PARAMETER_STOPPED, message, bool(is_proved), tensors, (r.file for r in own))


def _is_zero(tally: Tally) -> bool:
    return not tally.nonzero and tally.elements >= _NO_CHANCE

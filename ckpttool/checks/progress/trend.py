"""Sums a save up in a few figures, and finds a run that has left its own trend. Nothing here is a proof."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckpttool.checks.progress.regions import Quantity, Region, Tallies, Tally
from ckpttool.checks.progress.stretch import Side
from ckpttool.checks.progress.symptoms import Sign, Symptom, symptom
from ckpttool.core.grouping import grouped

_LAYER = re.compile(r"(?:^|\.)(\d{1,6})\.")
OUTSIDE_LAYERS = "other"
_WEIGHTS_GROW, _UPDATES_GROW, _GRADIENTS_GROW, _ONE_GRADIENT_GROWS = 30, 10, 100, 1000
_FEW = 8


def layer_of(name: str) -> str:
    """Takes the first number in a tensor's name for its layer."""
    return str(int(match[1])) if (match := _LAYER.search(name)) else OUTSIDE_LAYERS


@dataclass(frozen=True)
class Figures:
    """Root mean squares and extremes of some parameters. None stands for what a save lacks, or is not finite."""

    weight: float | None = None
    update: float | None = None
    """Of the change since the save before."""
    first_moment: float | None = None
    gradient: float | None = None
    """The root of the mean second moment, with its bias corrected."""
    largest_weight: float | None = None
    largest_gradient: float | None = None


@dataclass(frozen=True)
class Trend:
    """The highest figures of a run so far."""

    update: float = 0.0
    update_per_step: float = 0.0
    gradient: float = 0.0
    largest_gradient: float = 0.0

    def after(self, figures: Figures, steps: int | None) -> Trend:
        update = figures.update or 0.0
        new = (update, update / (steps or 1), figures.gradient or 0.0, figures.largest_gradient or 0.0)
        return Trend(*map(max, vars(self).values(), new))


def figures_of(side: Side, tallies: Tallies, regions: Iterable[Region]) -> Figures:
    regions = list(regions)
    weights, means, squares = (
        [
            (tallies[region][quantity], _correction(side, region, quantity))
            for region in regions
            if quantity in tallies[region]
        ]
        for quantity in (Quantity.WEIGHT, Quantity.MEAN, Quantity.SQUARE)
    )

    def root_mean(own: Sequence[tuple[Tally, float]]) -> float | None:
        return _root(sum(tally.total / share for tally, share in own), sum(tally.elements for tally, _ in own))

    return Figures(
        weight=root_mean(weights),
        update=_root(sum(tally.total_change for tally, _ in weights), sum(tally.compared for tally, _ in weights)),
        first_moment=root_mean(means),
        gradient=root_mean(squares),
        largest_weight=_root(max((tally.largest * tally.largest for tally, _ in weights), default=-1)),
        largest_gradient=_root(max((tally.largest / share for tally, share in squares), default=-1)),
    )


def by_layer(side: Side, tallies: Tallies) -> dict[str, Figures]:
    return {
        layer: figures_of(side, tallies, own) for layer, own in grouped(tallies, lambda r: layer_of(r.name)).items()
    }


def _correction(side: Side, region: Region, quantity: Quantity) -> float:
    own = side.parameters[region.name]
    return (
        1 - own.decays.second**own.state.step if quantity is Quantity.SQUARE and own.decays and own.state.step else 1.0
    )


def _root(total: float, count: int = 1) -> float | None:
    return math.sqrt(total / count) if count and 0 <= total < math.inf else None


def off_trend(now: Side, before: Side, tallies: Tallies, trend: Trend) -> Iterator[Symptom]:
    """Judges only what both saves train, since layers that are unfrozen bring gradients of their own size."""
    shared = {region: own for region, own in tallies.items() if region.name in before.parameters}
    squares = {region: own[Quantity.SQUARE] for region, own in shared.items() if Quantity.SQUARE in own}
    limit = (_ONE_GRADIENT_GROWS * trend.largest_gradient) ** 2 or math.inf
    spiked = [r for r, tally in squares.items() if tally.largest / _correction(now, r, Quantity.SQUARE) > limit]
    names = {region.name for region in spiked}
    if 0 < len(names) <= _FEW and 2 * len(names) < len({region.name for region in squares}):
        message = (
            f"a second moment has reached {max(squares[r].largest for r in spiked):.3g}, as from a gradient over "
            f"{_ONE_GRADIENT_GROWS:,} times any before; its weights will hardly move"
        )
        keys = (square.key for region in spiked if (square := now.parameters[region.name].square))
        yield symptom(Sign.MOMENT_SPIKE, message, False, keys, (region.file for region in spiked))
    elif why := _divergence(now, before, shared, trend):
        moved = sorted(shared, key=lambda r: -shared[r].get(Quantity.WEIGHT, Tally()).total_change)
        yield symptom(Sign.DIVERGED, f"the run has diverged: {why}", False, (f"model/{r.name}" for r in moved[:_FEW]))


def _divergence(now: Side, before: Side, tallies: Mapping[Region, Mapping[Quantity, Tally]], trend: Trend) -> str:
    figures = figures_of(now, tallies, tallies)
    if trend.gradient and (growth := (figures.gradient or 0) / trend.gradient) >= _GRADIENTS_GROW:
        return f"gradients are {growth:,.0f} times as large as in any earlier save"
    # A norm's gain is near 1 and would hide the matrices. One wild element is a breach of a bound, and no divergence.
    is_matrix = {name for name, own in now.parameters.items() if own.weight and len(own.weight.shape) > 1}
    matrices = [own[Quantity.WEIGHT] for r, own in tallies.items() if r.name in is_matrix and Quantity.WEIGHT in own]
    matrices = [tally for tally in matrices if tally.total_before and tally.total > 2 * tally.largest * tally.largest]
    old, new, change = (sum(getattr(t, name) for t in matrices) for name in ("total_before", "total", "total_change"))
    if not old or change < old:
        return ""
    if (growth := math.sqrt(new / old)) >= _WEIGHTS_GROW:
        return f"the weights are {growth:,.0f} times as large as in the save before"
    steps = 1 if now.step is None or before.step is None else now.step - before.step
    usual = max(trend.update, trend.update_per_step * steps)
    rates = [max((own.setting("lr") or 0.0 for own in side.parameters.values()), default=0.0) for side in (before, now)]
    is_warming_up = rates[0] < (before.peak_rate or 0.0) >= rates[1] > rates[0]
    update = math.sqrt(change / sum(tally.compared for tally in matrices))
    if usual and not is_warming_up and update >= _UPDATES_GROW * usual:
        return f"the weights moved by more than their own size, {update / usual:,.0f} times as far as ever before"
    return ""

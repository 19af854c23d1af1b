"""Cut a pipeline into other stages.

DeepSpeed saves neither how it cut the layers nor how many there were: one that is only a function, as a tied head is,
leaves no file. Both are inferred from the saved stages, and asked for where that leaves a choice.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from math import inf

from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.grouping import grouped
from ckpttool.formats.deepspeed.layout.job import TIED, Group, Pipeline, owner_of
from ckpttool.formats.deepspeed.write.settings import ZeroDraft

_METHODS = ("uniform", "parameters")
_MOST_TRAILING_FUNCTIONS = 3

Borders = tuple[int, ...]


@dataclass(frozen=True)
class _Layers:
    """A guess at the list that the `PipelineModule` was made from."""

    owners: Sequence[str | None]
    trained: Mapping[str, int]
    """Trained elements by owner."""

    def borders(self, method: str, stages: int) -> Borders:
        if method == "uniform" or len(self.owners) <= stages:
            return (0, *(even_split(len(self.owners), stages, stage)[1] for stage in range(stages)))
        return balanced_borders([self.trained.get(owner or "", 0) for owner in self.owners], stages)

    def stages(self, borders: Borders) -> tuple[tuple[str, ...], ...]:
        held = (dict.fromkeys(filter(None, self.owners[start:stop])) for start, stop in itertools.pairwise(borders))
        return tuple(tuple(sorted(owners, key=lambda owner: not owner.startswith(TIED))) for owners in held)

    def training(self, stages: Sequence[Sequence[str]]) -> list[list[str]]:
        return [[owner for owner in owners if owner in self.trained] for owners in stages]

    def trained_on(self, method: str, stages: int) -> list[list[str]]:
        return self.training(self.stages(self.borders(method, stages)))


def balanced_borders(weights: Sequence[int], parts: int) -> Borders:
    """`partition_method="parameters"`: each prefix keeps the cut whose heaviest and lightest parts differ least.

    That is not always the best cut of the whole, but it is DeepSpeed's, down to the later border winning a tie.
    """
    sums = list(itertools.accumulate(weights, initial=0))
    best: dict[int, tuple[float, float, Borders]] = {0: (0, inf, (0,))}
    for _ in range(parts):
        longer: dict[int, tuple[float, float, Borders]] = {}
        for start, (heaviest, lightest, borders) in best.items():
            for stop in range(start + 1, len(sums)):
                weight = sums[stop] - sums[start]
                high, low = max(heaviest, weight), min(lightest, weight)
                if stop not in longer or high - low <= longer[stop][0] - longer[stop][1]:
                    longer[stop] = (high, low, (*borders, stop))
        best = dict(sorted(longer.items()))
    return best[len(weights)][2]


def repartition(
    saved: Pipeline, groups: Sequence[Group], sizes: Mapping[str, int], pp: int, draft: ZeroDraft
) -> Pipeline:
    """`sizes` has the elements of each trained parameter."""
    if saved.orders != tuple(saved.order_on(stage, groups) for stage in range(len(saved.stages))):
        raise UnsupportedError("the optimizer does not follow the pipeline's order, so its other stages are not known")
    trained = {owner: sum(map(sizes.__getitem__, own)) for owner, own in grouped(sizes, owner_of).items()}
    layers, method, borders = _choose(saved, trained, pp, draft)
    stages = layers.stages(borders)
    if trained and (idle := [stage for stage, owners in enumerate(layers.training(stages)) if not owners]):
        most = max(n for n in range(1, pp) if all(layers.trained_on(method or "uniform", n)))
        raise UsageError(f"stage {idle[0]} of {pp} would have no parameter to train; use PP {most} or fewer")
    pipeline = replace(saved, stages=stages)
    pipeline = replace(pipeline, orders=tuple(pipeline.order_on(stage, groups) for stage in range(pp)))
    counts = ", ".join(str(stop - start) for start, stop in itertools.pairwise(borders))
    tied = [str(n) for n, owner in enumerate(layers.owners) if owner and n not in saved.files]
    assumption = f"the PipelineModule has {len(layers.owners)} layers, cut into {counts}"
    assumption += f", and layer {', '.join(tied)} is the second use of a tied module" if tied else ""
    if pp > 1:
        draft.assume(f"{assumption} (--set pipeline_layers=N or --pp-layout if not)")
    if method:
        draft.launch["partition_method"] = method
    return pipeline


def _choose(
    saved: Pipeline, trained: Mapping[str, int], pp: int, draft: ZeroDraft
) -> tuple[_Layers, str | None, Borders]:
    asked, count = draft.given.partition_method, draft.given.pipeline_layers
    count = sum(draft.request.pp_layout) if draft.request.pp_layout else count
    guesses = list(_guesses(saved, trained, count))
    fitting = [(layers, methods) for layers in guesses if (methods := _explaining(layers, saved))]
    layers, methods = fitting[0] if fitting else (guesses[0], [])
    if draft.request.pp_layout:
        return layers, None, tuple(itertools.accumulate(draft.request.pp_layout, initial=0))
    if pp == 1:
        return layers, None, (0, len(layers.owners))
    if asked:
        layers = next((layers for layers, methods in fitting if asked in methods), layers)
        return layers, asked, layers.borders(asked, pp)
    # A pipeline with functions between its layers may well end in some.
    rivals = fitting if len(saved.files) <= max(saved.files) else fitting[:1]
    outcomes = {repr(own.trained_on(method, pp)) for own, fit in rivals for method in fit}
    if len(outcomes) != 1:
        found = "neither fits the saved stages"
        if outcomes:
            found = "both fit" if len({m for _, fit in rivals for m in fit}) > 1 else "several numbers of layers fit"
            found += f" the saved stages, and differ at PP {pp}"
        raise UsageError(
            f"DeepSpeed does not record how a pipeline is cut; of uniform and parameters, {found}. "
            f"Use --set partition_method=uniform or parameters, or --pp-layout with the {len(layers.owners)} layers"
        )
    return layers, " or ".join(methods), layers.borders(methods[0], pp)


def _explaining(layers: _Layers, saved: Pipeline) -> list[str]:
    return [m for m in _METHODS if layers.trained_on(m, len(saved.stages)) == layers.training(saved.stages)]


def _guesses(saved: Pipeline, trained: Mapping[str, int], count: int | None) -> Iterator[_Layers]:
    """Shortest first. A module that is tied, yet has one file, is taken to be used again after the last file."""
    filed = [saved.files.get(number) for number in range(max(saved.files, default=-1) + 1)]
    again = [owner for owner in filed if owner and owner.startswith(TIED) and filed.count(owner) == 1]
    least = len(filed) + len(again)
    if count is not None and count < least:
        raise UsageError(
            f"the PipelineModule has at least {least} layers, not {count}: count the embedding, the last norm, "
            "the head and every function as well"
        )
    for total in range(least, least + _MOST_TRAILING_FUNCTIONS + 1) if count is None else [count]:
        yield _Layers([*filed, *again, *[None] * (total - least)], trained)

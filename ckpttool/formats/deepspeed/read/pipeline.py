"""A `PipelineModule`'s weights, which lie in one file for each layer, under names without the layer's own."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import DamagedError, UnsupportedError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.core.limits import FILES, LAYERS
from ckpttool.formats.common.reading import stop_at
from ckpttool.formats.deepspeed import names
from ckpttool.formats.deepspeed.layout.job import TIED, Pipeline, owner_of
from ckpttool.formats.deepspeed.read.context import Reading, looks_like
from ckpttool.formats.deepspeed.read.unnamed_state import Match, Nameless, UnknownOrderError, find_order

USUAL_TIE = f"{TIED}embed"

Layer = Mapping[str, Array]


@dataclass
class Layers:
    """The layer files of one tensor-parallel rank."""

    by_number: dict[int, Layer]
    tp_rank: int | None
    ties: dict[int, str] = field(default_factory=dict)
    """The layers whose file holds a tied module."""

    @property
    def first_gap(self) -> int:
        return next(number for number in itertools.count() if number not in self.by_number)

    def owner(self, number: int) -> str:
        return self.ties.get(number, str(number))

    def weights(self, owners: Iterable[str]) -> dict[str, Array]:
        first = {self.owner(number): layer for number, layer in reversed(self.by_number.items())}
        return {f"{owner}.{key}": array for owner in owners for key, array in first.get(owner, {}).items()}

    def copies(self) -> list[tuple[str, Array]]:
        """The second and later files of tied modules."""
        first = {owner: number for number, owner in sorted(self.ties.items(), reverse=True)}
        later = [(number, owner) for number, owner in self.ties.items() if number != first[owner]]
        return [(f"{owner}.{key}", array) for number, owner in later for key, array in self.by_number[number].items()]

    def missing(self, reading: Reading, number: int, cause: str) -> Finding:
        return Finding(Code.FILE_MISSING, cause, reading.folder.path_of(names.layer_file(number, self.tp_rank)))


def read_layers(reading: Reading, tp: int) -> list[Layers]:
    found = {(int(m[1]), int(m[2]) if m[2] else None): file for m, file in names.matching(names.LAYER, reading.folder)}
    # A pipeline with a model axis numbers its files even when that axis has one rank.
    numbered = tp > 1 or (bool(found) and all(rank is not None for _, rank in found))
    tp_ranks: list[int | None] = [*range(tp)] if numbered else [None]
    numbers = sorted({number for number, rank in found if rank in tp_ranks})
    LAYERS.check(max(numbers, default=-1) + 1, reading.folder.path)
    FILES.check(len(numbers) * tp, reading.folder.path)
    if missing := [place for place in itertools.product(numbers, tp_ranks) if place not in found]:
        paths = (reading.folder.path_of(names.layer_file(*place)) for place in missing)
        raise DamagedError(*(Finding(Code.FILE_MISSING, "is missing", path) for path in paths))
    stale = "is left from another save, and DeepSpeed would take it for a part of this layer"
    reading.findings += [Finding(Code.FILE_STALE, stale, f.path) for (_, r), f in found.items() if r not in tp_ranks]
    ranks = []
    for rank in tp_ranks:
        layers = {number: reading.load(found[number, rank]) for number in numbers}
        for number, layer in layers.items():
            if odd := [key for key, value in layer.items() if not isinstance(value, Array)]:
                raise UnsupportedError(f"{found[number, rank].path} holds {odd[0]}, which is no tensor")
        ranks.append(Layers(dict(layers), rank))
    return ranks


def find_ties(reading: Reading, layers: Layers, trained: Mapping[str, Array]) -> dict[int, str]:
    """Nothing says which file a tied module is in. It is one that no trained layer claims, and that has its tensors.

    `trained` has the master of every trained parameter of this tensor-parallel rank.
    """
    by_owner = nested((owner_of(name), name.removeprefix(f"{owner_of(name)}."), a) for name, a in trained.items())
    lost = (int(owner) for owner in by_owner if owner.isdecimal() and int(owner) not in layers.by_number)
    stop_at(layers.missing(reading, number, "is missing") for number in lost)
    ties: dict[int, str] = {}
    for owner, masters in by_owner.items():
        if owner.isdecimal():
            continue
        if not owner.startswith(TIED):
            raise UnsupportedError(f"the pipeline trains {owner}, which belongs to none of its layers")
        fitting = [
            number
            for number, layer in layers.by_number.items()
            if str(number) not in by_owner
            and number not in ties
            and all(key in layer and layer[key].shape == master.shape for key, master in masters.items())
        ]
        if not fitting:
            cause = f"is missing, and no other layer file holds {owner}"
            raise DamagedError(layers.missing(reading, layers.first_gap, cause))
        if len(fitting) > 1 and reading.options.resolve:
            key = max(masters, key=lambda key: masters[key].size)
            fitting = [n for n in fitting if looks_like(masters[key], layers.by_number[n][key])] or fitting[:1]
        elif len(fitting) > 1:
            reading.unresolved, fitting = True, fitting[:1]
        ties |= dict.fromkeys(fitting, owner)
    return ties


def describe(layers: Layers, held: Sequence[Iterable[str]]) -> Pipeline:
    """From the names that each stage is known to hold. A frozen layer goes with the one before it."""
    stages = [dict.fromkeys(map(owner_of, stage)) for stage in held]
    stage_of = {owner: index for index, owners in enumerate(stages) for owner in owners}
    stage = 0
    for number in layers.by_number:
        if number not in layers.ties:
            stage = stage_of.get(str(number), stage)
        if layers.owner(number) not in stage_of:
            stages[stage][layers.owner(number)] = None
    ordered = [sorted(owners, key=lambda owner: int(owner) if owner.isdecimal() else -1) for owners in stages]
    return Pipeline({number: layers.owner(number) for number in layers.by_number}, tuple(map(tuple, ordered)))


def find_stage_orders(
    reading: Reading, layers: Layers, stages: Sequence[Nameless], paths: Sequence[str]
) -> list[Match] | None:
    """At stage 0 not even the borders are saved: each stage gets the fewest further layers that explain its state.

    A stage that they do not explain may share the first layer, as a tied head does. That is noted in `layers.ties`.
    """
    first = next((number for number, layer in layers.by_number.items() if layer), None)
    for ties in ({}, {first: USUAL_TIE}) if first is not None else ():
        layers.ties = ties
        matches = _walk_stages(reading, layers, stages)
        if len(matches) == len(stages):
            if ties:
                reading.assume(f"stage 0 does not record the key of the tied layer {first}; it is named {USUAL_TIE}")
            return matches
    layers.ties = {}
    stored = sum(weight.size for layer in layers.by_number.values() for weight in layer.values())
    if sum(state.elements for state in stages) > stored and reading.options.resolve:
        raise DamagedError(layers.missing(reading, layers.first_gap, "is missing: more is trained than the files hold"))
    if reading.options.resolve:
        raise UnknownOrderError(
            f"{paths[len(_walk_stages(reading, layers, stages))]} stores optimizer state without names, and it fits "
            "no layers in module order; list the trained parameters in the optimizers' order in --param-order FILE"
        )
    return None


def _walk_stages(reading: Reading, layers: Layers, stages: Sequence[Nameless]) -> list[Match]:
    left = [str(number) for number in layers.by_number if number not in layers.ties]
    matches: list[Match] = []
    for index, state in enumerate(stages):
        is_last = index == len(stages) - 1
        tied = list(layers.ties.values()) if is_last or not index else []
        for count in [len(left)] if is_last else range(len(left) + 1):
            if match := find_order(reading, state, layers.weights([*tied, *left[:count]])):
                matches.append(match)
                left = left[count:]
                break
        else:
            break
    return matches

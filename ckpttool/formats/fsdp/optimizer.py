"""The ranks' raw optimizer state dicts, as moments under the names and in the shapes of their weights."""

from __future__ import annotations

from collections.abc import Collection, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from enum import Enum
from math import prod
from typing import Any

from ckpttool.containers.pickle.plain import plain
from ckpttool.containers.pickle.walk import holds_tensors
from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.tiling import concatenate
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import DamagedError, UsageError
from ckpttool.core.findings import Code, Finding
from ckpttool.core.grouping import nested
from ckpttool.core.state import ParameterState, Part
from ckpttool.core.tensors import Tensor
from ckpttool.engine.fetch import number
from ckpttool.formats.common.agreement import disagreements
from ckpttool.formats.common.interleaving import first_and_last_match
from ckpttool.formats.common.opaque import NOT_BY_ELEMENT, OWN_SCALARS, Unknown, other_entries
from ckpttool.formats.common.reading import stop_at
from ckpttool.formats.common.shards import Assembled, as_tiles
from ckpttool.formats.fsdp.flat_parameters import Names, Span, possible_units, spans_that_fit
from ckpttool.formats.fsdp.shares import Share, assembled
from ckpttool.formats.state_dict.optimizer import IN_MODULE_ORDER, NAMELESS
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.optimizers.builtin import FOLLOW_THE_STEP
from ckpttool.training.optimizers.registry import must_fit_weight
from ckpttool.training.optimizers.state import group_remarks, hyperparameter_names, parameter_state

Slot = Any
"""A key of the optimizer's `state`: usually a number."""

_NAMELESS_FLAT = "the optimizer's flat parameters fit no wrapping of the model, so they keep their numbers for names"


class Packing(Enum):
    LIKE_WEIGHTS = "FSDP2: a moment is placed as its weight is"
    FLAT = "FSDP1: a wrapped module's parameters are joined, padded and cut evenly"
    SLICED = "FSDP1 with use_orig_params: each parameter has whatever slice falls to the rank"


@dataclass(frozen=True)
class Candidates:
    """What the model's files say about the parameters."""

    shapes: Mapping[str, Shape]
    orders: Sequence[Sequence[str]]
    """The parameters in module order, likeliest first: a head that is stored twice may or may not be one."""
    units: Sequence[str]
    is_fsdp1: bool
    shards: int | None


@dataclass(frozen=True)
class Optimizer:
    packing: Packing
    names: Mapping[Slot, Names]
    """Empty if the slots could not be named."""
    fields: Mapping[Slot, Mapping[str, Any]]
    """The state of each slot, from the first rank that has any."""
    spans: Mapping[str, Span] | None
    """For sliced state, where the files settle them."""
    tensors: Sequence[Tensor]
    parameters: Mapping[str, ParameterState]
    findings: Sequence[Finding]
    assumptions: Sequence[str]
    unknown: Sequence[Unknown]


def read_optimizer(saved: Mapping[str, Any], model: Candidates, order: Sequence[str] | None) -> Optimizer:
    """`saved` goes by file, in the order of the ranks."""
    ranks = _Ranks(saved, model)
    findings = [*ranks.disagreements(), *group_remarks(ranks.groups)]
    if not ranks.is_by_element():
        return Optimizer(Packing.LIKE_WEIGHTS, {}, {}, None, (), {}, findings, (), list(ranks.as_unknown()))
    packing, names, assumptions = ranks.named(order)
    if packing is not Packing.SLICED and (unequal := list(ranks.unequal_layouts(packing))):
        raise DamagedError(*findings, *unequal)
    tensors: list[Tensor] = []
    parameters: dict[str, ParameterState] = {}
    keys = hyperparameter_names({role for slot in ranks.state for role in ranks.roles(slot)})
    first = {slot: {name: _any(held) for name, held in own.items()} for slot, own in ranks.state.items()}
    known: dict[Slot, Collection[str]] = {}
    for group in ranks.groups:
        for slot in group["params"]:
            fields = first.get(slot, {})
            state = parameter_state(group, fields.get("step", group.get("step")), keys, fields)
            own = names.get(slot, (str(slot),) if fields or state.keeps_nothing else ())
            parameters |= dict.fromkeys(own, state)
            known[slot] = state.scalars
            for role in ranks.roles(slot):
                if packing is Packing.LIKE_WEIGHTS:
                    wholes = [assembled(f"{role}/{own[0]}", ranks.state[slot][role])]
                else:
                    wholes = _unpacked(ranks.joined(slot, role), [model.shapes[name] for name in names.get(slot, ())])
                tensors += [Tensor(role, n, w.array, replicas=w.replicas) for n, w in zip(own, wholes, strict=True)]
    spans = ranks.spans(names) if packing is Packing.SLICED and names else None
    unknown = list(ranks.scalars(known))
    return Optimizer(packing, names, first, spans, tensors, parameters, findings, assumptions, unknown)


def _unpacked(copies: Sequence[Array], shapes: Sequence[Shape]) -> list[Assembled]:
    """The parameters of a flat tensor, without the padding at its end."""
    wholes, start = [], 0
    for shape in shapes or [copies[0].shape]:
        first, *others = (reshape(narrow(flat, 0, start, start + prod(shape)), shape) for flat in copies)
        wholes.append(Assembled(first, as_tiles(*others)))
        start += prod(shape)
    return wholes


def matched(
    groups: Sequence[Sequence[Slot]], sizes: Mapping[Slot, Hashable], candidates: Mapping[Names, Hashable]
) -> dict[Slot, Names] | None:
    """Each group takes candidates in their order. None unless exactly one choice gives the slots their `sizes`."""
    if len(groups) == 1 and len(groups[0]) == len(candidates):
        named = dict(zip(groups[0], candidates, strict=True))
        return named if all(candidates[named[slot]] == size for slot, size in sizes.items()) else None
    named = {}
    for group in groups:
        slots = [slot for slot in group if slot in sizes]
        found = first_and_last_match(slots, list(candidates), lambda names, slot: candidates[names] == sizes[slot])
        if not found or found[0] != found[-1]:
            return None
        named |= zip(slots, found[0], strict=True)
    return named if len(set(named.values())) == len(named) else None


class _Ranks:
    def __init__(self, saved: Mapping[str, Any], model: Candidates) -> None:
        self._saved, self._model, self._paths = saved, model, list(saved)
        self.groups: list[dict[str, Any]] = saved[self._paths[0]]["param_groups"]
        self._members = [group["params"] for group in self.groups]
        states = ((slot, path, fields) for path, own in saved.items() for slot, fields in own["state"].items())
        self.state: dict[Slot, dict[str, dict[str, Any]]] = {
            slot: nested((name, path, value) for path, fields in held.items() for name, value in fields.items())
            for slot, held in nested(states).items()
        }
        """By slot, field and file."""
        self._sizes = {name: prod(shape) for name, shape in model.shapes.items()}
        self._row = self._paths[: model.shards]
        self._shares = {slot: self.state[slot][roles[0]] for slot in self.state if (roles := self.roles(slot))}
        self._moments: list[Share] = [_any(own[role]) for slot, own in self.state.items() for role in self.roles(slot)]

    def roles(self, slot: Slot) -> list[str]:
        return [name for name, held in self.state.get(slot, {}).items() if isinstance(_any(held), Share)]

    def joined(self, slot: Slot, role: str) -> list[Array]:
        """FSDP1's slices in the order of the ranks: once for each replica."""
        held, shards = self.state[slot][role], self._model.shards or len(self._paths)
        rows = [self._paths[start : start + shards] for start in range(0, len(self._paths), shards)]
        slices = [[held[path].tiles[0].array for path in row if path in held] for row in rows]
        lengths = {row[0]: sum(part.size for part in own) for row, own in zip(rows, slices, strict=True)}
        stop_at(disagreements(f"replica's length of {role} {slot}", lengths))
        return [concatenate(own) for own in slices]

    def is_by_element(self) -> bool:
        """Whether all state is scalars, and tensors that are cut in one of FSDP's own ways."""
        if self.state.keys() - {slot for members in self._members for slot in members}:
            return False
        for fields in (fields for own in self._saved.values() for fields in own["state"].values()):
            shares = {name: value for name, value in fields.items() if isinstance(value, Share)}
            if any(not isinstance(value, Share | Array) and holds_tensors(value) for value in fields.values()):
                return False
            # Moments that differ from each other in shape are damage.
            if len({share.shape for share in shares.values()}) > 1 and not all(map(must_fit_weight, shares)):
                return False
        if self._is_flat():
            return self._model.shards is not None
        return self._model.shards == 1 or all(share.wrapper for share in self._moments)

    def _is_flat(self) -> bool:
        """On one shard, use_orig_params leaves parameters their shapes."""
        return self._model.is_fsdp1 and not any(share.wrapper or len(share.shape) != 1 for share in self._moments)

    def as_unknown(self) -> Iterator[Unknown]:
        """Each rank's own part of all state but the steps."""
        for rank, own in enumerate(self._saved.values()):
            for slot, fields in own["state"].items():
                for name, value in other_entries(fields, ["step"]).items():
                    parts = [tile.array for tile in value.tiles] if isinstance(value, Share) else [value]
                    for part in parts:
                        yield Unknown(f"rank_{rank}.optimizer.{slot}.{name}", part, NOT_BY_ELEMENT, Part.OPTIMIZER)

    def scalars(self, known: Mapping[Slot, Collection[str]]) -> Iterator[Unknown]:
        """One may be a sum over the rank's own elements. A single rank cannot show that it is not."""
        for slot, fields in self.state.items():
            for name, held in other_entries(fields, ["step", *self.roles(slot)]).items():
                values = {repr(number(value)) for value in held.values()}
                if len(values) == 1 and name in known[slot]:
                    continue
                if len(values) == 1 and (name in FOLLOW_THE_STEP or len(held) > 1):
                    yield Unknown(f"optimizer.{slot}.{name}", _any(held), OWN_SCALARS, Part.OPTIMIZER, portable=True)
                    continue
                for rank, path in enumerate(self._paths):
                    yield Unknown(f"rank_{rank}.optimizer.{slot}.{name}", held.get(path), OWN_SCALARS, Part.OPTIMIZER)

    def named(self, order: Sequence[str] | None) -> tuple[Packing, dict[Slot, Names], list[str]]:
        model, sizes, row = self._model, self._sizes, self._row
        if not self._is_flat():
            shapes = {slot: _any(held).shape for slot, held in self._shares.items()}
            return Packing.LIKE_WEIGHTS, *self._one_each(shapes, model.shapes, order)
        totals = {slot: sum(held[p].shape[0] for p in row if p in held) for slot, held in self._shares.items()}
        for units in possible_units(model.units, model.orders):
            padded = {unit: -(-sum(map(sizes.__getitem__, unit)) // len(row)) * len(row) for unit in units}
            if len(units) == sum(map(len, self._members)) and (names := matched(self._members, totals, padded)):
                return Packing.FLAT, names, [] if model.units else ["FSDP wrapped each layer, or only the whole model"]
        if set(totals.values()) <= set(sizes.values()):
            return Packing.SLICED, *self._one_each(totals, sizes, order)
        return Packing.FLAT, {}, [_NAMELESS_FLAT]

    def spans(self, names: Mapping[Slot, Names]) -> dict[str, Span] | None:
        lengths = {
            names[slot][0]: [held[path].shape[0] if path in held else 0 for path in self._row]
            for slot, held in self._shares.items()
        }
        return spans_that_fit(possible_units(self._model.units, self._model.orders), self._sizes, lengths)

    def _one_each(
        self, sizes: Mapping[Slot, Hashable], weights: Mapping[str, Hashable], order: Sequence[str] | None
    ) -> tuple[dict[Slot, Names], list[str]]:
        slots = [slot for members in self._members for slot in members]
        recorded = [name for group in self.groups for name in group.get("param_names", ())]
        by_bare_name = {unwrapped(name): name for name in weights}
        for stated in (recorded, slots if all(isinstance(slot, str) for slot in slots) else (), order or ()):
            own = [by_bare_name.get(unwrapped(name), "") for name in stated]
            fits = all(own) and len(set(own)) == len(own) == len(slots)
            if fits and (names := matched([slots], sizes, {(name,): weights[name] for name in own})):
                return names, []
        if order:
            raise UsageError(f"--param-order must name the optimizer's {len(slots)} parameters, in their shapes")
        for own_order in self._model.orders:
            names = matched(self._members, sizes, {(name,): weights[name] for name in own_order})
            if names is not None:
                return names, [IN_MODULE_ORDER]
        return {}, [NAMELESS]

    def disagreements(self) -> Iterator[Finding]:
        """A file from another save differs in all its counters, so one of each rank's is enough."""
        probes = {next(iter(own["state"]), None) for own in self._saved.values()}
        found: dict[str | None, Finding] = {}
        for slot in (slot for slot in self.state if slot in probes):
            steps = {path: number(step) for path, step in self.state[slot].get("step", {}).items()}
            found |= {finding.file: finding for finding in disagreements("optimizer step", steps)}
        for path, own in self._saved.items():
            if len(own["param_groups"]) != len(self.groups):
                yield Finding(Code.RANKS_DISAGREE, "has another number of parameter groups than rank 0", path)
                return
        for index, group in enumerate(self.groups):
            for key in group:
                values = {path: plain(own["param_groups"][index].get(key), number) for path, own in self._saved.items()}
                found = {finding.file: finding for finding in disagreements(f"optimizer's {key}", values)} | found
        yield from found.values()

    def unequal_layouts(self, packing: Packing) -> Iterator[Finding]:
        for slot in self.state:
            for role in self.roles(slot):
                held = self.state[slot][role]
                for path in (path for path in self._paths if path not in held):
                    yield Finding(Code.TENSOR_MISSING, f"lacks the {role} of parameter {slot}", path)
                if packing is Packing.FLAT:
                    lengths = {path: share.shape[0] for path, share in held.items()}
                    yield from disagreements(f"length of {role} {slot}", lengths)


def _any(by_file: Mapping[str, Any]) -> Any:
    return next(iter(by_file.values()))

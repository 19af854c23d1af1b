"""Find the parameters behind optimizer state that was saved without names.

Each group is taken to be in module order, so the groups interleave to form the module's parameters, less the frozen
ones. Shapes usually leave one way to do that. Masters settle the rest, since each rounds to its own weight.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from math import prod

from ckpttool.core.arrays.boxes import Shape
from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import reshape
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import collected
from ckpttool.engine.fetch import sample
from ckpttool.formats.common.interleaving import Advance, Order, interleavings
from ckpttool.formats.deepspeed.read.context import Reading, looks_like

_ASSUMED = "the optimizer state has no names: each group is taken to be in module order (--param-order gives another)"


class UnknownOrderError(UsageError):
    """Nothing settles which parameters the state belongs to. The reader then sets it aside."""


@dataclass(frozen=True)
class Slot:
    """One parameter's place in a group. One that never had a gradient has no state to show its shape."""

    shape: Shape | None
    master: Array | None


@dataclass(frozen=True)
class Nameless:
    """Each group as a list of slots, or as one flat master."""

    groups: Sequence[Sequence[Slot] | Array]
    padding: int = 0
    """The most elements that can follow a flat group's last parameter."""

    @property
    def elements(self) -> int:
        """The fewest that its parameters can have."""
        return sum(
            group.size - self.padding if isinstance(group, Array) else sum(prod(slot.shape or ()) for slot in group)
            for group in self.groups
        )


@dataclass(frozen=True)
class Match:
    order: Order
    rival: Order | None = None
    """Another order that fits as well."""
    by_values: bool = False


def find_order(reading: Reading, state: Nameless, weights: Mapping[str, Array]) -> Match | None:
    """None if these weights, in module order, cannot be the ones."""
    if reading.options.param_order is not None:
        return _follow(state, weights, reading.options.param_order)
    flats = [group for group in state.groups if isinstance(group, Array)]
    if flats:
        return _match_flat(flats, state.padding, weights) if reading.options.resolve else None
    slots = [group for group in state.groups if not isinstance(group, Array)]
    if not reading.options.resolve:
        return _match_slots(slots, weights, {})
    known = _recognise(slots, weights)
    if all(len(known.get((g, i), ())) == 1 for g, group in enumerate(slots) for i in range(len(group))):
        order = [[known[g, i][0] for i in range(len(group))] for g, group in enumerate(slots)]
        if len({name for names in order for name in names}) == sum(map(len, order)):
            return Match(order, by_values=True)
    return _match_slots(slots, weights, known)


def settle(reading: Reading, match: Match, path: str) -> Order:
    """Say what was assumed, and refuse a choice that nothing settles."""
    if match.rival is not None:
        pairs = (pair for both in zip(match.order, match.rival, strict=True) for pair in zip(*both, strict=False))
        doubtful = some_of(dict.fromkeys(name for pair in pairs if pair[0] != pair[1] for name in pair))
        if reading.options.resolve:
            raise UnknownOrderError(
                f"{path} stores optimizer state without names, and it fits the parameters in several ways "
                f"({doubtful}); list the trained parameters in the optimizer's order in --param-order FILE"
            )
        reading.unresolved = True
    if not match.by_values and reading.options.param_order is None:
        reading.assume(_ASSUMED)
    return match.order


def _follow(state: Nameless, weights: Mapping[str, Array], listed: Sequence[str]) -> Match | None:
    remaining = [name for name in reversed(listed) if name in weights]
    order: Order = []
    for group in state.groups:
        names: list[str] = []
        if isinstance(group, Array):
            room = group.size
            while remaining and weights[remaining[-1]].size <= room:
                names.append(remaining.pop())
                room -= weights[names[-1]].size
            fits = room <= state.padding
        else:
            names = [remaining.pop() for _ in group if remaining]
            pairs = zip(group, names, strict=False)
            fits = len(names) == len(group) and all(slot.shape in (None, weights[name].shape) for slot, name in pairs)
        if not fits:
            return None
        order.append(names)
    return None if remaining or len(set(listed)) != len(listed) else Match(order)


def _recognise(groups: Sequence[Sequence[Slot]], weights: Mapping[str, Array]) -> dict[tuple[int, int], list[str]]:
    """For each master, the weights that a sample of it rounds to exactly. A damaged one is left to its neighbours."""
    masters = {(g, i): slot.master for g, group in enumerate(groups) for i, slot in enumerate(group) if slot.master}
    by_sample = collected(((w.dtype, w.shape, sample(w).tobytes()), name) for name, w in weights.items() if masters)
    dtypes = {dtype for dtype, _, _ in by_sample}
    known = {
        place: [n for d in dtypes for n in by_sample.get((d, master.shape, sample(cast(master, d)).tobytes()), ())]
        for place, master in masters.items()
    }
    return {place: names for place, names in known.items() if names}


def _match_slots(
    groups: Sequence[Sequence[Slot]], weights: Mapping[str, Array], known: Mapping[tuple[int, int], Sequence[str]]
) -> Match | None:
    def advance(name: str, group: int, index: int) -> int | None:
        fits = groups[group][index].shape in (None, weights[name].shape) and name in known.get((group, index), (name,))
        return index + 1 if fits else None

    ends = [len(group) for group in groups]
    return _interleave(dict.fromkeys(weights, 1), ends, 0, advance)


def _match_flat(flats: Sequence[Array], padding: int, weights: Mapping[str, Array]) -> Match | None:
    seen: dict[tuple[str, int, int], bool] = {}

    def advance(name: str, group: int, start: int) -> int | None:
        weight = weights[name]
        stop = start + weight.size
        if (name, group, start) not in seen:
            seen[name, group, start] = stop <= flats[group].size and looks_like(
                reshape(narrow(flats[group], 0, start, stop), weight.shape), weight
            )
        return stop if seen[name, group, start] else None

    sizes = {name: weight.size for name, weight in weights.items()}
    return _interleave(sizes, [flat.size for flat in flats], padding, advance)


def _interleave(sizes: Mapping[str, int], ends: Sequence[int], padding: int, advance: Advance) -> Match | None:
    orders = interleavings(sizes, ends, padding, advance)
    if orders is None:
        raise UnknownOrderError("the optimizer state has no names and too many groups; give --param-order FILE")
    return Match(orders[0], orders[1] if len(orders) > 1 else None) if orders else None

"""Names the state of a legacy file's non-distributed optimizer, which is stored by position within each group."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from ckpttool.core.arrays.dtypes import FLOAT32
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.reshaping import flatten
from ckpttool.core.arrays.views import split
from ckpttool.core.errors import damaged
from ckpttool.core.findings import Code
from ckpttool.core.tensors import Role
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.interleaving import first_and_last_match
from ckpttool.formats.megatron.buffers.flat import Ambiguous, Sampler, role_of
from ckpttool.formats.megatron.layout.optimizer import groups_for, inner_state
from ckpttool.formats.megatron.layout.parameters import Parameter
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import Slot

_State = Mapping[str, Array]


class Local(NamedTuple):
    """A tensor of one rank's modules. It has several slots if it holds several experts, or is stored in pieces."""

    array: Array
    slots: Sequence[Slot]

    @property
    def parameter(self) -> Parameter:
        return self.slots[0].parameter

    def shares(self, array: Array) -> Iterable[tuple[Slot, Array]]:
        """Of this tensor, or of another of its shape."""
        if len(self.slots) == 1:
            return [(self.slots[0], array)]
        return zip(self.slots, split(flatten(array), [slot.size for slot in self.slots]), strict=True)


class Positions:
    def __init__(self, settings: Settings, options: ReadOptions, weights: Mapping[str, Array]) -> None:
        self._settings, self._listed = settings, None if options.param_order is None else set(options.param_order)
        self._sampler = Sampler(weights) if options.resolve else None
        self.assumed = False
        """Some state was given to the first parameter of its shape."""
        self.taken: set[Array] = set()
        """The stored tensors that were given to a parameter."""

    def shares(self, state: Any, tensors: Sequence[Local], file: str) -> Iterator[tuple[str, Slot, Array]]:
        """Each role's share of each slot. `tensors` are those that the optimizer may hold, in module order."""
        if self._listed is not None:
            tensors = [tensor for tensor in tensors if tensor.parameter.name in self._listed]
        inner = inner_state(state)
        groups, by_id = inner["param_groups"], inner.get("state", {})
        masters = state.get("fp32_from_fp16_params") or [[]] * len(groups)
        for group, own_masters in zip(groups, masters, strict=True):
            pool = [t for t in tensors if any(g is group for g in groups_for(t.parameter, groups, self._settings))]
            states = [_tensors(by_id.get(position, {})) for position in group["params"]]
            if not own_masters and not any(states):
                continue
            # Parameters that the model keeps in fp32 have no master.
            wanting = [not (len(pool) == len(states) and t.array.dtype is FLOAT32) for t in pool] + [True] * len(states)
            for own, master in zip((s for s, w in zip(states, wanting, strict=False) if w), own_masters, strict=False):
                own[Role.MASTER] = master
            for tensor, own in zip(self._owners(states, pool, tensors, file), states, strict=True):
                self.taken.update(own.values())
                yield from ((role, *share) for role, array in own.items() for share in tensor.shares(array))

    def _owners(self, states: Sequence[_State], pool: list[Local], tensors: Sequence[Local], file: str) -> list[Local]:
        if len(pool) == len(states) and all(map(_has_shape, pool, states)):
            return pool
        # With frozen parameters, the owners are certain only if matching from either end finds the same.
        for candidates in (pool, tensors):
            if not (found := first_and_last_match(states, candidates, self._owns)):
                continue
            self.assumed |= self._sampler is None
            if found[0] == found[-1] or self._sampler is None:
                return found[0]
            raise Ambiguous("the optimizer has state for some parameters only, and does not show for which")
        raise damaged(Code.LAYOUT_MISMATCH, "its optimizer state does not fit its model's parameters", file)

    def _owns(self, tensor: Local, state: _State) -> bool:
        if not _has_shape(tensor, state):
            return False
        if self._sampler is None or Role.MASTER not in state:
            return True
        return self._sampler.matches(tensor.slots[0], flatten(state[Role.MASTER]))


def _tensors(state: Mapping[str, Any]) -> dict[str, Array]:
    return {role: value for name, value in state.items() if isinstance(value, Array) and (role := role_of(name))}


def _has_shape(tensor: Local, state: _State) -> bool:
    return all(array.shape == tensor.array.shape for array in state.values())

"""Finds parameters in a flat buffer by their values, for models with frozen parameters or layers of their own."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence

from ckpttool.core.arrays.dtypes import UINT8
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.tensors import Role
from ckpttool.formats.megatron.buffers.buckets import aligned, laid_out
from ckpttool.formats.megatron.buffers.flat import Ambiguous, FlatBuffer, Sampler
from ckpttool.formats.megatron.layout.slots import Slot, wholes

_Whole = Sequence[Slot]
"""The slots of one of a module's parameters."""
_Finds = dict[int, tuple[Array, int]]
"""For each candidate that was found, the masters that it lies in and its offset."""


def search(buffer: FlatBuffer, slots: Sequence[Slot], sampler: Sampler) -> list[Slot] | None:
    """Those of a rank's `slots` that fill the buffer, in module order; None if some stretch matches none."""
    candidates, inexact = wholes(slots)[::-1], buffer.dtype == UINT8.name
    finds: _Finds = {}
    latest = -1
    for bucket in buffer.buckets:
        masters, base, end = bucket[Role.MASTER], 0, 0
        while (start := base + aligned(end - base)) < masters.size or (buffer.coalesced and end < masters.size):
            # Where buckets were joined, a new one may begin at any parameter's end.
            offsets = dict.fromkeys((start, end) if buffer.coalesced else (start,))
            tries = ((i, offset) for i in _likeliest_first(candidates, latest) if i not in finds for offset in offsets)
            hit = next(((i, at) for i, at in tries if _matches(candidates[i], masters, at, sampler, inexact)), None)
            if hit is None:
                return None
            latest, offset = hit
            finds[latest] = masters, offset
            base, end = base if offset == start else offset, offset + _size(candidates[latest])
    _refuse_ambiguity(candidates, finds, sampler)
    return [slot for index in reversed(finds) for slot in candidates[index]]


def _size(whole: _Whole) -> int:
    return sum(slot.size for slot in whole)


def _matches(whole: _Whole, masters: Array, offset: int, sampler: Sampler, inexact: bool = False) -> bool:
    return all(sampler.matches(slot, masters, at, inexact) for slot, at in laid_out(whole, offset))


def _unit(whole: _Whole) -> tuple[int, str, int]:
    parameter = whole[0].parameter
    return parameter.section, parameter.stack, parameter.layer


def _likeliest_first(candidates: Sequence[_Whole], latest: int) -> Iterator[int]:
    """The rest of the current layer, then what was passed over in it, then the other layers."""
    before, after = range(latest - 1, -1, -1), range(latest + 1, len(candidates))
    for direction in (after, before) if latest >= 0 else ():
        yield from itertools.takewhile(lambda i: _unit(candidates[i]) == _unit(candidates[latest]), direction)
    yield from itertools.chain(after, before)


def _refuse_ambiguity(candidates: Sequence[_Whole], finds: _Finds, sampler: Sampler) -> None:
    """Two norms that both still hold their initial ones cannot be told apart, if only one of them is trained."""
    neighbours = [-1, *finds, len(candidates)]
    for previous, (index, (masters, offset)), following in zip(neighbours, finds.items(), neighbours[2:], strict=False):
        whole = candidates[index]
        alone = all(_unit(candidates[i]) != _unit(whole) for i in (previous, following) if i in finds)
        for rival in (candidates[i] for i in range(previous + 1, following) if i not in finds):
            plausible = _size(rival) == _size(whole) and (alone or _unit(rival) == _unit(whole))
            if plausible and rival[0].parameter is not whole[0].parameter and _matches(rival, masters, offset, sampler):
                either = f"for {whole[0].label} or for {rival[0].label}"
                raise Ambiguous(f"the optimizer holds state {either}, and their values do not say which")

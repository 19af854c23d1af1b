"""Give names to flat optimizer buffers, which record neither names, nor order, nor offsets.

Each known order whose lengths fit is a candidate. The one under which most sampled masters round to their weights
wins, so that a damaged stretch shows as damage. Chunk borders, and then the job's settings, break ties.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from ckpttool.core.arrays.dtypes import UINT8
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.arrays.views import narrow
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.tensors import Role
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.megatron.buffers.buckets import ALIGNMENT, Bucket, bucket_size, coalesced, fill, pack
from ckpttool.formats.megatron.buffers.flat import FlatBuffer, Sampler, by_buffer
from ckpttool.formats.megatron.buffers.search import search
from ckpttool.formats.megatron.layout.grid import Grid, Stages
from ckpttool.formats.megatron.layout.parameters import HYBRID_PATTERN, OLD_HYBRID_PATTERN, Parameter
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import Experts, Modules, Order, Rank, Slot

_BUFFERS_SAMPLED = 12
_RANKS_SEARCHED = 2


@dataclass(frozen=True)
class Naming:
    order: Order
    buckets: Sequence[Sequence[Bucket]]
    """For each buffer."""
    settled: bool = False
    """The files rule out every other candidate."""


def likely_order(settings: Settings) -> Order:
    # The releases that have only the pattern's old name are those in which the convolution is a module.
    is_old = bool(settings.get(OLD_HYBRID_PATTERN)) and HYBRID_PATTERN not in settings
    return replace(_likely_layers(settings), convolution_module=is_old)


def _likely_layers(settings: Settings) -> Order:
    engine = settings.get("transformer_impl", "transformer_engine") != "local"
    if not (settings.get("moe_grouped_gemm") and settings.get("num_experts")):
        return Order(engine)
    legacy = settings.get("moe_use_legacy_grouped_gemm")
    if engine:
        return Order(engine, Experts.TRANSPOSED if legacy else Experts.GROUPED)
    # Local layers had the legacy kernel for as long as there was a setting for it. Now they ignore grouped GEMM.
    return Order(engine, Experts.SEQUENTIAL if legacy is None else Experts.TRANSPOSED)


def given_order(names: Sequence[str], parameters: Mapping[str, Parameter]) -> dict[str, int]:
    """`--param-order` as positions. The output layer's copy of a tied embedding comes last, unless it is listed."""
    heads = [p.name.replace("embedding.word_embeddings", "output_layer") for p in parameters.values()]
    if unknown := set(names) - set(heads) - parameters.keys():
        raise UsageError(f"--param-order names what the checkpoint lacks: {some_of(sorted(unknown))}")
    tied = [head for head, name in zip(heads, parameters, strict=True) if head not in parameters and name in names]
    return {name: position for position, name in enumerate(dict.fromkeys([*names, *tied]))}


@dataclass(frozen=True)
class Resolver:
    buffers: Sequence[FlatBuffer]
    ranks: Sequence[Rank]
    """Every rank that could have a buffer. One without trained parameters has none."""
    parameters: Mapping[str, Parameter]
    grid: Grid
    stages: Stages
    settings: Settings
    elsewhere: frozenset[str]
    """Parameters whose state is stored under their names, as Muon's is beside Adam's buffers."""

    def resolve(self, options: ReadOptions, weights: Mapping[str, Array] | None, first: Order | None) -> Naming | None:
        """None if nothing fits. Without `weights` no value is read. `first` is an order that the files suggest."""
        orders = [first, *self._known_orders()] if first else self._known_orders()
        if options.param_order is not None:
            names = given_order(options.param_order, self.parameters)
            orders = [replace(order, names=names) for order in orders]
        sampler = None if weights is None else Sampler(weights)
        best, explained = self._best(orders, sampler)
        if sampler and not explained and options.param_order is None:
            for order in self._known_orders():
                found, explained = self._best(self._searched(order, sampler), sampler)
                if explained:
                    return found
            # Lengths can fit by chance. Masters that disagree are damage only if the chunks bear the order out.
            if best and self._off_borders(best):
                return None
        return best

    def shares(self, naming: Naming) -> Iterator[tuple[str, Slot, Array]]:
        """Yields each role's shard of each slot."""
        for buffer, buckets in zip(self.buffers, naming.buckets, strict=True):
            for stored, bucket in zip(buffer.buckets, buckets, strict=True):
                for (role, array), (slot, offset) in itertools.product(stored.items(), bucket.placed):
                    yield role, slot, narrow(array, 0, offset, offset + slot.size)

    def _modules(self, order: Order) -> Modules:
        order = replace(order, frozen=order.frozen | self.elsewhere)
        return Modules(self.parameters.values(), self.grid, self.stages, order)

    def _known_orders(self) -> list[Order]:
        """The likeliest first."""
        likely = likely_order(self.settings)
        has_experts = any(parameter.is_expert for parameter in self.parameters.values())
        styles = dict.fromkeys((likely.experts, *Experts)) if has_experts else (Experts.SEQUENTIAL,)
        has_mamba = any("mixer.conv1d." in name for name in self.parameters)
        engine, module = likely.transformer_engine, likely.convolution_module
        ways = itertools.product((module, not module) if has_mamba else (False,), styles, (engine, not engine))
        return [Order(fused, style, convolution_module=module) for module, style, fused in ways]

    def _best(self, orders: Iterable[Order], sampler: Sampler | None) -> tuple[Naming | None, bool]:
        """The winner, and whether every sample agrees with it."""
        fitting = [naming for order in orders for naming in self._fits(order)]
        if not fitting:
            return None, False
        scores = [(self._agreement(naming, sampler), -self._off_borders(naming)) for naming in fitting]
        top = max(scores)
        best, *tied = (naming for naming, score in zip(fitting, scores, strict=True) if score == top)
        return replace(best, settled=all(other.buckets == best.buckets for other in tied)), top[0] == 1

    def _fits(self, order: Order) -> Iterator[Naming]:
        modules = self._modules(order)
        slots = self._slots_by_buffer(modules)
        if slots is None:
            return
        sizes = dict.fromkeys((bucket_size(self.settings, self.grid, modules), None))
        # Releases before the middle of 2024 did not align parameters.
        for alignment, size in itertools.product((ALIGNMENT, 1), sizes):
            placed = [_place(buffer, *own, size, alignment) for buffer, own in zip(self.buffers, slots, strict=True)]
            if all(placed):
                yield Naming(order, placed)
                return

    def _slots_by_buffer(self, modules: Modules) -> list[tuple[list[Slot], bool]] | None:
        """Each buffer's parameters, and whether it belongs to the first model chunk."""
        quantized = any(buffer.dtype == UINT8.name for buffer in self.buffers)
        typed = all(buffer.dtype for buffer in self.buffers)
        waiting: dict[tuple[Rank, str | None], list[tuple[list[Slot], bool]]] = {}
        for rank in self.ranks:
            for index, chunk in enumerate(modules.chunks(rank)):
                for dtype, slots in by_buffer(chunk, quantized).items():
                    waiting.setdefault((rank, dtype if typed else None), []).append((slots, index == rank.pp == 0))
        try:
            slots_by_buffer = [waiting[buffer.rank, buffer.dtype if typed else None].pop(0) for buffer in self.buffers]
        except (KeyError, IndexError):
            return None
        return None if any(waiting.values()) else slots_by_buffer

    def _agreement(self, naming: Naming, sampler: Sampler | None) -> float:
        """The share of sampled parameters whose masters round to their weights: the first and last of each kind."""
        if sampler is None:
            return 0
        count, verdicts = len(self.buffers), []
        for index in sorted({i * (count - 1) // (_BUFFERS_SAMPLED - 1) for i in range(_BUFFERS_SAMPLED)}):
            buffer = self.buffers[index]
            pairs = zip(buffer.buckets, naming.buckets[index], strict=True)
            placed = [(slot, stored[Role.MASTER], at) for stored, bucket in pairs for slot, at in bucket.placed]
            for direction in (placed, placed[::-1]):
                chosen = {slot.parameter.leaf: (slot, masters, at) for slot, masters, at in direction}
                verdicts += [sampler.matches(*one, inexact=buffer.dtype == UINT8.name) for one in chosen.values()]
        return sum(verdicts) / len(verdicts)

    def _off_borders(self, naming: Naming) -> int:
        """How many borders of parameters lie inside a stored chunk, in the buckets that have several."""
        return sum(
            len(bucket.borders - borders - {bucket.length})
            for buffer, buckets in zip(self.buffers, naming.buckets, strict=True)
            for borders, bucket in zip(buffer.borders, buckets, strict=False)
            if len(borders) > 1
        )

    def _searched(self, start: Order, sampler: Sampler) -> list[Order]:
        """Orders that a search by value suggests: the known ones without what seems frozen, and the one it saw."""
        modules = self._modules(start)
        seen: list[Slot] = []
        for _, stage in sorted(grouped(self.buffers, lambda buffer: (buffer.rank.pp, buffer.rank.dense)).items()):
            for rank, buffers in list(grouped(stage, lambda buffer: buffer.rank).items())[:_RANKS_SEARCHED]:
                slots = [slot for chunk in modules.chunks(rank) for slot in chunk]
                found = [search(buffer, slots, sampler) or [] for buffer in buffers]
                if all(found):
                    seen += itertools.chain(*found)
                    break
            else:
                return []
        frozen = frozenset(self.parameters) - {slot.parameter.name for slot in seen}
        names = {label: position for position, label in enumerate(dict.fromkeys(slot.label for slot in seen))}
        return [*(replace(order, frozen=frozen) for order in self._known_orders()), replace(start, names=names)]


def _place(buffer: FlatBuffer, slots: Sequence[Slot], first: bool, size: int | None, alignment: int) -> list[Bucket]:
    """Empty if the slots do not fit."""
    if not buffer.coalesced:
        return fill(slots, buffer.lengths, alignment) or []
    bucket = coalesced(pack(slots, size if first else None, alignment))
    return [bucket] if [bucket.length] == buffer.lengths else []

"""Gives names to flat optimizer buffers, which record neither names, nor order, nor offsets.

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
from ckpttool.core.errors import UsageError, damaged
from ckpttool.core.findings import Code, some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron.buffers.buckets import ALIGNMENT, Bucket, bucket_size, coalesced, fill, pack
from ckpttool.formats.megatron.buffers.flat import ORDER_REMEDY, Ambiguous, FlatBuffer, Sampler, by_buffer, without_gaps
from ckpttool.formats.megatron.buffers.search import search
from ckpttool.formats.megatron.layout.grid import Stages
from ckpttool.formats.megatron.layout.job import Contents, Job
from ckpttool.formats.megatron.layout.parameters import HYBRID_PATTERN, OLD_HYBRID_PATTERN, Parameter
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.slots import (
    Experts,
    Modules,
    Order,
    Rank,
    Slot,
    assemble_roles,
    has_known_place,
    optimizer_ranks,
)
from ckpttool.formats.megatron.read.unknown_state import leave_optimizer_state

_BUFFERS_SAMPLED = 12
_RANKS_SEARCHED = 2
_UNMATCHED_ROWS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


@dataclass(frozen=True)
class Named:
    states: Mapping[str, Mapping[str, Assembled]]
    order: Order | None = None
    """Of the flat buffers, if there are any and they were given names."""
    nameless: Sequence[Tensor] = ()
    """The buffers themselves, which serve only to count bytes."""


def name_states(contents: Contents, reading: Reading, has_masters: bool) -> Named:
    """State that cannot be given names is left over, so that it is still checked and the weights can be exported."""
    job = contents.job
    if setting := next(filter(job.settings.get, _UNMATCHED_ROWS), None):
        named = {f"{role}.{name}": one.array for role, own in contents.states.items() for name, one in own.items()}
        reason = f"under {setting} the rows of the optimizer's tensors do not follow those of their weights"
        leave_optimizer_state(reading, named | _unnamed(contents.buffers), reason)
        return Named({})
    try:
        return _name_buffers(contents, reading, has_masters) if contents.buffers else Named(contents.states)
    except Ambiguous as error:
        remedy = "have Megatron save with --dist-ckpt-optim-fully-reshardable"
        if job.grid.stages and not job.unjoined:
            remedy = f"{ORDER_REMEDY}, or {remedy}"
        leave_optimizer_state(reading, _unnamed(contents.buffers), f"{error}; {remedy}")
        return Named(contents.states)


def _name_buffers(contents: Contents, reading: Reading, has_masters: bool) -> Named:
    job, buffers, options = contents.job, contents.buffers, reading.options
    if job.grid.stages is None:
        raise Ambiguous(f"the settings do not say how {job.grid.pp * job.grid.vpp} stages divide the layers")
    elsewhere = frozenset(name for own in contents.states.values() for name in own)
    resolver = _Resolver(buffers, job, job.grid.stages, elsewhere)
    weights = {name: weight.array for name, weight in contents.weights.items()}
    fit = resolver.resolve(options, weights if options.resolve and has_masters else None)
    if fit is None and not options.resolve:
        reading.assume("optimizer state is not matched to parameters")
        return Named({}, nameless=[Tensor(role, name, array) for name, role, array, _ in _buckets(buffers)])
    if fit is None:
        raise _misfit(contents, options, has_masters)

    order = fit.order
    if options.param_order is None and not (options.resolve and fit.settled):
        reason = "the stored values do not show it" if options.resolve else "no values were read"
        reading.assume(f"the optimizer's flat buffers are taken to be in {order}; {reason}")
    elif options.param_order is None and order.names is not None:
        reading.assume("the optimizer's flat buffers are in an order of the job's own, found by their values")
    flat = assemble_roles(resolver.shares(fit))
    states = {role: {**contents.states.get(role, {}), **flat.get(role, {})} for role in {**contents.states, **flat}}
    return Named(states, order)


def _buckets(buffers: Sequence[FlatBuffer]) -> Iterator[tuple[str, str, Array, Iterable[int]]]:
    """Yields a name for each stored bucket, with its role, its values and the borders of its chunks."""
    for index, buffer in enumerate(buffers):
        for position, (bucket, borders) in enumerate(itertools.zip_longest(buffer.buckets, buffer.borders)):
            yield from ((f"buffer_{index}.bucket_{position}", r, a, borders or ()) for r, a in bucket.items())


def _unnamed(buffers: Sequence[FlatBuffer]) -> dict[str, Array]:
    return {f"optimizer.{name}.{role}": without_gaps(array, cuts) for name, role, array, cuts in _buckets(buffers)}


def _misfit(contents: Contents, options: ReadOptions, has_masters: bool) -> Exception:
    parameters = contents.job.parameters.values()
    if contents.job.unjoined:
        return Ambiguous("the optimizer's flat buffers hold the state of tensors that cannot be joined")
    if options.param_order is not None:
        return UsageError("the parameters in --param-order do not fill the optimizer's flat buffers")
    unknown = sorted({p.leaf for p in parameters if not (p.is_buffer or has_known_place(p))})
    if contents.dialect == "torch" and has_masters and not unknown:
        # Here each rank's buffers are a file of their own, which can be swapped or left from another run.
        files = some_of(dict.fromkeys(buffer.file for buffer in contents.buffers))
        return damaged(Code.LAYOUT_MISMATCH, f"the flat buffers do not fit the parameters of their ranks: {files}")
    cause = f"; its place in the model is not known for {some_of(unknown)}" if unknown else ""
    return Ambiguous(f"no known order of parameters fills the optimizer's flat buffers{cause}")


@dataclass(frozen=True)
class _Fit:
    """An order under which the parameters fill the buffers."""

    order: Order
    buckets: Sequence[Sequence[Bucket]]
    """For each buffer."""
    settled: bool = False
    """The files rule out every other candidate."""


def likely_order(settings: Settings) -> Order:
    engine, legacy = settings.get("transformer_impl") != "local", settings.get("moe_use_legacy_grouped_gemm")
    experts = Experts.SEQUENTIAL
    if settings.get("moe_grouped_gemm") and settings.get("num_experts"):
        # Local layers had the legacy kernel for as long as there was a setting for it. Now they ignore grouped GEMM.
        is_legacy = legacy if engine else legacy is not None
        experts = Experts.TRANSPOSED if is_legacy else Experts.GROUPED if engine else Experts.SEQUENTIAL
    # The releases that have only the pattern's old name are those in which the convolution is a module.
    is_old = bool(settings.get(OLD_HYBRID_PATTERN)) and HYBRID_PATTERN not in settings
    return Order(engine, experts, convolution_module=is_old)


def given_order(names: Sequence[str], parameters: Mapping[str, Parameter]) -> dict[str, int]:
    """`--param-order` as positions. The output layer's copy of a tied embedding comes last, unless it is listed."""
    heads = [p.name.replace("embedding.word_embeddings", "output_layer") for p in parameters.values()]
    if unknown := set(names) - set(heads) - parameters.keys():
        raise UsageError(f"--param-order names what the checkpoint lacks: {some_of(sorted(unknown))}")
    tied = [head for head, name in zip(heads, parameters, strict=True) if head not in parameters and name in names]
    return {name: position for position, name in enumerate(dict.fromkeys([*names, *tied]))}


@dataclass(frozen=True)
class _Resolver:
    buffers: Sequence[FlatBuffer]
    job: Job
    stages: Stages
    elsewhere: frozenset[str]
    """Parameters whose state is stored under their names, as Muon's is beside Adam's buffers."""

    def resolve(self, options: ReadOptions, weights: Mapping[str, Array] | None) -> _Fit | None:
        """Returns None if nothing fits. Without `weights` no value is read."""
        suggested = self.job.optimizer.order if self.job.optimizer else None
        orders = [*filter(None, [suggested]), *self._known_orders()]
        if options.param_order is not None:
            names = given_order(options.param_order, self.job.parameters)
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

    def shares(self, fit: _Fit) -> Iterator[tuple[str, Slot, Array]]:
        """Yields each role's shard of each slot."""
        for buffer, buckets in zip(self.buffers, fit.buckets, strict=True):
            for stored, bucket in zip(buffer.buckets, buckets, strict=True):
                for (role, array), (slot, offset) in itertools.product(stored.items(), bucket.placed):
                    yield role, slot, narrow(array, 0, offset, offset + slot.size)

    def _modules(self, order: Order) -> Modules:
        order = replace(order, frozen=order.frozen | self.elsewhere)
        return Modules(self.job.parameters.values(), self.job.grid, self.stages, order)

    def _known_orders(self) -> list[Order]:
        """The likeliest first."""
        likely = likely_order(self.job.settings)
        styles = dict.fromkeys((likely.experts, *Experts)) if self.job.has_experts else (Experts.SEQUENTIAL,)
        has_mamba = any("mixer.conv1d." in name for name in self.job.parameters)
        engine, module = likely.transformer_engine, likely.convolution_module
        ways = itertools.product((module, not module) if has_mamba else (False,), styles, (engine, not engine))
        return [Order(fused, style, convolution_module=module) for module, style, fused in ways]

    def _best(self, orders: Iterable[Order], sampler: Sampler | None) -> tuple[_Fit | None, bool]:
        """The winner, and whether every sample agrees with it."""
        fitting = [fit for order in orders for fit in self._fits(order)]
        if not fitting:
            return None, False
        scores = [(self._agreement(fit, sampler), -self._off_borders(fit)) for fit in fitting]
        top = max(scores)
        best, *tied = (fit for fit, score in zip(fitting, scores, strict=True) if score == top)
        return replace(best, settled=all(other.buckets == best.buckets for other in tied)), top[0] == 1

    def _fits(self, order: Order) -> Iterator[_Fit]:
        modules = self._modules(order)
        slots = self._slots_by_buffer(modules)
        if slots is None:
            return
        sizes = dict.fromkeys((bucket_size(self.job.settings, self.job.grid, modules), None))
        # Releases before the middle of 2024 did not align parameters.
        for alignment, size in itertools.product((ALIGNMENT, 1), sizes):
            placed = [_place(buffer, *own, size, alignment) for buffer, own in zip(self.buffers, slots, strict=True)]
            if all(placed):
                yield _Fit(order, placed)
                return

    def _slots_by_buffer(self, modules: Modules) -> list[tuple[list[Slot], bool]] | None:
        """Each buffer's parameters, and whether it belongs to the first model chunk."""
        quantized = any(buffer.dtype == UINT8.name for buffer in self.buffers)
        typed = all(buffer.dtype for buffer in self.buffers)
        waiting: dict[tuple[Rank, str | None], list[tuple[list[Slot], bool]]] = {}
        grid, separate = self.job.grid, any(not buffer.rank.dense for buffer in self.buffers)
        # A rank without trained parameters has no buffer.
        for rank in optimizer_ranks(grid, False, separate) + (optimizer_ranks(grid, True, True) if separate else []):
            for index, chunk in enumerate(modules.chunks(rank)):
                for dtype, slots in by_buffer(chunk, quantized).items():
                    waiting.setdefault((rank, dtype if typed else None), []).append((slots, index == rank.pp == 0))
        try:
            slots_by_buffer = [waiting[buffer.rank, buffer.dtype if typed else None].pop(0) for buffer in self.buffers]
        except (KeyError, IndexError):
            return None
        return None if any(waiting.values()) else slots_by_buffer

    def _agreement(self, fit: _Fit, sampler: Sampler | None) -> float:
        """The share of sampled parameters whose masters round to their weights: the first and last of each kind."""
        if sampler is None:
            return 0
        count, verdicts = len(self.buffers), []
        for index in sorted({i * (count - 1) // (_BUFFERS_SAMPLED - 1) for i in range(_BUFFERS_SAMPLED)}):
            buffer = self.buffers[index]
            pairs = zip(buffer.buckets, fit.buckets[index], strict=True)
            placed = [(slot, stored[Role.MASTER], at) for stored, bucket in pairs for slot, at in bucket.placed]
            for direction in (placed, placed[::-1]):
                chosen = {slot.parameter.leaf: (slot, masters, at) for slot, masters, at in direction}
                verdicts += [sampler.matches(*one, inexact=buffer.dtype == UINT8.name) for one in chosen.values()]
        return sum(verdicts) / len(verdicts)

    def _off_borders(self, fit: _Fit) -> int:
        """How many borders of parameters lie inside a stored chunk, in the buckets that have several."""
        return sum(
            len(bucket.borders - borders - {bucket.length})
            for buffer, buckets in zip(self.buffers, fit.buckets, strict=True)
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
        frozen = frozenset(self.job.parameters) - {slot.parameter.name for slot in seen}
        names = {label: position for position, label in enumerate(dict.fromkeys(slot.label for slot in seen))}
        return [*(replace(order, frozen=frozen) for order in self._known_orders()), replace(start, names=names)]


def _place(buffer: FlatBuffer, slots: Sequence[Slot], first: bool, size: int | None, alignment: int) -> list[Bucket]:
    """Empty if the slots do not fit."""
    if not buffer.coalesced:
        return fill(slots, buffer.lengths, alignment) or []
    bucket = coalesced(pack(slots, size if first else None, alignment))
    return [bucket] if [bucket.length] == buffer.lengths else []

"""Turn a checkpoint's flat buffers into named tensors, or say why that cannot be done."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

from ckpttool.core.arrays.lazy import Array
from ckpttool.core.errors import UsageError, damaged
from ckpttool.core.findings import Code, some_of
from ckpttool.core.grouping import nested
from ckpttool.core.state import Part
from ckpttool.formats.base import ReadOptions
from ckpttool.formats.common.reading import Reading
from ckpttool.formats.common.shards import Assembled
from ckpttool.formats.megatron.buffers.flat import ORDER_REMEDY, Ambiguous, FlatBuffer, without_gaps
from ckpttool.formats.megatron.buffers.resolve import Resolver
from ckpttool.formats.megatron.layout.job import Contents
from ckpttool.formats.megatron.layout.slots import Order, assemble_roles, has_known_place, optimizer_ranks
from ckpttool.formats.megatron.read.unknown_state import Leftover

_UNMATCHED_ROWS = ("moe_mlp_glu_interleave_size", "moe_shared_expert_glu_interleave_size")


@dataclass(frozen=True)
class Named:
    states: Mapping[str, Mapping[str, Assembled]]
    order: Order | None = None

    nameless: bool = False
    """The states are the buffers themselves, which serve only to count bytes."""
    leftover: Leftover | None = None
    """The state that could not be given names."""


def name_states(contents: Contents, reading: Reading, has_masters: bool) -> Named:
    """State that cannot be given names is left over, so that it is still checked and the weights can be exported."""
    job = contents.job
    if setting := next(filter(job.settings.get, _UNMATCHED_ROWS), None):
        named = {f"{role}.{name}": one.array for role, own in contents.states.items() for name, one in own.items()}
        reason = f"under {setting} the rows of the optimizer's tensors do not follow those of their weights"
        return Named({}, leftover=Leftover(reason, named | _unnamed(contents.buffers), Part.OPTIMIZER))
    try:
        return _name_buffers(contents, reading, has_masters) if contents.buffers else Named(contents.states)
    except Ambiguous as error:
        remedy = "have Megatron save with --dist-ckpt-optim-fully-reshardable"
        if job.grid.stages and not job.unjoined:
            remedy = f"{ORDER_REMEDY}, or {remedy}"
        leftover = Leftover(f"{error}; {remedy}", _unnamed(contents.buffers), Part.OPTIMIZER)
        return Named(contents.states, leftover=leftover)


def _name_buffers(contents: Contents, reading: Reading, has_masters: bool) -> Named:
    job, buffers, options = contents.job, contents.buffers, reading.options
    if job.grid.stages is None:
        raise Ambiguous(f"the settings do not say how {job.grid.pp * job.grid.vpp} stages divide the layers")
    separate = any(not buffer.rank.dense for buffer in buffers)
    ranks = optimizer_ranks(job.grid, False, separate) + (optimizer_ranks(job.grid, True, True) if separate else [])
    elsewhere = frozenset(name for own in contents.states.values() for name in own)
    resolver = Resolver(buffers, ranks, job.parameters, job.grid, job.grid.stages, job.settings, elsewhere)
    weights = {name: weight.array for name, weight in contents.weights.items()}
    from_names = job.optimizer.order if job.optimizer else None
    naming = resolver.resolve(options, weights if options.resolve and has_masters else None, from_names)
    if naming is None and not options.resolve:
        reading.assume("optimizer state is not matched to parameters")
        named = ((role, name, Assembled(array)) for name, role, array, _ in _buckets(buffers))
        return Named(nested(named), nameless=True)
    if naming is None:
        raise _misfit(contents, options, has_masters)

    order = naming.order
    if options.param_order is None and not (options.resolve and naming.settled):
        reason = "the stored values do not show it" if options.resolve else "no values were read"
        reading.assume(f"the optimizer's flat buffers are taken to be in {order}; {reason}")
    elif options.param_order is None and order.names is not None:
        reading.assume("the optimizer's flat buffers are in an order of the job's own, found by their values")
    flat = assemble_roles(resolver.shares(naming))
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

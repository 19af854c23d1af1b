"""How AutoTP cuts a model over another number of ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.divisors import nearest
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.formats.deepspeed.layout.job import Job, Split
from ckpttool.formats.deepspeed.layout.splits import UnknownSplitError, consecutive, split_record, usual_axes
from ckpttool.formats.deepspeed.write.rank_files import UNIVERSAL_VERSION
from ckpttool.formats.deepspeed.write.settings import ZeroDraft
from ckpttool.formats.plan import require_divisor
from ckpttool.mapping.tables.usual_names import MLP, PLAIN_BY_TOKEN, PLAIN_EMBEDDING


def with_tensor_parallelism(
    job: Job, weights: Mapping[str, Tensor], tp: int, draft: ZeroDraft, config: Mapping[str, Any]
) -> Job:
    if job.splits is None:
        raise UnsupportedError("the checkpoint does not record how its tensors are cut, so its TP cannot change")
    if tp == 1:
        return replace(job, splits={}, split_record=None)
    if job.pipeline or job.experts:
        raise UsageError("AutoTP cuts neither a PipelineModule nor deepspeed.moe layers; use --tp 1")
    parameters = {name: t for name, t in weights.items() if t.alias_of is None and t.kind is not Kind.BUFFER}
    axes = _axes(job, weights, parameters, draft)
    heads = config.get("num_key_value_heads") or config.get("num_attention_heads")
    heads = draft.settle("num_key_value_heads", source=heads)
    attention = {
        f"{'rows' if axis == 0 else 'columns'} of {name}": parameters[name].shape[axis]
        for name, axis in axes.items()
        if _is_attention(name)
    }
    if heads is None and attention:
        require_divisor("TP", tp, attention)
        draft.assume(f"TP {tp} divides the key-value heads (give their number with --set num_key_value_heads=N if not)")
    elif heads is not None and tp > heads:
        raise UsageError(f"{heads} KV heads do not divide by TP {tp}; use {nearest(tp, range(1, heads + 1))}")
    grain = job.settings.tensor_parallel.tp.get("tp_grain_size") or 1
    splits = {
        name: _split(axis, parameters[name].shape[axis], tp, heads if _is_attention(name) else None, grain)
        for name, axis in axes.items()
    }
    if thin := [name for name, how in splits.items() if 0 in how.widths]:
        raise UsageError(f"{thin[0]} of shape {list(parameters[thin[0]].shape)} is too small for TP {tp}")
    record = split_record({name: tensor.shape for name, tensor in parameters.items()}, splits, tp)
    return replace(job, splits=splits, split_record={**UNIVERSAL_VERSION, **record})


def _is_attention(name: str) -> bool:
    return not PLAIN_BY_TOKEN.fullmatch(name) and "embed_out" not in name and not MLP.search(name)


def _axes(
    job: Job, weights: Mapping[str, Tensor], parameters: Mapping[str, Tensor], draft: ZeroDraft
) -> dict[str, int]:
    """Those that the source has, or else the ones of the model's `tp_plan` in transformers."""
    axes: dict[str, int | None] = {}
    if job.splits:
        if fused := [name for name, how in job.splits.items() if any(len(runs) > 1 for runs in how.runs)]:
            raise UnsupportedError(f"{fused[0]} is a fused parameter, which can be joined (--tp 1) but not cut anew")
        axes = {name: how.axis for name, how in job.splits.items()}
    else:
        try:
            axes = usual_axes(parameters, draft.request.catalog)
        except UnknownSplitError as error:
            remedy = "a family file can say (--family FILE)"
            raise UnsupportedError(f"it is not known how AutoTP cuts {error}; {remedy}") from None
    vocabulary = draft.given.vocab_parallel_embedding
    tied = {tensor.alias_of for name, tensor in weights.items() if PLAIN_BY_TOKEN.fullmatch(name)}
    for name in filter(PLAIN_EMBEDDING.fullmatch, parameters):
        if vocabulary is not None:
            axes[name] = 0 if vocabulary else None
        elif name in tied and not job.splits:
            axes[name] = 0
            draft.assume(
                "AutoTP cuts the tied embedding and head by vocabulary, as it does with the tp_plan of transformers 5 "
                "(--set vocab_parallel_embedding=false keeps them whole)"
            )
    return {name: axis for name, axis in axes.items() if axis is not None}


def _split(axis: int, length: int, tp: int, heads: int | None, grain: int) -> Split:
    """Attention is cut between key-value heads and all else between grains. The first ranks get the odd ones."""
    unit = length // heads if heads and length % heads == 0 else grain if length >= grain else 1
    sizes = [unit * (stop - start) for start, stop in (even_split(length // unit, tp, rank) for rank in range(tp))]
    sizes[-1] += length % unit
    return consecutive(axis, sizes)

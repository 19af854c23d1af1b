"""How AutoTP cuts a model over another number of ranks."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace

from ckpttool.core.arrays.boxes import even_split
from ckpttool.core.divisors import nearest
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Kind, Tensor
from ckpttool.formats.deepspeed.layout.job import Job, Split
from ckpttool.formats.deepspeed.layout.splits import UnknownSplitError, consecutive, split_record, usual_axes
from ckpttool.formats.deepspeed.write.rank_files import UNIVERSAL_VERSION
from ckpttool.formats.deepspeed.write.settings import ZeroDraft
from ckpttool.formats.plan import require_divisor
from ckpttool.mapping.catalog import Catalog
from ckpttool.mapping.classes.parallel import class_with_plan, has_own_plan, planned_axes
from ckpttool.mapping.classes.rules import Config, setting
from ckpttool.mapping.classes.table import ModelClass, one_of_each
from ckpttool.mapping.tables.usual_names import MLP, PLAIN_BY_TOKEN, PLAIN_EMBEDDING, PLANNED_EMBEDDING
from ckpttool.mapping.wrappers import unwrapped

# What DeepSpeed 0.20.3 takes: the styles of a plan, the embeddings of other classes, and the keys that count heads.
_STYLES = {"colwise", "colwise_rep", "colwise_gather_output", "rowwise", "embedding_rowwise"}
_STYLES |= {"replicated", "replicated_with_grad_allreduce"}
_CUT_EMBEDDINGS = ("", "Gemma3TextScaledWordEmbedding")
_HEADS = ("num_key_value_heads", "num_kv_heads", "num_attention_heads", "n_heads", "n_head")


def with_tensor_parallelism(job: Job, weights: Mapping[str, Tensor], tp: int, draft: ZeroDraft, config: Config) -> Job:
    if job.splits is None:
        raise UnsupportedError("the checkpoint does not record how its tensors are cut, so its TP cannot change")
    if tp == 1:
        return replace(job, splits={}, split_record=None)
    if job.pipeline or job.experts:
        raise UsageError("AutoTP cuts neither a PipelineModule nor deepspeed.moe layers; use --tp 1")
    parameters = {name: t for name, t in weights.items() if t.alias_of is None and t.kind is not Kind.BUFFER}
    axes, text = _axes(job, weights, parameters, draft, config), setting(config, "text_config") or config
    heads = next(filter(None, (setting(text, key) for key in _HEADS)), None)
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
    is_by_token = PLAIN_BY_TOKEN.fullmatch(name) or PLANNED_EMBEDDING.fullmatch(name) or "embed_out" in name
    return not is_by_token and not MLP.search(name)


def _axes(
    job: Job, weights: Mapping[str, Tensor], parameters: Mapping[str, Tensor], draft: ZeroDraft, config: Config
) -> dict[str, int]:
    """Those that the source has, or else the ones of the model's `tp_plan` in transformers."""
    axes: dict[str, int | None] = {}
    kind, embeddings = None, list(filter(PLAIN_EMBEDDING.fullmatch, parameters))
    if job.splits:
        if fused := [name for name, how in job.splits.items() if any(len(runs) > 1 for runs in how.runs)]:
            raise UnsupportedError(f"{fused[0]} is a fused parameter, which can be joined (--tp 1) but not cut anew")
        axes = {name: how.axis for name, how in job.splits.items()}
    elif kind := _class_to_follow(parameters, config, draft.request.catalog):
        planned = _of_class(kind, parameters)
        embeddings = list(filter(PLANNED_EMBEDDING.fullmatch, planned))
        axes = {**planned, **dict.fromkeys(embeddings)}
    else:
        try:
            axes = usual_axes(parameters, draft.request.catalog)
        except UnknownSplitError as error:
            remedy = "--config can name a class with a tp_plan, or a family file can say (--family FILE)"
            raise UnsupportedError(f"it is not known how AutoTP cuts {error}; {remedy}") from None
    vocabulary = draft.given.vocab_parallel_embedding
    tied = {tensor.alias_of for name, tensor in weights.items() if PLAIN_BY_TOKEN.fullmatch(name)}
    can_cut = kind is None or kind.own_embedding in _CUT_EMBEDDINGS
    if kind and vocabulary and not can_cut:
        raise UsageError(f"--set vocab_parallel_embedding: AutoTP cannot cut a {kind.own_embedding}")
    for name in embeddings:
        if vocabulary is not None:
            axes[name] = 0 if vocabulary else None
        elif name in tied and not job.splits and can_cut:
            axes[name] = 0
            draft.assume(
                "AutoTP cuts the tied embedding and head by vocabulary, as it does with the tp_plan of transformers 5 "
                "(--set vocab_parallel_embedding=false keeps them whole)"
            )
    return {name: axis for name, axis in axes.items() if axis is not None}


def _class_to_follow(parameters: Mapping[str, Tensor], config: Config, catalog: Catalog) -> ModelClass | None:
    """A family's own names say how a dense model is cut, under any prefix. They do not say it for experts."""
    has_experts = any("expert" in name for name in parameters)
    return class_with_plan(parameters, config) if has_experts or not has_own_plan(config, catalog) else None


def _of_class(kind: ModelClass, parameters: Mapping[str, Tensor]) -> dict[str, int]:
    """A job whose plan AutoTP rejects brings its own, whose shards may have the same shapes and other rows."""
    if rejected := sorted(set(kind.tp_styles) - _STYLES):
        raise UnsupportedError(
            f"AutoTP rejects the tp_plan of {kind.name}, which has {', '.join(rejected)}; "
            "--set universal=true writes whole tensors, for a job with a partition_config of its own"
        )
    if unknown := [name for name in one_of_each(parameters) if not kind.has(unwrapped(name), saved=False)]:
        raise UnsupportedError(f"it is not known how AutoTP cuts {some_of(unknown)}, which a {kind.name} does not have")
    return planned_axes(kind, parameters)


def _split(axis: int, length: int, tp: int, heads: int | None, grain: int) -> Split:
    """Attention is cut between key-value heads and all else between grains. The first ranks get the odd ones."""
    unit = length // heads if heads and length % heads == 0 else grain if length >= grain else 1
    sizes = [unit * (stop - start) for start, stop in (even_split(length // unit, tp, rank) for rank in range(tp))]
    sizes[-1] += length % unit
    return consecutive(axis, sizes)

"""Names a Llama-like model as transformers does, as a `PipelineModule`, and with `deepspeed.moe` layers.

The pipeline is the usual one: the embedding, each block, the last norm, the head. A tied head is the embedding's
`TiedLayerSpec` again, with a `forward_fn`.
"""

from __future__ import annotations

import re
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.grouping import grouped
from ckpttool.core.tensors import Role, Tensor, tensor_key
from ckpttool.formats.common.neutral import require_family
from ckpttool.formats.common.own_names import model_from_names, under_target_names
from ckpttool.formats.deepspeed.layout.experts import ExpertName, parse_expert
from ckpttool.formats.deepspeed.layout.job import TIED, Job, Pipeline, owner_of
from ckpttool.formats.deepspeed.read.pipeline import USUAL_TIE
from ckpttool.formats.deepspeed.write.settings import ConvertSettings, ZeroDraft
from ckpttool.formats.plan import Request
from ckpttool.mapping.architecture import (
    ATTENTION,
    EMBEDDING,
    FINAL_NORM,
    HEAD,
    LAYERS_PREFIX,
    ROUTER,
    Architecture,
    Model,
)
from ckpttool.mapping.translate import renamed

PIPELINE_ASSUMED = "the PipelineModule's layers are the embedding, each block, the last norm and the head"
_BLOCK = re.compile(re.escape(LAYERS_PREFIX) + r"(\d+)\.(.*)")
_EXPERT_COUNTS = ("num_local_experts", "num_experts")
_DEEPSPEED_GATE = ".mlp.deepspeed_moe.gate.wg.weight"
_EXPERT = re.compile(r"(.*\.mlp)\.experts\.(\d+)(\..*)")


def _llama_names(weights: Mapping[str, Tensor]) -> dict[str, str] | None:
    """For the names of a pipeline. None if they are not, or its layers are not the usual ones."""
    layers = grouped(weights, owner_of)
    if len(layers) < 3 or not all(owner.isdecimal() or owner.startswith(TIED) for owner in layers):
        return None
    first, *rest = (layers[owner] for owner in sorted(layers, key=lambda o: int(o) if o.isdecimal() else -1))
    ends = [FINAL_NORM] if first[0].startswith(TIED) else [FINAL_NORM, HEAD]
    names = {}
    for neutral, layer in zip([EMBEDDING, *ends], [first, *rest[-len(ends) :]], strict=True):
        if len(layer) > 1 or len(weights[layer[0]].shape) != (1 if neutral == FINAL_NORM else 2):
            return None
        names[layer[0]] = neutral
    for index, layer in enumerate(rest[: -len(ends)]):
        prefix = next((name.partition(ATTENTION)[0] for name in layer if ATTENTION in name), None)
        if prefix is None:
            return None
        names |= {name: f"{LAYERS_PREFIX}{index}.{name.removeprefix(prefix)}" for name in layer}
    return names


def _out_of_pipeline(model: Model, names: Mapping[str, str]) -> Model:
    """`names` is what `_llama_names` gave."""
    model = renamed(model, names)
    if HEAD in model.weights:
        return model
    head = replace(model.weights[EMBEDDING], name=HEAD, alias_of=EMBEDDING)
    return replace(model, tensors={**model.tensors, head.key: head})


def _pipeline_names(weights: Mapping[str, Tensor]) -> tuple[dict[str, str], Pipeline]:
    """The inverse of `_llama_names`, and the pipeline as one stage."""
    blocks = {name: match for name in weights if (match := _BLOCK.fullmatch(name))}
    count = 1 + max((int(match[1]) for match in blocks.values()), default=-1)
    is_tied = HEAD in weights and weights[HEAD].alias_of == EMBEDDING
    files = {number: str(number) for number in range(count + 3 - is_tied)} | ({0: USUAL_TIE} if is_tied else {})
    names = {name: f"{int(match[1]) + 1}.{match[2]}" for name, match in blocks.items()}
    names |= {EMBEDDING: f"{files[0]}.weight", FINAL_NORM: f"{count + 1}.weight", HEAD: f"{count + 2}.weight"}
    if odd := sorted(weights.keys() ^ names.keys()):
        cause = "only a Llama-like model can become a PipelineModule"
        raise UnsupportedError(f"{cause}, and this one differs from that in {some_of(odd)}")
    return names, Pipeline(files, (tuple(files.values()),))


def _into_pipeline(model: Model, names: Mapping[str, str]) -> Model:
    """A tied head has no name of its own there."""
    head = model.weights.get(HEAD)
    gone = tensor_key(Role.MODEL, HEAD) if head and head.alias_of else None
    return renamed(replace(model, tensors={key: t for key, t in model.tensors.items() if key != gone}), names)


def _job_renamed(job: Job, names: Mapping[str, str], order: Collection[str]) -> Job:
    """`order` is the new module order, which the groups take."""
    position = {name: index for index, name in enumerate(order)}
    members = (sorted((names[name] for name in group.names), key=position.__getitem__) for group in job.groups)
    return replace(
        job,
        groups=tuple(replace(group, names=tuple(own)) for group, own in zip(job.groups, members, strict=True)),
        scalars={names[name]: scalars for name, scalars in job.scalars.items()},
        splits=job.splits and {names[name]: how for name, how in job.splits.items()},
        sub_groups=[[[names[name] for name in cut] for cut in cuts] for cuts in job.sub_groups],
        module_metadata=None,
    )


def _plain_expert_names(names: Collection[str]) -> dict[str, str]:
    """For the names of `deepspeed.moe` layers that replace a block's `mlp`."""
    experts = {name: expert for name in names if (expert := parse_expert(name))}
    gates = {name: name.removesuffix(_DEEPSPEED_GATE) + ROUTER for name in names if name.endswith(_DEEPSPEED_GATE)}
    return gates | {name: f"{e.layer}.experts.{e.number}{e.rest}" for name, e in experts.items()}


def _deepspeed_expert_names(names: Collection[str]) -> dict[str, str]:
    """The inverse of `_plain_expert_names`."""
    experts = {name: match for name in names if (match := _EXPERT.fullmatch(name))}
    gates = {name: name.removesuffix(ROUTER) + _DEEPSPEED_GATE for name in names if name.endswith(ROUTER)}
    return gates | {name: ExpertName(m[1], 0, m[3]).numbered(int(m[2])) for name, m in experts.items()}


def _require_same_routing(model: Model, architecture: Architecture) -> str:
    """`deepspeed.moe` scales one expert by its probability, and several by probabilities that sum to 1."""
    chosen = architecture.experts_per_token
    if not chosen:
        raise UnsupportedError("the model has deepspeed.moe layers, and its config describes a dense model")
    has_more = architecture.blocks or any(".shared_expert" in name for name in model.weights)
    if architecture.norm_topk != (chosen > 1) or has_more:
        raise UnsupportedError(
            f"deepspeed.moe with k={chosen} does not compute what the config describes: it has no shared expert, and "
            "normalises the chosen experts' probabilities exactly when there are several"
        )
    return f"the deepspeed.moe layers have k={chosen}, drop no tokens and route without noise"


def restructured(job: Job, model: Model, draft: ZeroDraft) -> tuple[Job, Model]:
    """Puts a job into a `PipelineModule` or takes it out, which changes the parameters' names."""
    has_stages = (draft.request.pp or len(draft.request.pp_layout or ())) > 1
    wanted = draft.given.pipeline
    if (job.pipeline is not None or has_stages if wanted is None else wanted) == (job.pipeline is not None):
        return job, model
    if job.splits is None or job.experts:
        raise UnsupportedError("only a dense, Llama-like model can enter or leave a PipelineModule")
    pipeline = None
    if job.pipeline is None:
        names, pipeline = _pipeline_names(model.weights)
        model = _into_pipeline(model, names)
    elif found := _llama_names(model.weights):
        names, model = found, _out_of_pipeline(model, found)
    else:
        raise UnsupportedError(f"the pipeline cannot become a plain module unless {PIPELINE_ASSUMED}")
    job = _job_renamed(job, names, model.weights)
    pipeline = pipeline and replace(pipeline, orders=(pipeline.order_on(0, job.groups),))
    job = replace(job, pipeline=pipeline, layout=replace(job.layout, pp=1))
    return job, replace(model, assumptions=(PIPELINE_ASSUMED,))


def as_the_job_names_it(
    model: Model, request: Request, given: ConvertSettings, like: Job | None
) -> tuple[Model, Pipeline | None]:
    weights = request.like.role("model") if request.like else {}
    if model.architecture is None and weights.keys() == model.weights.keys():
        return under_target_names(model, request), like.pipeline if like else None
    plain = (_llama_names(weights) if like and like.pipeline else _plain_expert_names(weights)) or {}
    if request.like and plain:
        ours = Model(request.like.tensors, {})
        ours = _out_of_pipeline(ours, plain) if like and like.pipeline else renamed(ours, plain)
        request = replace(request, like=replace(request.like, tensors=ours.tensors))
    has_moe = like.experts is not None if like else request.ep != 1 or bool(given.moe)
    if has_moe and model.architecture is not None and model.architecture.experts_per_token:
        model = replace(model, assumptions=(*model.assumptions, _require_same_routing(model, model.architecture)))
    model = under_target_names(model, request, "hf" if has_moe else None)
    inverse = {name: stored for stored, name in plain.items()}
    if like and like.pipeline:
        if (model.weights[HEAD].alias_of is None) != (HEAD in inverse):
            raise UsageError("--like holds another model: the head is tied in only one of the two")
        return _into_pipeline(model, inverse), like.pipeline
    if has_moe:
        return renamed(model, _deepspeed_expert_names(model.weights)), None
    if request.pp != 1 or given.pipeline:
        names, pipeline = _pipeline_names(model.weights)
        return replace(_into_pipeline(model, names), assumptions=(*model.assumptions, PIPELINE_ASSUMED)), pipeline
    return model, None


def plain_model(stored: Model, config: Mapping[str, Any], request: Request) -> Model:
    """Returns the neutral form of a known family's model, whichever structure the job gave it."""
    if names := _llama_names(stored.weights):
        stored = replace(_out_of_pipeline(stored, names), assumptions=(PIPELINE_ASSUMED,))
    if not (experts := _plain_expert_names(stored.weights)):
        return model_from_names(stored, config, request)
    if not any(map(config.get, _EXPERT_COUNTS)):
        raise UnsupportedError(
            "the model has deepspeed.moe layers, and its config describes a dense model; with k of 2 or more and no "
            f"dropped tokens it is a Mixtral, whose config --config {'must then be' if request.config else 'can give'}"
        )
    model = model_from_names(renamed(stored, experts), config, request)
    architecture = require_family(model, "a model with deepspeed.moe layers")
    return replace(model, assumptions=(*model.assumptions, _require_same_routing(model, architecture)))

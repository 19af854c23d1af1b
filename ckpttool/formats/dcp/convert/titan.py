"""Names a model as torchtitan does: its Llama through the neutral names, and any other as its adapters do."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role
from ckpttool.formats.common.neutral import require_family, target_rows, with_rows
from ckpttool.formats.common.own_names import model_from_names, under_target_names
from ckpttool.formats.dcp.convert.titan_options import RELEASES, TitanOptions, titan_options
from ckpttool.formats.draft import Draft
from ckpttool.formats.plan import Request
from ckpttool.mapping.architecture import EMBEDDING, Model, dimensions_of
from ckpttool.mapping.classes.forms import in_saved_form
from ckpttool.mapping.classes.published import to_published
from ckpttool.mapping.classes.table import native_class_of
from ckpttool.mapping.hf_config import config_of, family_of
from ckpttool.mapping.torchtitan.parts import OWN_EMBEDDING
from ckpttool.mapping.torchtitan.table import Adapter, adapters_for, language_model_of
from ckpttool.mapping.torchtitan.translate import adapter_of, to_hf, to_titan
from ckpttool.mapping.translate import from_neutral
from ckpttool.mapping.wrappers import unwrapped
from ckpttool.training.settings import Settings

_VERSION = "torchtitan's version, which decides the names,"


def out_of_titan(stored: Model, config: Mapping[str, Any] | None, request: Request) -> Model | None:
    """Returns the model as if it came from Hugging Face's files. None unless it has the names of an adapter."""
    if not (config and (adapter := adapter_of(stored.weights, config))):
        return None
    text = language_model_of(config)
    if text and (alone := adapter_of(stored.weights, text)) and all(map(alone.knows, stored.weights)):
        note = "the checkpoint has no vision tower, so it is the config's language model"
        stored, adapter, config = replace(stored, assumptions=(note,)), alone, text
    return model_from_names(to_hf(stored, adapter, config), None, replace(request, config=config), is_saved=True)


def into_titan(model: Model, draft: Draft[Settings]) -> tuple[Model, TitanOptions]:
    """Also says what the job's model must be set to, since its checkpoint records none of it."""
    request = draft.request
    like = {unwrapped(name): weight for name, weight in request.like.role(Role.MODEL).items()} if request.like else {}
    config = {"model_type": family_of(model, request.catalog).name} if model.architecture else model.config or {}
    if (text := language_model_of(config)) and EMBEDDING in model.weights:
        config = text
    if not (adapters := adapters_for(config)):
        return _as_llama(model, draft)
    adapter = _release(adapters, adapter_of(like, config), draft)
    if model.architecture:
        rows = next((weight.shape[0] for name, weight in like.items() if name.startswith(OWN_EMBEDDING)), None)
        model = with_rows(model, rows or target_rows(model, request), request)
        family = family_of(model, request.catalog)
        config, model = config_of(model, family), from_neutral(model, request.catalog.naming_of(family))
    elif (kind := native_class_of(config, model.weights)) and kind.fits(model.weights):
        model = to_published(in_saved_form(model, kind, config, keeps_ties=True), kind)
    model = to_titan(model, adapter, config)
    if like or not adapter.entry.is_balanced:  # a job that does not balance its experts has no bias for that
        spare = set(filter(adapter.is_balance, model.weights)) - like.keys()
        model = replace(model, tensors={key: t for key, t in model.tensors.items() if t.name not in spare})
    draft.launch["model"] = f"{adapter.entry.model}, with the sizes, the RoPE and the routing of the config"
    return under_target_names(model, request), RELEASES[adapter.version]


def _release(adapters: list[Adapter], of_like: Adapter | None, draft: Draft[Settings]) -> Adapter:
    by_version = {adapter.version: adapter for adapter in adapters}
    version = draft.settle("version", like=of_like and of_like.version, default=adapters[0].version, say=_VERSION)
    if version not in by_version:
        own = adapters[0]
        raise UsageError(f"torchtitan {version} has no {own.entry.model}; use --set version={own.version}")
    return by_version[version]


def _as_llama(model: Model, draft: Draft[Settings]) -> tuple[Model, TitanOptions]:
    if model.config and model.architecture is None and not isinstance(model.no_family, UnsupportedError):
        raise UsageError(f"torchtitan has no model of the type {model.config.get('model_type')}; use --to dcp")
    version = draft.settle("version", default="0.2", say="" if draft.has_like else _VERSION)
    architecture, size = require_family(model, "torchtitan"), dimensions_of(model)
    unusual = sorted(size.features) + [architecture.activation] * (architecture.activation != "silu")
    if architecture.heads * architecture.head_dim != size.hidden:
        unusual.append("heads x head size other than the hidden size")
    if size.tied and model.has_optimizer_state and version == "0.2" and not draft.has_like:
        unusual.append("a tied head (try --set version=0.4)")
    if unusual:
        raise UnsupportedError(f"torchtitan's Llama 3 cannot express this model: {', '.join(unusual)}")
    draft.launch |= {
        "model rope_theta": architecture.rope_theta,
        "model rope scaling": dict(architecture.rope_scaling or {}) or "none (the default is Llama 3's)",
        "model norm_eps": architecture.norm_eps,
    } | ({"model weight tying": True} if size.tied else {})
    model = under_target_names(model, draft.request, f"torchtitan-{version}")
    return model, titan_options(model.weights)

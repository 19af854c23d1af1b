"""Reads the model of a format that stores its user's own names: DCP, DeepSpeed, Hugging Face, or one file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import same_bits
from ckpttool.formats.common.neutral import NO_MODEL, target_rows, with_rows
from ckpttool.formats.plan import Request, one_sided
from ckpttool.mapping.architecture import EMBEDDING, HEAD, Model
from ckpttool.mapping.catalog import Catalog
from ckpttool.mapping.hf_config import architecture_from, family_named, family_of, setting
from ckpttool.mapping.in_memory import as_trained
from ckpttool.mapping.translate import from_neutral, renamed, to_neutral
from ckpttool.mapping.wrappers import unwrapped


def stored_model(source: Checkpoint, request: Request) -> Model:
    return model_from_names(Model(source.tensors, source.state.parameters), source.state.model_config, request)


def model_from_names(stored: Model, config: Mapping[str, Any] | None, request: Request) -> Model:
    """Returns neutral names if the config names a known family. Otherwise the last assumption says why not.

    Names alone are not enough: Gemma has Llama's names and computes something else.
    """
    stored = as_trained(stored, config) if config and stored.has_optimizer_state else stored
    config, catalog = request.config or config, request.catalog
    found = catalog.recognise(stored.weights)
    family = family_named(config, catalog) if config else None
    if config is None or family is None or found is None:
        why = NO_MODEL
        if config:
            why = "the tensors' names follow no known table" if family else f"{config['model_type']} is no known family"
        kept = renamed(stored, unwrapped)
        return replace(kept, assumptions=(*kept.assumptions, f"{why}, so tensors keep their names"))
    model = to_neutral(renamed(stored, found.bare), found.naming, architecture_from(config, family))
    head_is_stored = any(found.holds(name, HEAD) for name in stored.weights)
    return _tied_as_configured(model, bool(setting(config, family, "tie_word_embeddings")), head_is_stored)


def _tied_as_configured(model: Model, said_tied: bool, head_is_stored: bool) -> Model:
    """A head is never dropped, or made up, on the config's word alone."""
    head, embedding = model.weights[HEAD], model.weights[EMBEDDING]
    if not head_is_stored and not said_tied:
        raise UnsupportedError(f"the model lacks {HEAD}, and its config does not tie that to the embedding")
    if head.alias_of or not said_tied:
        return model
    trained = any(tensor.name == HEAD and tensor.is_optimizer_state for tensor in model.tensors.values())
    if trained or not same_bits(head.array, embedding.array):
        note = "the config ties the head to the embedding, but they differ; the head is kept, untied"
        return replace(model, assumptions=(*model.assumptions, note))
    return replace(model, tensors={**model.tensors, head.key: replace(embedding, name=HEAD, alias_of=EMBEDDING)})


def under_target_names(model: Model, request: Request, naming: str | None = None) -> Model:
    """Returns the target job's state dict: that of `--like`, or else of transformers' class for the family."""
    like = request.like.role(Role.MODEL) if request.like else {}
    found = request.catalog.recognise(like) if model.architecture and like else None
    if model.architecture is not None:
        rows = (like[name].shape[0] for name in like if found and found.holds(name, EMBEDDING))
        model = with_rows(model, next(rows, 0) or target_rows(model, request), request)
        table = found.naming if found else request.catalog.namings[naming or _in_memory(model, request.catalog)]
        model = from_neutral(model, table)
    if not like:
        return model
    names = {found.bare(name) if found else unwrapped(name): name for name in like}
    if unmatched := one_sided(model.weights, names, "has"):
        is_unknown = model.architecture is None and NO_MODEL in "".join(model.assumptions)
        advice = ". If only the names differ, --config FILE lets them be translated" if is_unknown else ""
        raise UsageError(f"--like holds another model: {unmatched}{advice}")
    model = renamed(model, names)
    weights = model.weights
    for name, weight in weights.items():
        if weight.shape != like[name].shape:
            raise UsageError(f"--like has {name} as {list(like[name].shape)}, and the source as {list(weight.shape)}")
        owner = weights.get(like[name].alias_of or name, weight)
        if owner.array is not weight.array and not same_bits(owner.array, weight.array):
            raise UsageError(f"--like ties {name} to {owner.name}, and in the source they differ")
    return replace(model, tensors={weights[name].key: weights[name] for name in like} | dict(model.tensors))


def _in_memory(model: Model, catalog: Catalog) -> str:
    family = family_of(model, catalog)
    return family.in_memory or family.saved

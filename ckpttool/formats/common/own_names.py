"""Reads the model of a format that stores its user's own names: DCP, DeepSpeed, Hugging Face, or one file."""

from __future__ import annotations

import re
from contextlib import nullcontext, suppress
from dataclasses import replace

from ckpttool.core.checkpoint import Checkpoint, updated_names
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role
from ckpttool.engine.fetch import same_bits
from ckpttool.formats.common.neutral import NO_MODEL, target_rows, with_rows
from ckpttool.formats.plan import Request, one_sided
from ckpttool.mapping.architecture import EMBEDDING, HEAD, Model
from ckpttool.mapping.catalog import Catalog, Recognised
from ckpttool.mapping.classes.expectations import missing_prefix
from ckpttool.mapping.classes.forms import in_memory_form, in_saved_form, under_todays_names
from ckpttool.mapping.classes.published import from_published
from ckpttool.mapping.classes.rules import Config
from ckpttool.mapping.classes.table import class_name, class_of, is_bare, native_class_of, one_of_each
from ckpttool.mapping.family import Family
from ckpttool.mapping.hf_config import architecture_from, config_of, family_named, family_of, setting
from ckpttool.mapping.in_memory import as_trained
from ckpttool.mapping.mtp import MTP_KEY
from ckpttool.mapping.naming import Naming
from ckpttool.mapping.translate import from_neutral, renamed, to_neutral
from ckpttool.mapping.wrappers import unwrapped, unwrapped_outside


def stored_model(source: Checkpoint, request: Request, is_saved: bool = False) -> Model:
    stored = Model(source.tensors, source.state.parameters)
    return model_from_names(stored, source.state.model_config, request, is_saved)


def model_from_names(stored: Model, config: Config | None, request: Request, is_saved: bool = False) -> Model:
    """Returns the model under the neutral names if it is of a known family, and else as transformers holds it.

    Names alone tell no family: Gemma has Llama's names and computes something else. `is_saved` says that they are
    those of `save_pretrained`.
    """
    if config and stored.has_optimizer_state:
        stored, is_saved = as_trained(stored, config), False
    if not (config := request.config or config):
        kept = renamed(stored, unwrapped)
        return replace(kept, assumptions=(*kept.assumptions, f"{NO_MODEL}, so tensors keep their names"))
    why: str | UnsupportedError = "the tensors' names follow no known table"
    if (family := family_named(config, request.catalog)) is None:
        why = f"{config['model_type']} is no known family"
    elif _stays_bare(stored, config, request):
        why = f"a {class_name(config)} has no head"
    elif (found := request.catalog.recognise(stored.weights, family)) and _needs_family(family, found, request):
        try:
            return _of_family_in_any_form(stored, config, family, found, request.catalog)
        except UnsupportedError as error:
            if _is_plain(config, family) and (request.to or not family.blocks):
                raise
            why = error
    held = _as_held(_without_wrappers(stored, config), config, is_saved, request)
    return replace(held, config=config, no_family=why)


def _stays_bare(model: Model, config: Config, request: Request) -> bool:
    """A family gives every model a head. Only some targets need that."""
    is_free = request.like is None and request.to not in (None, "megatron", "nanotron", "torchtitan")
    return is_free and is_bare(config) and not any(name.endswith(HEAD) for name in model.weights)


def _without_wrappers(model: Model, config: Config) -> Model:
    """An inner `module` is the model's own if its class has one, as LeViT does, or if only some names have it."""
    names = [unwrapped_outside(name) for name in one_of_each(model.weights)]
    kind = native_class_of(config, names)
    is_own = "module" in re.split(r"\W", kind.tensors) if kind else not all(".module." in name for name in names)
    return renamed(model, unwrapped_outside if is_own else unwrapped)


def _as_held(model: Model, config: Config, is_saved: bool, request: Request) -> Model:
    kind = native_class_of(config, model.weights)
    if kind and not is_saved:
        return model
    model = from_published(model, kind) if kind else model
    if request.to == "torchtitan" and not (kind and kind.loads_either_way):  # its tables start from the files' names
        return under_todays_names(model, kind, missing_prefix(kind, model.weights)) if kind else model
    if kind and (kind.refusal or kind.fits(model.weights) or missing_prefix(kind, model.weights)):
        model = in_memory_form(model, kind, config)
        note = f"the tensors are named as transformers holds a {kind.name} in memory"
        if class_name(config) not in ("", kind.name):
            note = f"ckpttool's table of classes lacks this {class_name(config)}, so it follows a {kind.name}'s rules"
    else:
        note = f"the names are not those of a {kind.name}, so tensors keep them" if kind else beyond_the_table(config)
    return replace(model, assumptions=(*model.assumptions, note))


def beyond_the_table(config: Config) -> str:
    name = class_name(config) or config.get("model_type") or config.get("_class_name")
    lacked = f"ckpttool's table of classes lacks this {name}"
    return f"{'the model has code of its own' if config.get('auto_map') else lacked}, so tensors keep their names"


def _is_plain(config: Config, family: Family) -> bool:
    """Says whether a config describes the family's own class, so that tensors which do not fit it are a fault."""
    try:
        architecture_from(config, family)
    except UnsupportedError:
        return False
    return not config.get("auto_map") and class_name(config) in ("", family.model_class)


def _of_family_in_any_form(stored: Model, config: Config, family: Family, found: Recognised, catalog: Catalog) -> Model:
    """Published files may have older names or transposed experts, which the table of classes knows."""
    try:
        return _of_family(stored, config, family, found)
    except (UnsupportedError, UsageError):
        if not (family.blocks and (kind := class_of(config, stored.weights))):
            raise
        # With older names the first error is only about those, and the second has the cause.
        has_older_names = any(kind.as_today(name, "") != name for name in one_of_each(stored.weights))
        with nullcontext() if has_older_names else suppress(UnsupportedError, UsageError):
            held = in_memory_form(renamed(stored, unwrapped), kind, config)
            return _of_family(held, config, family, Recognised(catalog.naming_of(family, in_memory=True), ""))
        raise


def _of_family(stored: Model, config: Config, family: Family, found: Recognised) -> Model:
    model = to_neutral(renamed(stored, found.bare), found.naming, architecture_from(config, family))
    head_is_stored = any(found.holds(name, HEAD) for name in stored.weights)
    return _tied_as_configured(model, bool(setting(config, family, "tie_word_embeddings")), head_is_stored)


def _needs_family(family: Family, found: Recognised, request: Request) -> bool:
    """Among transformers' own files and state dicts, a family that lists its blocks goes by the table of classes."""
    if not family.blocks or found.naming.name != family.name or MTP_KEY in request.settings:
        return True
    return request.to in ("megatron", "nanotron") if request.to else request.config is not None


def _tied_as_configured(model: Model, said_tied: bool, head_is_stored: bool) -> Model:
    """A head is never dropped, or made up, on the config's word alone."""
    head, embedding = model.weights[HEAD], model.weights[EMBEDDING]
    if not head_is_stored and not said_tied:
        raise UnsupportedError(f"the model lacks {HEAD}, and its config does not tie that to the embedding")
    if head.alias_of or not said_tied:
        return model
    if HEAD in updated_names(model.tensors, model.parameters) or not same_bits(head.array, embedding.array):
        note = "the config ties the head to the embedding, but they differ; the head is kept, untied"
        return replace(model, assumptions=(*model.assumptions, note))
    return replace(model, tensors={**model.tensors, head.key: replace(embedding, name=HEAD, alias_of=EMBEDDING)})


def _naming_of_like(model: Model, request: Request) -> Recognised | None:
    like = request.like.role(Role.MODEL) if request.like else {}
    return (
        request.catalog.recognise(like, _with_blocks(model, request.catalog)) if model.architecture and like else None
    )


def _with_target_rows(model: Model, request: Request, found: Recognised | None) -> Model:
    like = request.like.role(Role.MODEL) if request.like else {}
    rows = (like[name].shape[0] for name in like if found and found.holds(name, EMBEDDING))
    return with_rows(model, next(rows, 0) or target_rows(model, request), request)


def target_config(model: Model, request: Request) -> Config | None:
    """Describes what `under_target_names` returns, which may have lost its vocabulary's padding."""
    if model.architecture is None:
        return model.config
    model = _with_target_rows(model, request, _naming_of_like(model, request))
    return config_of(model, family_of(model, request.catalog))


def under_target_names(model: Model, request: Request, naming: str | None = None) -> Model:
    """Returns the target job's state dict: that of `--like`, or else of transformers' class for the family."""
    like, found = request.like.role(Role.MODEL) if request.like else {}, _naming_of_like(model, request)
    if model.architecture is not None:
        model = _with_target_rows(model, request, found)
        table = found.naming if found else _in_memory(model, request.catalog, naming)
        model = from_neutral(model, table)
    if not like:
        return model
    names = {found.bare(name) if found else unwrapped(name): name for name in like}
    if model.config and model.weights.keys() != names.keys() and (kind := class_of(model.config, names)):
        # A job on transformers 4 may hold a model as its files do, and one with `auto_map` may use transformers' code.
        is_held = all(kind.has(name, saved=False) for name in names)
        model = in_memory_form(model, kind, model.config) if is_held else in_saved_form(model, kind, model.config, True)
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


def config_for_tp(model: Model, request: Request) -> Config | None:
    """Returns what tensor parallelism needs of a model's config: its heads, and its class if that has the plan."""
    if model.architecture is None:
        return model.config or request.config
    is_plain = not (model.architecture.blocks or model.architecture.experts_per_token)
    family = None if is_plain or (request.tp or 1) == 1 else family_of(model, request.catalog)
    named = {"model_type": family.name, "architectures": [family.model_class]} if family else {}
    return {**named, "num_key_value_heads": model.architecture.kv_heads}


def _with_blocks(model: Model, catalog: Catalog) -> Family | None:
    """Returns the model's family if it matters to the names, as it does for a block with settings."""
    return family_of(model, catalog) if model.architecture and model.architecture.blocks else None


def _in_memory(model: Model, catalog: Catalog, naming: str | None) -> Naming:
    return catalog.namings[naming] if naming else catalog.naming_of(family_of(model, catalog), in_memory=True)

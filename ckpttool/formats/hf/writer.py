"""Writes a Hugging Face folder for a model that keeps its own names. That needs no family."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate

from ckpttool.core.checkpoint import Checkpoint
from ckpttool.core.errors import UsageError
from ckpttool.core.findings import some_of
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.own_names import beyond_the_table, model_from_names
from ckpttool.formats.hf.translator import ShardSettings, folder_plan, is_diffusers
from ckpttool.formats.plan import Plan, Request
from ckpttool.mapping.architecture import HEAD, Model
from ckpttool.mapping.classes.expectations import Expected
from ckpttool.mapping.classes.forms import in_saved_form, under_todays_names
from ckpttool.mapping.classes.rules import Config
from ckpttool.mapping.classes.table import ModelClass, class_name, native_class_of, one_of_each
from ckpttool.mapping.hf_config import for_both_versions
from ckpttool.mapping.translate import renamed

# A model that brings its own code, or takes images, does not load without these.
_NEEDED = re.compile(r".+\.py|(generation|\w*processor)_config\.json")
_DEEPEST_PREFIX = 3
_DTYPE_KEYS = ("dtype", "torch_dtype")


def needs_no_family(source: Checkpoint, request: Request) -> bool:
    """Says whether a Hugging Face folder holds a model that no family describes."""
    config = request.config or source.state.model_config
    return bool(config and model_from_names(Model(source.tensors, {}), config, request).config)


def as_it_is(source: Checkpoint, request: Request) -> Plan:
    """Writes a Hugging Face folder's model again, perhaps with other values."""
    beside = {os.path.basename(file.path): file for file in source.files}
    copied = {name: file for name, file in beside.items() if _NEEDED.fullmatch(name)} | dict(request.tokenizer_files)
    config = request.config or source.state.model_config or {}
    is_tied, weights = config.get("tie_word_embeddings", True), source.role(Role.MODEL).values()
    kept = [w for w in weights if not (is_tied and w.alias_of and w.name.endswith(HEAD))]
    return _plan(kept, config, replace(request, tokenizer_files=copied), source.assumptions)


def of_own_class(model: Model, request: Request) -> Plan:
    """Writes a job's state dict as `save_pretrained` would. transformers also loads the names that it has in memory."""
    config = dict(model.config or {})
    if not (config.get("model_type") or is_diffusers(config)):
        raise UsageError("the model's config has no model_type, so transformers could not load the folder")
    if name := class_name(config):
        config["architectures"] = [name]
    floats = (weight for weight in model.weights.values() if weight.dtype.is_float)
    if largest := max(floats, key=lambda weight: weight.array.size, default=None):
        request = replace(request, dtype=request.dtype or largest.dtype)
    if kind := native_class_of(config, model.weights):
        model = _without_outer_module(model, kind)
        kind = native_class_of(config, model.weights)
    if kind and kind.is_named_by(config):
        config["architectures"], model = [kind.name], under_todays_names(model, kind)
        notes = [*_remarks(model, kind, config), f"the tensors are named as transformers saves a {kind.name}"]
        model = in_saved_form(model, kind, config)
    elif kind and kind.fusions and not (kind.renames or kind.backbones) and kind.fits(model.weights):
        notes = [f"ckpttool's table of classes lacks this {name}, so it is saved as a {kind.name} is"]
        model = in_saved_form(model, kind, config, keeps_ties=True)
    else:
        notes = [beyond_the_table(config)]
    return _plan(model.weights.values(), config, request, tuple(dict.fromkeys((*model.assumptions, *notes))))


def _without_outer_module(model: Model, kind: ModelClass) -> Model:
    """A job may hold the model within a module of its own, as Lightning does."""
    names = one_of_each(model.weights)
    words = next(iter(names), "").split(".")[:_DEEPEST_PREFIX]
    prefixes = accumulate((f"{word}." for word in words), initial="")
    prefix = max(prefixes, key=lambda prefix: kind.count_known([name.removeprefix(prefix) for name in names]))
    return renamed(model, lambda name: name.removeprefix(prefix))


def _remarks(model: Model, kind: ModelClass, config: Config) -> Iterator[str]:
    """Refuses a config that is another model's, since `from_pretrained` would start what is missing at random."""
    weights, described = model.weights, f"the config describes a {kind.name}"
    unknown, expected = [name for name in weights if not kind.knows(name)], Expected(kind, config, weights)
    if not kind.fits(weights):
        raise UsageError(f"{described}, which has no {some_of(unknown)}; give the model's own config")
    for weight, shape in expected.misshapen():
        raise UsageError(f"{described} whose {weight.name} is {list(shape)}, and the source's is {list(weight.shape)}")
    has_head = HEAD not in kind.templates or HEAD in weights or any(HEAD in tie for tie in kind.tied(config))
    if lacking := [*expected.lacking(), *[HEAD] * (not has_head)]:
        raise UsageError(f"{described}, and the source lacks its {some_of(lacking)}; give the model's own config")
    for stack, stored, said in expected.layer_counts():
        if stored < said:
            raise UsageError(f"{described} with {said} of {stack}, and the source has {stored}")
        yield f"{described} with {said} of {stack}, so transformers would not load all {stored}"
    if unknown:
        yield f"{kind.name} is not known to have {some_of(unknown)}, which transformers may pass over"


def _plan(weights: Iterable[Tensor], config: Config, request: Request, notes: Sequence[str]) -> Plan:
    request.accept_only("a Hugging Face folder", options=(), settings=ShardSettings)
    request.refuse("a Hugging Face folder that keeps its names", "like", "family")
    config = for_both_versions(config)
    if request.dtype and not is_diffusers(config):
        config |= dict.fromkeys([key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS, request.dtype.name)
    return folder_plan(weights, config, request, notes)

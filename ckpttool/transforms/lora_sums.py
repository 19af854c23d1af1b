"""Adds an adapter to its base model's weights, as lazy arrays. The result keeps the base's names."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, FLOAT64
from ckpttool.core.arrays.formulas import Updated
from ckpttool.core.arrays.lazy import Array
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.lora.config import Config, require_unchanged_base
from ckpttool.formats.common.lora.extract import Lora
from ckpttool.mapping.classes.loaded import Loaded
from ckpttool.mapping.lora import belongs_to_lora, in_base
from ckpttool.mapping.tables import usual_names
from ckpttool.mapping.ties import possible_tie
from ckpttool.transforms.cast import checked_cast
from ckpttool.transforms.dora import with_norms
from ckpttool.transforms.lora_updates import Update, required, updates

_TIED, _TEXT = "tie_word_embeddings", "text_config"


def merged(base: Checkpoint, lora: Lora, stays_wide: bool) -> Checkpoint:
    """Rounds changed weights to the base's type, or leaves them float32 or float64 for the caller to round once."""
    require_unchanged_base(lora.config)
    weights, config = base.role(Role.MODEL), dict(base.state.model_config or {})
    if config.get("quantization_config"):
        raise UnsupportedError("--base is quantised; give the unquantised model, or for FP8 add --dtype bfloat16")
    loaded = _loaded(weights, config)
    if head := loaded.left_out_head():
        weights[head.alias] = replace(weights[head.owner], name=head.alias, alias_of=head.owner, replicas=())
        loaded = _loaded(weights, config)
    held = _replaced(loaded, lora)
    for update in updates(lora, loaded):
        held[update.name] = _sum(held.get(update.name, loaded[update.name]), update)
    changed = loaded.as_stored(held, _wide)

    # While it was trained, an adapter on one of two tied weights left the other as it was.
    ties = {name: weight.alias_of for name, weight in weights.items() if weight.alias_of}
    if config.get(_TIED) and (tie := possible_tie(weights)) and tie.owner not in ties:
        ties[tie.alias] = tie.owner  # some files store a tied head all the same
    untied = [name for name, owner in ties.items() if changed.keys() & {name, owner}]
    for name in untied:
        if lora.config.get("ensure_weight_tying") and not changed.keys() >= {name, ties[name]}:
            raise UnsupportedError(f"ensure_weight_tying is set, and the adapter changes only one side of {name}'s tie")
        weights[name] = replace(weights[name], alias_of=None)
        config |= {_TIED: False} | _in_text_section(config, {_TIED: False})
    if head and head.alias not in untied:
        del weights[head.alias]
    for name, array in changed.items():
        weight = weights[name]
        is_kept = stays_wide or array.dtype is weight.dtype
        weights[name] = replace(
            weight, array=array if is_kept else checked_cast(array, weight.dtype, weight), replicas=()
        )
    config |= _vocabulary(weights, loaded.stored, config)
    notes = (f"the adapter changes a tied weight, so {name} is stored on its own" for name in untied)
    state = replace(base.state, model_config=config if base.state.model_config else None)
    return replace(base, tensors=by_key(weights.values()), state=state, assumptions=(*lora.assumptions, *notes))


def _loaded(weights: Mapping[str, Tensor], config: Config) -> Loaded:
    return Loaded({name: weight.array for name, weight in weights.items()}, dict(config))


def _replaced(base: Loaded, lora: Lora) -> dict[str, Array]:
    """Returns the whole tensors of the adapter, and a frozen vocabulary that the run resized."""
    whole = {required(in_base(name), base): a for name, a in lora.arrays.items() if not belongs_to_lora(name)}
    frozen = {found: array for name, array in lora.frozen.items() if (found := base.find(name))}
    changed = {name: array for name, array in frozen.items() if array.shape != base[name].shape} | whole
    for name, array in changed.items():
        kept, theirs = int(bool(usual_names.BY_TOKEN.fullmatch(name))), base[name].shape
        if array.shape[kept:] != theirs[kept:]:
            raise UsageError(f"--base is another model: it has {name} as {list(theirs)}, not {list(array.shape)}")
    return {name: _wide(array) if array.dtype.is_float else array for name, array in changed.items()}


def _sum(weight: Array, update: Update) -> Array:
    name, shape = update.name, update.product.shape
    if not weight.dtype.is_float or weight.dtype.itemsize == 1:
        raise UnsupportedError(f"--base has {name} as {weight.dtype}; give the unquantised model")
    if weight.shape != shape:
        raise UsageError(f"--base is another model: it has {name} as {list(weight.shape)}, not {list(shape)}")
    total = Updated(_wide(weight), update.product, update.scale)
    return with_norms(total, update.magnitude, update.is_transposed) if update.magnitude else total


def _wide(array: Array) -> Array:
    return array if array.dtype is FLOAT64 else cast(array, FLOAT32)


def _vocabulary(weights: Mapping[str, Tensor], before: Mapping[str, Array], config: Config) -> dict[str, Any]:
    resized = [name for name, weight in weights.items() if weight.shape != before[name].shape]
    if not resized:
        return {}
    rows = {w.shape[0] for name, w in weights.items() if usual_names.BY_TOKEN.fullmatch(name)}
    size = {"vocab_size": max(rows)}
    changes = (size if "vocab_size" in config else {}) | _in_text_section(config, size)
    if len(rows) > 1 or (config and not changes):
        raise UnsupportedError(f"the adapter resizes {resized[0]}, and the rest of --base cannot follow")
    return changes


def _in_text_section(config: Config, changes: Config) -> dict[str, Any]:
    """A multimodal config has the language model's settings apart."""
    return {_TEXT: {**config[_TEXT], **changes}} if isinstance(config.get(_TEXT), Mapping) else {}

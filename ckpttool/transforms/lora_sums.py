"""Adds an adapter to its base model's weights, as lazy arrays: `W + scale * (B @ A)`."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace
from functools import partial

import numpy as np

from ckpttool.core.arrays.casting import cast
from ckpttool.core.arrays.dtypes import FLOAT32, FLOAT64, Values
from ckpttool.core.arrays.generated import product
from ckpttool.core.arrays.lazy import Array, Computed
from ckpttool.core.arrays.views import permute
from ckpttool.core.checkpoint import Checkpoint, by_key
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.core.tensors import Role, Tensor
from ckpttool.formats.common.lora.config import Config, require_unchanged_base, scale_of
from ckpttool.formats.common.lora.extract import Lora
from ckpttool.mapping.catalog import builtin
from ckpttool.mapping.classes.braces import expanded
from ckpttool.mapping.classes.rules import template_of
from ckpttool.mapping.classes.table import native_class_of
from ckpttool.mapping.lora import Factor, factor_named, in_base
from ckpttool.mapping.tables import usual_names
from ckpttool.mapping.ties import possible_tie


def merged(base: Checkpoint, lora: Lora) -> Checkpoint:
    """Returns the merged model. Changed weights are float32, or float64, so that the caller rounds them once."""
    require_unchanged_base(lora.config)
    weights, config = base.role(Role.MODEL), dict(base.state.model_config or {})
    if config.get("quantization_config"):
        raise UnsupportedError("--base is quantised; give the unquantised model, or for FP8 add --dtype bfloat16")
    changed = _replaced(weights, lora)
    for saved, array in lora.arrays.items():
        if (factor := factor_named(saved)) and factor.letter == "A":
            name = _required(f"{factor.module}.weight", weights)
            update = _update(factor, array, lora.arrays[factor.partner.saved_name], lora.config, config)
            scale = scale_of(lora.config, factor.module, array.shape[0])
            changed[name] = _sum(name, changed.get(name, weights[name].array), update, scale)

    # While it was trained, an adapter on one of two tied weights left the other as it was.
    ties = {name: weight.alias_of for name, weight in weights.items() if weight.alias_of}
    if config.get("tie_word_embeddings") and (tie := possible_tie(weights)) and tie.owner not in ties:
        ties[tie.alias] = tie.owner  # some files store a tied head all the same
    untied = [name for name, owner in ties.items() if changed.keys() & {name, owner}]
    for name in untied:
        if lora.config.get("ensure_weight_tying") and not changed.keys() >= {name, ties[name]}:
            raise UnsupportedError(f"ensure_weight_tying is set, and the adapter changes only one side of {name}'s tie")
        weights[name] = replace(weights[name], alias_of=None)
        config["tie_word_embeddings"] = False
    weights |= {name: replace(weights[name], array=array, replicas=()) for name, array in changed.items()}
    config |= _vocabulary(weights, base.role(Role.MODEL), config)
    notes = (f"the adapter changes a tied weight, so {name} is stored on its own" for name in untied)
    state = replace(base.state, model_config=config if base.state.model_config else None)
    return replace(base, tensors=by_key(weights.values()), state=state, assumptions=(*lora.assumptions, *notes))


def _replaced(weights: Mapping[str, Tensor], lora: Lora) -> dict[str, Array]:
    """Returns the whole tensors of the adapter, and a frozen vocabulary that the run resized."""
    whole = {_required(in_base(name), weights): a for name, a in lora.arrays.items() if not factor_named(name)}
    frozen = {found: array for name, array in lora.frozen.items() if (found := _found(name, weights))}
    changed = {name: array for name, array in frozen.items() if array.shape != weights[name].shape} | whole
    for name, array in changed.items():
        kept, theirs = int(bool(usual_names.BY_TOKEN.fullmatch(name))), weights[name].shape
        if array.shape[kept:] != theirs[kept:]:
            raise UsageError(f"--base is another model: it has {name} as {list(theirs)}, not {list(array.shape)}")
    return {name: _wide(array) if array.dtype.is_float else array for name, array in changed.items()}


def _found(name: str, names: Collection[str]) -> str | None:
    """Some published files, GPT-2's among them, leave out the model's outermost name."""
    outermost, _, rest = name.partition(".")
    if name in names:
        return name
    return rest if rest in names and not any(other.startswith(f"{outermost}.") for other in names) else None


def _required(name: str, names: Collection[str]) -> str:
    if found := _found(name, names):
        return found
    raise UsageError(f"--base is another model, or names its tensors differently: it has no {name}")


def _update(factor: Factor, a: Array, b: Array, adapter: Config, base: Config) -> Array:
    if len(a.shape) != 2 or len(b.shape) != 2:
        raise UnsupportedError(f"{factor.module} has LoRA on a convolution, which ckpttool does not merge")
    if factor.of_embedding or _is_conv1d(factor.module, adapter, base):
        return product(permute(a, (1, 0)), permute(b, (1, 0)))
    return product(b, a)


def _is_conv1d(module: str, adapter: Config, base: Config) -> bool:
    """peft overrules `fan_in_fan_out` by the layer's class, and a square weight would not show the mistake."""
    if (kind := native_class_of(base, [weight := f"{module}.weight"])) and kind.knows(weight):
        return template_of(weight) in expanded(kind.conv1d)
    return bool(adapter.get("fan_in_fan_out")) and base.get("model_type") not in builtin().families


def _sum(name: str, weight: Array, update: Array, scale: float) -> Array:
    if not weight.dtype.is_float or weight.dtype.itemsize == 1:
        raise UnsupportedError(f"--base has {name} as {weight.dtype}; give the unquantised model")
    if weight.shape != update.shape:
        raise UsageError(f"--base is another model: it has {name} as {list(weight.shape)}, not {list(update.shape)}")
    weight = _wide(weight)
    return Computed(weight.dtype, partial(_add_scaled, np.float32(scale)), weight, update)


def _add_scaled(scale: np.float32, out: Values, weight: Values, update: Values) -> None:
    with np.errstate(all="ignore"):
        np.add(weight, update * scale, out=out)


def _wide(array: Array) -> Array:
    return array if array.dtype is FLOAT64 else cast(array, FLOAT32)


def _vocabulary(weights: Mapping[str, Tensor], before: Mapping[str, Tensor], config: Config) -> dict[str, int]:
    resized = [name for name, weight in weights.items() if weight.shape != before[name].shape]
    if not resized:
        return {}
    rows = {w.shape[0] for name, w in weights.items() if usual_names.BY_TOKEN.fullmatch(name)}
    if len(rows) > 1 or (config and "vocab_size" not in config):
        raise UnsupportedError(f"the adapter resizes {resized[0]}, and the rest of --base cannot follow")
    return {"vocab_size": rows.pop()}

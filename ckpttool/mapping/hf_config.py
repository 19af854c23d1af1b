"""Translates an architecture to and from a Hugging Face `config.json`, of transformers 4 or 5."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping
from functools import cache
from typing import Any

from ckpttool.containers.typed import typed
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.mapping.architecture import EMBEDDING, Architecture, Dimensions, Model, dimensions_of, layers_at_interval
from ckpttool.mapping.blocks import READ_OFF, blocks, in_words, is_set
from ckpttool.mapping.catalog import Catalog
from ckpttool.mapping.family import Derived, Family

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
FIXED_IN_ALL = {"is_causal": True}
"""Keys that transformers obeys in every class, and the one value that another framework's model has."""
_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_DTYPE_KEYS, _SYNONYMS = ["dtype", "torch_dtype"], {"num_experts": "num_local_experts"}
_SIZES = """hidden_size num_attention_heads num_key_value_heads head_dim num_hidden_layers vocab_size
    max_position_embeddings original_max_position_embeddings sliding_window num_experts_per_tok"""
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_SIZES.split(), int),
    **dict.fromkeys(("rms_norm_eps", "rope_theta"), float),
    **dict.fromkeys(("rope_scaling", "rope_parameters"), dict),
    "hidden_act": str,
    "layer_types": list[str],
    "sliding_window_pattern": int,
    "query_pre_attn_scalar": float,
}
_OF_ROPE = ("partial_rotary_factor", "mrope_section")
_CONTEXT, _FROM_A_CONTEXT = "original_max_position_embeddings", ("yarn", "llama3", "longrope")
_OF_THE_WHOLE = ("model_type", "architectures", "tie_word_embeddings")
_OF_IMAGES = ("_token_id", "_token_index", "_per_image")
_SLIDING, _FULL = "sliding_attention", "full_attention"
_LETTERS = {"mamba2": "M", "attention": "*", "mlp": "-", "experts": "E"}


def setting(config: Mapping[str, Any], family: Family, key: str) -> Any:
    """Returns a setting of the config. `key` is Llama's word for it, or a block's."""
    own, config = family.keys.get(key, key), _flat(config, family)
    if not own or own not in config:
        return {**_DEFAULTS, **_block_defaults(), **family.defaults}.get(key)
    usual = family.defaults.get(key) or _block_defaults().get(key)
    return _checked(config, own, _TYPES.get(key, type(usual) if key in _block_defaults() and usual else object))


@cache
def _block_defaults() -> dict[str, Any]:
    return {key: value for block in blocks().values() for key, value in block.settings.items()}


def _flat(config: Mapping[str, Any], family: Family) -> Mapping[str, Any]:
    """Brings the settings of a model's towers to the top. Those of the vision tower get dotted names."""
    if not family.text_config:
        return config
    text, vision = (_checked({key: None, **config}, key, dict) or {} for key in ("text_config", "vision_config"))
    whole = {key: config[key] for key in _OF_THE_WHOLE if key in config}
    return {**config, **text, **whole, **{f"vision_config.{key}": value for key, value in vision.items()}}


def _updated(config: Mapping[str, Any], changes: Mapping[str, Any], family: Family) -> dict[str, Any]:
    """Puts each setting where `_flat` finds it."""
    if not family.text_config:
        return {**config, **changes}
    whole = dict(config)
    text, vision = (
        {"model_type": family.text_config, **config.get("text_config", {})},
        {**config.get("vision_config", {})},
    )
    for key, value in changes.items():
        is_of_whole = key in _OF_THE_WHOLE or (key.endswith(_OF_IMAGES) and key not in TOKEN_IDS)
        if is_of_whole or key in _DTYPE_KEYS:
            whole[key] = value
        if key.startswith("vision_config."):
            vision[key.partition(".")[2]] = value
        elif not is_of_whole or (key == "tie_word_embeddings" and key in text):
            text[key] = value
    return whole | {"text_config": text, "vision_config": vision}


def _checked(config: Mapping[str, Any], key: str, kind: Any) -> Any:
    """Returns the value as it was written: an export must not turn 10000 into 10000.0."""
    if config[key] is not None:
        typed(config[key], kind, lambda why: UsageError(f"the model's config has {key} = {config[key]!r:.60}: {why}"))
    return config[key]


def _untagged(value: Any) -> Any:
    """transformers 5 writes an infinite number as an object."""
    if isinstance(value, list):
        return [math.inf if item == {"__float__": "Infinity"} else item for item in value]
    return value


def number_in(config: Mapping[str, Any], keys: Iterable[str]) -> float | None:
    """Returns the first of these settings that has a value."""
    return next((_checked(config, key, float) for key in keys if config.get(key) is not None), None)


def family_named(config: Mapping[str, Any], catalog: Catalog) -> Family | None:
    """Returns the family of a config's `model_type`. A config that names none is taken for Llama's."""
    return catalog.families.get(_checked(config, "model_type", str) if "model_type" in config else "llama")


def given_architecture(config: Mapping[str, Any], catalog: Catalog) -> Architecture:
    """Returns the architecture that `--config` describes."""
    if (family := family_named(config, catalog)) is None:
        raise UnsupportedError(f"--config: {config['model_type']} is no known family")
    return architecture_from(config, family)


def architecture_from(whole: Mapping[str, Any], family: Family) -> Architecture:
    config = _flat(whole, family)

    def get(key: str) -> Any:
        return setting(whole, family, key)

    fixed = {**FIXED_IN_ALL, **family.fixed}
    unusual = [key for key, value in fixed.items() if _untagged(config.get(key, value)) != value]
    unusual += [key for key in ("use_sliding_window", "quantization_config") if config.get(key)]
    window = get("sliding_window") if "sliding_window" in family.may_have else None
    if "sliding_window" not in family.may_have:
        unusual += ["layer_types"] * (_SLIDING in (get("layer_types") or ()))
    elif window and "mixed_windows" not in family.features:
        unusual += ["layer_types"] * (_FULL in (get("layer_types") or ()))
    rope, of_blocks = _rope_of(whole, family)
    if (
        of_blocks.get("partial_rotary_factor") not in (None, 1)
        and not {"partial_rope", "no_positions"} & family.features
    ):
        unusual.append("partial_rotary_factor")
    if unusual:
        raise UnsupportedError(f"the model's config sets {unusual[0]}, which cannot be converted")
    heads, hidden = get("num_attention_heads"), get("hidden_size")
    if not (isinstance(heads, int) and isinstance(hidden, int) and heads > 0):
        raise UsageError("the model's config lacks its hidden size or its number of attention heads, as whole numbers")
    theta = number_in(rope, ["rope_theta"]) or get("rope_theta")
    rope.pop("rope_theta", None)
    rotates = not {"positions", "no_positions"} & family.features
    if rotates and theta is None:
        raise UsageError("the model's config has rope_theta = null, and this family needs a number")
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    if kind in _FROM_A_CONTEXT and "local_rope" not in family.features:
        # transformers 5 prefers the key beside the scaling to the one in it.
        context = get(_CONTEXT) or rope.get(_CONTEXT) or get("max_position_embeddings")
        rope |= {_CONTEXT: context} if context else {}
    return Architecture(
        heads=heads,
        kv_heads=get("num_key_value_heads") or heads,
        head_dim=get("head_dim") or hidden // heads,
        vocab=get("vocab_size"),
        max_positions=get("max_position_embeddings"),
        norm_eps=get("rms_norm_eps"),
        activation=get("hidden_act"),
        rope_theta=float(theta) if rotates else None,
        rope_scaling=None if kind == "default" else {"rope_type": kind, **rope},
        no_rope_layers=_no_rope_layers(config, family) if "no_rope" in family.may_have else (),
        sliding_window=window,
        experts_per_token=get("num_experts_per_tok"),
        norm_topk=bool(get("norm_topk_prob")),
        token_ids={key: config[key] for key in TOKEN_IDS if key in config},
        hf_config=whole,
        full_layers=_full_layers(whole, family) if window and "mixed_windows" in family.features else (),
        blocks=_blocks_of(family, lambda key: of_blocks.get(key) or get(key)),
    )


def _rope_of(whole: Mapping[str, Any], family: Family) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the base and the scaling, and apart from them what blocks keep among the same parameters."""
    config = _flat(whole, family)
    parameters = setting(whole, family, "rope_parameters") or family.defaults.get("rope_parameters") or {}
    of_blocks = {}
    if "local_rope" in family.features and _FULL in parameters:
        local = dict(_checked({_SLIDING: None, **parameters}, _SLIDING, dict) or {})
        of_blocks["rope_local_base_freq"] = local.pop("rope_theta", None)
        if local not in ({}, {"rope_type": "default"}):
            raise UnsupportedError("the model's config scales RoPE in layers with a window, which cannot be converted")
        parameters = _checked(parameters, _FULL, dict) or {}
    rope = dict(setting(whole, family, "rope_scaling") or parameters)
    of_blocks |= {key: rope.pop(key, parameters.get(key, config.get(key))) for key in _OF_ROPE}
    rope.pop("mrope_interleaved", None)  # transformers interleaves whatever this says
    return {"rope_theta": parameters.get("rope_theta"), **rope}, of_blocks


def _blocks_of(family: Family, get: Callable[[str], Any]) -> dict[str, dict[str, Any]]:
    found = {}
    for name, block in blocks().items():
        settings = {key: get(key) for key in block.settings} if name in family.features else {}
        is_told = not (block.bias_of or name in READ_OFF)
        if (name in family.blocks and is_told) or (settings and (block.tensors or is_set(name, settings))):
            found[name] = settings
    return found


def _full_layers(config: Mapping[str, Any], family: Family) -> tuple[int, ...]:
    if kinds := setting(config, family, "layer_types"):
        return tuple(layer for layer, kind in enumerate(kinds) if kind != _SLIDING)
    interval, layers = (setting(config, family, key) for key in ("sliding_window_pattern", "num_hidden_layers"))
    if not (interval and layers):
        raise UsageError("the model's config does not say which layers have a sliding window")
    return layers_at_interval(interval, layers)


def _no_rope_layers(config: Mapping[str, Any], family: Family) -> tuple[int, ...]:
    """transformers' list of that name has a 1 for each layer that does use RoPE."""
    if uses_rope := config.get("no_rope_layers"):
        return tuple(layer for layer, uses in enumerate(uses_rope) if not uses)
    interval = setting(config, family, "no_rope_layer_interval")
    return layers_at_interval(interval, setting(config, family, "num_hidden_layers"))


def family_of(model: Model, catalog: Catalog) -> Family:
    """Returns the family that the model's config names, or else the first that computes exactly what the model does."""
    assert model.architecture is not None
    features = dimensions_of(model).features
    named = catalog.families.get((model.architecture.hf_config or {}).get("model_type", ""))
    for family in [named] if named else catalog.families.values():
        if family.expresses(dimensions_of(model)):
            return family
    described = in_words(features)
    if "shared_expert" in features and "shared_gate" not in features:
        described += " (the shared expert has no gate)"
    whose = f"the {named.name} class of transformers cannot" if named else "no class of transformers can"
    raise UnsupportedError(f"{whose} express a model with {described or 'none of its usual parts'}")


def config_of(model: Model, family: Family) -> dict[str, Any]:
    """Returns the model's config. One that came with it is kept, but for what its tensors say."""
    architecture, size = model.architecture, dimensions_of(model)
    assert architecture is not None
    kept = architecture.hf_config if (architecture.hf_config or {}).get("model_type") == family.name else None
    old, derived = _flat(kept or {}, family), {key: _derived(key, architecture, size) for key in family.derived}
    if kept:
        changes = {} if family.blocks else _rope_settings(architecture, family)
        changes |= {key: value for key, value in derived.items() if family.blocks and key in old and value is not None}
        said = setting(kept, family, "num_hidden_layers")
        if said != size.layers and (said is not None or "single_blocks" not in size.features):
            raise UsageError(f"the config has {said} layers, and the checkpoint has {size.layers}")
    else:
        # A null would replace the class's default. Only padding's must go: it may lie beyond this vocabulary.
        token_ids = {key: value for key, value in architecture.token_ids.items() if value is not None}
        changes = {"model_type": family.name, "pad_token_id": None, **token_ids}
        changes |= _in_own_words(_settings(architecture, size, family), family, architecture, size)
        changes |= {key: value for key, value in derived.items() if value is not None}
        for key in (key for key, value in family.fixed.items() if changes.get(key, value) != value):
            raise UnsupportedError(f"the {family.name} class of transformers cannot express {key} = {changes[key]}")
    widths = {
        "hidden_size": size.hidden,
        "intermediate_size": size.intermediate,
        "num_experts": size.experts or None,
        "moe_intermediate_size": size.expert_intermediate,
        "shared_expert_intermediate_size": None if "n_shared_experts" in derived else size.shared_intermediate,
        "num_nextn_predict_layers": len(size.mtp_blocks) if "mtp" in family.features else None,
    }
    changes |= {key: set(group) <= size.features for key, group in family.switches.items()}
    told = _in_own_words({key: n for key, n in widths.items() if n is not None}, family, architecture, size)
    # transformers 5 writes some families' `num_experts` under Mixtral's word for it, which 4 does not read.
    changes |= told | {word: told[key] for key, word in _SYNONYMS.items() if key in told and word in old}
    dtype_keys = [key for key in _DTYPE_KEYS if key in old] or _DTYPE_KEYS
    changes |= dict.fromkeys(dtype_keys, model.weights[EMBEDDING].dtype.name)
    changes |= {"architectures": [family.model_class], "vocab_size": size.rows, "tie_word_embeddings": size.tied}
    return _updated(for_both_versions(kept) if kept and family.blocks else kept or {}, changes, family)


def _derived(key: Derived, architecture: Architecture, size: Dimensions) -> Any:
    """Spells the kinds of a model's layers as one config key does. None means that the key is left out."""
    match key:
        case "mlp_only_layers":
            return list(size.dense_layers) if "dense_layers" in size.features else None
        case "first_k_dense_replace" if size.dense_layers == tuple(range(len(size.dense_layers))):
            return len(size.dense_layers)
        case "n_shared_experts" if not (size.shared_intermediate or 0) % (size.expert_intermediate or 1):
            return (size.shared_intermediate or 1) // (size.expert_intermediate or 1)
        case "hybrid_override_pattern":
            return layer_letters(size)
        case "layer_types":
            windowed = set(range(size.layers if architecture.sliding_window else 0)) - set(architecture.full_layers)
            kinds = ((layer in windowed, "delta_net" in own) for layer, own in enumerate(size.layer_blocks))
            return ["linear_attention" if linear else _SLIDING if sliding else _FULL for sliding, linear in kinds]
    raise UnsupportedError(f"transformers' {key} cannot describe this model's layers")


def layer_letters(size: Dimensions) -> str:
    """Returns a letter for each layer that is one block alone, as Nemotron's config and Megatron both have it."""
    return "".join(letter for own in size.layer_blocks for block, letter in _LETTERS.items() if block in own)


def _settings(architecture: Architecture, size: Dimensions, family: Family) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "num_hidden_layers": size.layers,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_dim": architecture.head_dim,
        "max_position_embeddings": architecture.max_positions,
        "rms_norm_eps": architecture.norm_eps,
        "hidden_act": architecture.activation,
    }
    settings |= _rope_settings(architecture, family)
    if architecture.no_rope_layers:
        settings["no_rope_layers"] = [int(layer not in architecture.no_rope_layers) for layer in range(size.layers)]
    if size.experts:
        settings |= {"num_experts_per_tok": architecture.experts_per_token, "norm_topk_prob": architecture.norm_topk}
    settings = {key: value for key, value in settings.items() if value is not None}
    # A block that the model lacks is switched off, since the class's default may switch it on.
    for name in (name for name in blocks() if name in family.features):
        own = {**blocks()[name].settings, **architecture.blocks.get(name, {})}
        settings |= {key: size.sizes.get(key) if value is None else value for key, value in own.items()}
    settings.pop("mrope_section", None)
    return settings


def _rope_settings(architecture: Architecture, family: Family) -> dict[str, Any]:
    if architecture.rope_theta is None:
        return {}
    rope = {"rope_type": "default", **(architecture.rope_scaling or {}), "rope_theta": architecture.rope_theta}
    rope |= {key: value for key, value in architecture.settings.items() if key in _OF_ROPE}
    settings = for_both_versions({"rope_parameters": rope})
    if "local_rope" in family.features:
        local = {"rope_type": "default", "rope_theta": architecture.settings["rope_local_base_freq"]}
        settings["rope_parameters"] = {_FULL: rope, _SLIDING: local}
    return settings


def for_both_versions(config: Mapping[str, Any]) -> dict[str, Any]:
    """Adds transformers 4's spelling of `rope_parameters`. Without it that takes a theta of 10,000, and says nothing.

    Parameters that differ by the type of layer have no spelling that all models share, and are left as they are.
    """
    config = {key: for_both_versions(v) if key == "text_config" and v else v for key, v in config.items()}
    rope = config.get("rope_parameters")
    if not isinstance(rope, Mapping) or "rope_theta" not in rope:
        return config
    beside = {key: rope[key] for key in ("rope_theta", "partial_rotary_factor") if key in rope}
    scaling = {key: value for key, value in rope.items() if key not in beside}
    is_scaled = scaling.keys() - {"rope_type", "type"} or scaling.get("rope_type", "default") != "default"
    return config | beside | ({"rope_scaling": config.get("rope_scaling") or scaling} if is_scaled else {})


def _in_own_words(
    settings: Mapping[str, Any], family: Family, architecture: Architecture, size: Dimensions
) -> dict[str, Any]:
    implied = {
        "num_key_value_heads": architecture.heads,
        "head_dim": size.hidden / architecture.heads,
        **family.defaults,
    }
    own = {"sliding_window": architecture.sliding_window} if "sliding_window" in family.may_have else {}
    own = own if architecture.sliding_window or "layer_types" not in family.derived else {}
    for key, value in settings.items():
        if (word := family.keys.get(key, key)) is not None:
            own[word] = value
        elif value != implied.get(key):
            raise UnsupportedError(f"the {family.name} class of transformers cannot express {key} = {value}")
    return own

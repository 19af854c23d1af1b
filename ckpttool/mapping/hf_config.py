"""Translates an architecture to and from a Hugging Face `config.json`, of transformers 4 or 5."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from ckpttool.containers.typed import typed
from ckpttool.core.errors import UnsupportedError, UsageError
from ckpttool.mapping.architecture import EMBEDDING, Architecture, Dimensions, Model, dimensions_of, layers_at_interval
from ckpttool.mapping.catalog import Catalog, Family

TOKEN_IDS = ("bos_token_id", "eos_token_id", "pad_token_id")
_DEFAULTS = {"rope_theta": 10000.0, "rms_norm_eps": 1e-6, "hidden_act": "silu"}
_DTYPE_KEYS, _SYNONYMS = ["dtype", "torch_dtype"], {"num_experts": "num_local_experts"}
_SIZES = """hidden_size num_attention_heads num_key_value_heads head_dim num_hidden_layers vocab_size
    max_position_embeddings sliding_window num_experts_per_tok"""
_TYPES: dict[str, Any] = {
    **dict.fromkeys(_SIZES.split(), int),
    **dict.fromkeys(("rms_norm_eps", "rope_theta"), float),
    **dict.fromkeys(("rope_scaling", "rope_parameters"), dict),
    "hidden_act": str,
}
_WORDS = {
    "qkv_bias": "q, k and v biases",
    "o_bias": "an attention output bias",
    "mlp_bias": "MLP biases",
    "norm_bias": "norm biases",
    "qk_norm": "q and k norms",
    "positions": "learned positions",
    "ungated": "an MLP without a gate",
    "experts": "experts",
    "shared_expert": "a shared expert",
    "shared_gate": "a gate on the shared expert",
    "dense_layers": "dense layers among MoE layers",
    "norm_topk": "renormalised routing",
    "sliding_window": "a sliding window",
    "no_rope": "layers without RoPE",
}


def setting(config: Mapping[str, Any], family: Family, key: str) -> Any:
    """Returns a setting of the config. `key` is Llama's word for it."""
    own = family.keys.get(key, key)
    if not own or own not in config:
        return {**_DEFAULTS, **family.defaults}.get(key)
    return _checked(config, own, _TYPES.get(key, object))


def _checked(config: Mapping[str, Any], key: str, kind: Any) -> Any:
    """Returns the value as it was written: an export must not turn 10000 into 10000.0."""
    if config[key] is not None:
        typed(config[key], kind, lambda why: UsageError(f"the model's config has {key} = {config[key]!r:.60}: {why}"))
    return config[key]


def family_named(config: Mapping[str, Any], catalog: Catalog) -> Family | None:
    """Returns the family of a config's `model_type`. A config that names none is taken for Llama's."""
    return catalog.families.get(_checked(config, "model_type", str) if "model_type" in config else "llama")


def given_architecture(config: Mapping[str, Any], catalog: Catalog) -> Architecture:
    """Returns the architecture that `--config` describes."""
    if (family := family_named(config, catalog)) is None:
        raise UnsupportedError(f"--config: {config['model_type']} is no known family")
    return architecture_from(config, family)


def architecture_from(config: Mapping[str, Any], family: Family) -> Architecture:
    def get(key: str) -> Any:
        return setting(config, family, key)

    unusual = [key for key, value in family.fixed.items() if config.get(key, value) != value]
    unusual += [key for key in ("use_sliding_window", "quantization_config") if config.get(key)]
    if "sliding_window" in family.may_have and get("sliding_window"):
        unusual += ["layer_types"] * ("full_attention" in (config.get("layer_types") or ()))
    rope = dict(get("rope_scaling") or get("rope_parameters") or {})
    if rope.pop("partial_rotary_factor", config.get("partial_rotary_factor")) not in (None, 1):
        unusual.append("partial_rotary_factor")
    if unusual:
        raise UnsupportedError(f"the model's config sets {unusual[0]}, which cannot be converted")
    heads, hidden = get("num_attention_heads"), get("hidden_size")
    if not (isinstance(heads, int) and isinstance(hidden, int) and heads > 0):
        raise UsageError("the model's config lacks its hidden size or its number of attention heads, as whole numbers")
    theta = rope.pop("rope_theta", None) or get("rope_theta")
    kind = rope.pop("rope_type", rope.pop("type", "default"))
    return Architecture(
        heads=heads,
        kv_heads=get("num_key_value_heads") or heads,
        head_dim=get("head_dim") or hidden // heads,
        vocab=get("vocab_size"),
        max_positions=get("max_position_embeddings"),
        norm_eps=get("rms_norm_eps"),
        activation=get("hidden_act"),
        rope_theta=None if "positions" in family.has else float(theta),
        rope_scaling=None if kind == "default" else {"rope_type": kind, **rope},
        no_rope_layers=_no_rope_layers(config, family) if "no_rope" in family.may_have else (),
        sliding_window=get("sliding_window") if "sliding_window" in family.may_have else None,
        experts_per_token=get("num_experts_per_tok"),
        norm_topk=bool(get("norm_topk_prob")),
        token_ids={key: config[key] for key in TOKEN_IDS if key in config},
        hf_config=config,
    )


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
        if family.expresses(features):
            return family
    described = ", ".join(words for feature, words in _WORDS.items() if feature in features)
    if "shared_expert" in features and "shared_gate" not in features:
        described += " (the shared expert has no gate)"
    whose = f"the {named.name} class of transformers cannot" if named else "no class of transformers can"
    raise UnsupportedError(f"{whose} express a model with {described or 'none of its usual parts'}")


def config_of(model: Model, family: Family) -> dict[str, Any]:
    """Returns the model's config. One that came with it is kept, but for what its tensors say."""
    architecture, size = model.architecture, dimensions_of(model)
    assert architecture is not None
    if architecture.hf_config and architecture.hf_config.get("model_type") == family.name:
        config = {**architecture.hf_config, **_rope_settings(architecture)}
        if setting(config, family, "num_hidden_layers") != size.layers:
            said = setting(config, family, "num_hidden_layers")
            raise UsageError(f"the config has {said} layers, and the checkpoint has {size.layers}")
    else:
        # A null would replace the class's default. Only padding's must go: it may lie beyond this vocabulary.
        token_ids = {key: value for key, value in architecture.token_ids.items() if value is not None}
        config = {"model_type": family.name, "pad_token_id": None, **token_ids}
        config |= _in_own_words(_settings(architecture, size), family, architecture, size)
    widths = {
        "hidden_size": size.hidden,
        "intermediate_size": size.intermediate,
        "num_experts": size.experts or None,
        "moe_intermediate_size": size.expert_intermediate,
        "shared_expert_intermediate_size": size.shared_intermediate,
    }
    config |= {key: set(group) <= size.features for key, group in family.switches.items()}
    told = _in_own_words({key: n for key, n in widths.items() if n is not None}, family, architecture, size)
    # transformers 5 writes some families' `num_experts` under Mixtral's word for it, which 4 does not read.
    config |= told | {word: told[key] for key, word in _SYNONYMS.items() if key in told and word in config}
    dtype_keys = [key for key in _DTYPE_KEYS if key in config] or _DTYPE_KEYS
    config |= dict.fromkeys(dtype_keys, model.weights[EMBEDDING].dtype.name)
    return config | {"architectures": [family.model_class], "vocab_size": size.rows, "tie_word_embeddings": size.tied}


def _settings(architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    settings: dict[str, Any] = {
        "num_hidden_layers": size.layers,
        "num_attention_heads": architecture.heads,
        "num_key_value_heads": architecture.kv_heads,
        "head_dim": architecture.head_dim,
        "max_position_embeddings": architecture.max_positions,
        "rms_norm_eps": architecture.norm_eps,
        "hidden_act": architecture.activation,
    }
    settings |= _rope_settings(architecture)
    if architecture.no_rope_layers:
        settings["no_rope_layers"] = [int(layer not in architecture.no_rope_layers) for layer in range(size.layers)]
    if size.experts:
        settings |= {"num_experts_per_tok": architecture.experts_per_token, "norm_topk_prob": architecture.norm_topk}
        settings |= {"mlp_only_layers": list(size.dense_layers)} if size.dense_layers else {}
    return {key: value for key, value in settings.items() if value is not None}


def _rope_settings(architecture: Architecture) -> dict[str, Any]:
    if architecture.rope_theta is None:
        return {}
    rope = {"rope_type": "default", **(architecture.rope_scaling or {}), "rope_theta": architecture.rope_theta}
    return for_both_versions({"rope_parameters": rope})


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
    for key, value in settings.items():
        if (word := family.keys.get(key, key)) is not None:
            own[word] = value
        elif value != implied.get(key):
            raise UnsupportedError(f"the {family.name} class of transformers cannot express {key} = {value}")
    return own

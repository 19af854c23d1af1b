"""Translates `model_config.json` to and from the neutral architecture."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from msgspec import structs

from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.nanotron.layout.documents import Document, setting
from ckpttool.formats.nanotron.layout.versions import SETTINGS, with_implied_settings
from ckpttool.mapping.architecture import Architecture, Dimensions, layers_at_interval
from ckpttool.mapping.catalog import shipped
from ckpttool.mapping.hf_config import TOKEN_IDS
from ckpttool.mapping.naming import Naming

_QWEN2_ONLY = {"qkv_bias", "experts", "no_rope", "sliding_window"}
_NORM_EPS = 1e-6


def naming_for(config: Mapping[str, Any]) -> Naming:
    table = shipped("nanotron").namings["nanotron"]
    return structs.replace(table, interleaved_rope=bool(config.get("rope_interleaved", config.get("is_llama_config"))))


def neutral_architecture(config: Mapping[str, Any]) -> Architecture:
    """Of a Llama or Qwen2 config. Both classes store `rope_scaling` and never use it, so it is left out."""
    heads, qwen2 = config["num_attention_heads"], config.get("is_qwen2_config")
    interval, window = (config.get(key) if qwen2 else None for key in ("no_rope_layer", "sliding_window_size"))
    if config.get("rope_seq_len_interpolation_factor") not in (None, 1):
        raise UnsupportedError("the model's config sets rope_seq_len_interpolation_factor, which cannot be converted")
    if interval and window:
        raise UnsupportedError("sliding_window_size with no_rope_layer cannot be converted: only some layers slide")
    return Architecture(
        heads=heads,
        kv_heads=config.get("num_key_value_heads") or heads,
        head_dim=config["hidden_size"] // heads,
        vocab=config["vocab_size"],
        max_positions=config.get("max_position_embeddings"),
        norm_eps=config.get("rms_norm_eps", _NORM_EPS),
        activation=config.get("hidden_act", "silu"),
        rope_theta=float(config.get("rope_theta", 10000.0)),
        no_rope_layers=layers_at_interval(interval, config["num_hidden_layers"]) if interval else (),
        sliding_window=window,
        experts_per_token=setting(config, "moe_config.top_k"),
        token_ids={key: config[key] for key in TOKEN_IDS if key in config},
    )


def needs_qwen2(size: Dimensions) -> bool:
    return bool(size.features & _QWEN2_ONLY)


def native_config(model: Architecture, size: Dimensions, qwen2: bool, interleaved: bool, notes: list[str]) -> Document:
    """In the words of version 1.5. Tensors that have no place are refused by the naming, and settings here."""
    _require_expressible(model, size)
    if model.norm_eps is None:
        notes.append(f"the source does not record the norms' epsilon; rms_norm_eps is {_NORM_EPS}")
    # nanotron takes a single number for each, and insists on the first two.
    ids = {key: next(iter(v), None) if isinstance(v, list) else v for key, v in model.token_ids.items()}
    usual = dict(zip(TOKEN_IDS, (1, 2, None), strict=True))
    config = with_implied_settings({"is_llama_config": True}) | {
        **{key: usual[key] if ids.get(key) is None else ids[key] for key in TOKEN_IDS},
        "hidden_act": model.activation,
        "hidden_size": size.hidden,
        "initializer_range": 0.02,
        "intermediate_size": size.intermediate or setting(model.hf_config, "intermediate_size") or size.hidden,
        "max_position_embeddings": model.max_positions or 2048,
        "num_attention_heads": model.heads,
        "num_hidden_layers": size.layers,
        "num_key_value_heads": model.kv_heads,
        "pretraining_tp": 1,
        "rms_norm_eps": _NORM_EPS if model.norm_eps is None else model.norm_eps,
        "rope_scaling": None,
        "rope_theta": model.rope_theta,
        "rope_interleaved": interleaved,
        "tie_word_embeddings": size.tied,
        "use_cache": True,
        "vocab_size": size.rows,
    }
    if not qwen2:
        return config
    del config["is_llama_config"]
    return {
        **config,
        **SETTINGS["qwen2_defaults"],
        "is_qwen2_config": True,
        "attention_bias": "qkv_bias" in size.features,
        "sliding_window_size": model.sliding_window,
        "no_rope_layer": model.no_rope_layers[0] + 1 if model.no_rope_layers else None,
        "moe_config": _moe_config(model, size) if size.experts else None,
    }


def _require_expressible(model: Architecture, size: Dimensions) -> None:
    interval = model.no_rope_layers[0] + 1 if model.no_rope_layers else None
    regular = not interval or model.no_rope_layers == tuple(range(interval - 1, size.layers, interval))
    lacks = {
        "a model without rotary positions": model.rope_theta is None,
        f"rope_scaling ({setting(model.rope_scaling, 'rope_type')}), which it stores and ignores": model.rope_scaling,
        f"head_dim {model.head_dim} with {model.heads} heads and a hidden size of {size.hidden}": (
            model.heads * model.head_dim != size.hidden
        ),
        f"no_rope_layers {list(model.no_rope_layers)}": not regular or size.layers % (interval or 1),
        "a sliding window in layers without RoPE": interval and model.sliding_window,
        "renormalised routing (norm_topk_prob)": "norm_topk" in size.features,
        "experts without num_experts_per_tok": size.experts and not model.experts_per_token,
        "a shared expert without a gate": "shared_expert" in size.features and "shared_gate" not in size.features,
    }
    for what in (what for what, lacking in lacks.items() if lacking):
        raise UnsupportedError(f"nanotron cannot express {what}")


def _moe_config(model: Architecture, size: Dimensions) -> Document:
    return {
        "num_experts": size.experts,
        "top_k": model.experts_per_token,
        "moe_intermediate_size": size.expert_intermediate,
        "shared_expert_intermediate_size": size.shared_intermediate or 0,
        "router_aux_loss_coef": (model.hf_config or {}).get("router_aux_loss_coef", 0.01),
        "layers": [layer for layer in range(size.layers) if layer not in size.dense_layers],
        "enable_shared_expert": size.shared_intermediate is not None,
        "token_dispatcher_type": "alltoall",
    }

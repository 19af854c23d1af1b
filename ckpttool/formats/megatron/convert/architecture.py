"""Megatron's model settings, to and from the neutral `Architecture`. What has no counterpart is refused by name."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.switches import unmatched
from ckpttool.mapping.architecture import Architecture, Dimensions, layers_at_interval

_NICKNAMES = {"multi_latent_attention": " (MLA)", "mtp_num_layers": " (MTP)"}
_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "squared_relu": "relu2",
    "fast_gelu": "gelu_new",
    "openai_gelu": "gelu_new",
}
_TANH_GELU = ("gelu_new", "gelu_pytorch_tanh")
# Megatron's Llama 3 scaling has only the factor as a setting.
_LLAMA3 = {
    "rope_type": "llama3",
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}
_LLAMA3_IN_NEMO = {
    "low_freq_factor": "low_freq_factor",
    "high_freq_factor": "high_freq_factor",
    "old_context_len": "original_max_position_embeddings",
}
_USUAL_ROPE_BASE = 10000


def architecture_of(config: Settings) -> Architecture:
    """From `TrainingState.model_config`."""
    if names := unmatched(config):
        raise UnsupportedError(f"no known model family has {spelled_out(names, config)}")
    heads, rotary = config["num_attention_heads"], config.get("position_embedding_type") == "rope"
    has_experts = bool(config.get("num_experts"))
    return Architecture(
        heads=heads,
        kv_heads=config.get("num_query_groups") or heads,
        head_dim=config.get("kv_channels") or config["hidden_size"] // heads,
        vocab=config.get("vocab_size"),
        max_positions=config.get("max_position_embeddings") or config.get("seq_length"),
        norm_eps=config.get("norm_epsilon"),
        activation=_activation(config),
        rope_theta=float(config.get("rotary_base", _USUAL_ROPE_BASE)) if rotary else None,
        rope_scaling=_rope_scaling(config) if rotary else None,
        no_rope_layers=_no_rope_layers(config),
        sliding_window=_sliding_window(config),
        experts_per_token=config.get("moe_router_topk", 2) if has_experts else None,
        norm_topk=has_experts and not config.get("moe_router_pre_softmax"),
    )


def spelled_out(names: Iterable[str], settings: Settings) -> str:
    return some_of((f"{name} = {settings[name]}{_NICKNAMES.get(name, '')}" for name in names), 6)


def _activation(config: Settings) -> str:
    flagged = {"swiglu": "silu", "squared_relu": "relu2", "openai_gelu": "gelu_new"}
    function = str(config.get("activation_func", "gelu")).rpartition(".")[2]
    activation = next((word for flag, word in flagged.items() if config.get(flag)), _ACTIVATIONS.get(function))
    if activation is None:
        raise UnsupportedError(f"no known model family has the activation {config['activation_func']}")
    # The fused kernel computes GELU's tanh approximation.
    fused = config.get("bias_gelu_fusion", config.get("bias_activation_fusion"))
    return "gelu_new" if activation == "gelu" and fused else activation


def _rope_scaling(config: Settings) -> dict[str, Any] | None:
    linear = config.get("rotary_seq_len_interpolation_factor")
    if not config.get("use_rope_scaling"):
        return {"rope_type": "linear", "factor": float(linear)} if linear else None
    if linear:
        raise UnsupportedError("no known model family has both use_rope_scaling and a RoPE interpolation factor")
    stated = {word: config[name] for name, word in _LLAMA3_IN_NEMO.items() if name in config}
    return {**_LLAMA3, **stated, "factor": float(config.get("rope_scaling_factor", 8))}


def _no_rope_layers(config: Settings) -> tuple[int, ...]:
    pattern = config.get("no_rope_freq") or []
    if isinstance(pattern, int):
        return layers_at_interval(pattern, config["num_layers"])
    return tuple(layer for layer, skips in enumerate(pattern) if skips)


def _sliding_window(config: Settings) -> int | None:
    """Megatron counts the tokens before and after the current one; transformers counts that one too."""
    before, after = config.get("window_size") or (-1, 0)
    if after:
        raise UnsupportedError(f"no known model family has window_size = {config['window_size']}")
    return None if before < 0 else int(before) + 1


def model_arguments(architecture: Architecture, size: Dimensions, positions: int | None) -> dict[str, Any]:
    """The arguments under which Megatron builds this model. `positions` are the rows of a learned embedding."""
    features = size.features
    biases = features & {"qkv_bias", "o_bias", "mlp_bias"}
    if biases - {"qkv_bias"} and len(biases) < 3:
        own = ", ".join(sorted(biases))
        raise UnsupportedError(f"Megatron has biases on q, k and v alone, or on every linear layer; not {own}")
    arguments = {
        "num_layers": size.layers,
        "hidden_size": size.hidden,
        "ffn_hidden_size": size.intermediate or size.expert_intermediate,
        "num_attention_heads": architecture.heads,
        "group_query_attention": architecture.kv_heads != architecture.heads,
        "num_query_groups": architecture.kv_heads,
        "kv_channels": architecture.head_dim,
        "max_position_embeddings": positions or architecture.max_positions,
        "normalization": "LayerNorm" if "norm_bias" in features else "RMSNorm",
        "norm_epsilon": architecture.norm_eps,
        "add_bias_linear": "o_bias" in features,
        "add_qkv_bias": "qkv_bias" in features,
        "qk_layernorm": "qk_norm" in features,
        "untie_embeddings_and_output_weights": not size.tied,
        "window_size": (architecture.sliding_window - 1, 0) if architecture.sliding_window else None,
        **_activation_arguments(architecture.activation, "ungated" not in features),
        **_position_arguments(architecture, size),
        **(_expert_arguments(architecture, size) if size.experts else {}),
    }
    return {name: value for name, value in arguments.items() if value is not None}


def _activation_arguments(activation: str, gated: bool) -> dict[str, Any]:
    if gated and activation in ("silu", "swish"):
        return {"swiglu": True}
    if not gated and activation in ("gelu", *_TANH_GELU):
        return {"swiglu": False, "bias_gelu_fusion": activation in _TANH_GELU}
    if not gated and activation == "relu2":
        return {"swiglu": False, "squared_relu": True}
    kind = "a gated" if gated else "an ungated"
    raise UnsupportedError(f"Megatron's arguments cannot express {kind} {activation} MLP")


def _position_arguments(architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    theta, scaling = architecture.rope_theta, dict(architecture.rope_scaling or {})
    if theta is None:
        return {"position_embedding_type": "learned_absolute"}
    if not float(theta).is_integer() or "positions" in size.features:
        raise UnsupportedError(f"Megatron cannot express RoPE with the base {theta}, or beside learned positions")
    arguments: dict[str, Any] = {"position_embedding_type": "rope", "rotary_base": int(theta)}
    if architecture.no_rope_layers:
        arguments["no_rope_freq"] = [int(layer in architecture.no_rope_layers) for layer in range(size.layers)]
    factor = scaling.pop("factor", None)
    if scaling == _LLAMA3:
        return arguments | {"use_rope_scaling": True, "rope_scaling_factor": factor}
    if scaling == {"rope_type": "linear"} and float(factor).is_integer():
        return arguments | {"rotary_seq_len_interpolation_factor": int(factor)}
    if scaling:
        raise UnsupportedError(f"Megatron cannot express the RoPE scaling {dict(architecture.rope_scaling or {})}")
    return arguments


def _expert_arguments(architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    pattern = [int(layer not in size.dense_layers) for layer in range(size.layers)]
    return {
        "num_experts": size.experts,
        "moe_ffn_hidden_size": size.expert_intermediate,
        "moe_router_topk": architecture.experts_per_token,
        "moe_router_pre_softmax": not architecture.norm_topk,
        "moe_layer_freq": pattern if size.dense_layers else 1,
        "moe_shared_expert_intermediate_size": size.shared_intermediate,
        "moe_shared_expert_gate": "shared_gate" in size.features or None,
    }

"""Finds the arguments under which Megatron builds a neutral model. What it cannot compute is refused by name."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.megatron.convert.architecture import require_same_groups
from ckpttool.formats.megatron.convert.rope import position_arguments
from ckpttool.formats.megatron.layout.parameters import HYBRID_PATTERN
from ckpttool.formats.megatron.layout.switches import ARGUMENTS, setting_arguments
from ckpttool.mapping.architecture import Architecture, Dimensions
from ckpttool.mapping.blocks import ZERO_CENTRED, in_words
from ckpttool.mapping.hf_config import layer_letters

TANH_GELU = "megatron.core.activations.fast_gelu"
_TANH_GELUS = ("gelu_new", "gelu_pytorch_tanh")
# Only Bridge's Gemma has any of these, and it has them all.
_OF_GEMMA = frozenset(["sandwich_norms", "scaled_embedding", "local_rope", "query_scale"])
_PROJECTOR_CLASS = "megatron.bridge.models.gemma_vl.modeling_gemma3_vl.Gemma3VLMultimodalProjectorConfig"
_PROJECTOR = {
    "input_size": "vision_config.hidden_size",
    "image_size": "vision_config.image_size",
    "patch_dim": "vision_config.patch_size",
    "tokens_per_image": "mm_tokens_per_image",
    "layernorm_epsilon": "vision_config.layer_norm_eps",
}


def model_arguments(architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    features, is_latent = size.features, "latent_attention" in size.features
    _require_buildable(size)
    arguments = {
        "num_layers": size.layers,
        "hidden_size": size.hidden,
        "ffn_hidden_size": size.intermediate or size.expert_intermediate,
        "num_attention_heads": architecture.heads,
        "group_query_attention": architecture.kv_heads != architecture.heads and not is_latent,
        "num_query_groups": architecture.heads if is_latent else architecture.kv_heads,
        "kv_channels": size.sizes["v_head_dim" if is_latent else "head_dim"],
        "max_position_embeddings": size.sizes.get("positions") or architecture.max_positions,
        "normalization": "LayerNorm" if "norm_bias" in features else "RMSNorm",
        "norm_epsilon": architecture.norm_eps,
        "add_bias_linear": "o_bias" in features,
        "add_qkv_bias": "qkv_bias" in features,
        "qk_layernorm": "qk_norm" in features or is_latent,
        "untie_embeddings_and_output_weights": not size.tied,
        "window_size": (architecture.sliding_window - 1, 0) if architecture.sliding_window else None,
        **_activation_arguments(architecture.activation, features),
        **position_arguments(architecture, size),
        **(_expert_arguments(architecture, size) if size.experts else {}),
    }
    for name, block in job_blocks(architecture, size):
        switches = {argument: v[0] if isinstance(v, list) else v for argument, v in block.get("switches", {}).items()}
        arguments |= switches | block.get("implies", {})
        for key, argument in setting_arguments(name).items():
            section, _, field = argument.rpartition(".")
            value = size.sizes.get(key) if architecture.settings.get(key) is None else architecture.settings[key]
            (arguments.setdefault(section, {}) if section else arguments)[field] = value
        arguments |= _layer_arguments(name, architecture, size)
    return {name: value for name, value in arguments.items() if value is not None}


def job_blocks(architecture: Architecture, size: Dimensions) -> Iterator[tuple[str, Mapping[str, Any]]]:
    """Yields the entries of the table of arguments that apply to a model."""
    names = size.features | (architecture.blocks.keys() & {ZERO_CENTRED})
    return ((name, block) for name, block in ARGUMENTS["blocks"].items() if name in names)


def epsilon_notes(architecture: Architecture, size: Dimensions) -> Iterator[str]:
    """Names the norms for which one of the two frameworks ignores the model's epsilon."""
    for name, block in job_blocks(architecture, size):
        who, epsilon = block.get("epsilon", (None, None))
        if who and architecture.norm_eps not in (None, epsilon):
            own = f"an epsilon of {epsilon:g}, not the model's {architecture.norm_eps:g}"
            yield f"{who} gives the norms inside {in_words([name])} {own}, so the logits change"


def _require_buildable(size: Dimensions) -> None:
    features = size.features
    biases, every = features & {"qkv_bias", "o_bias", "mlp_bias", "gate_bias"}, 4 if size.experts else 3
    if biases - {"qkv_bias"} and len(biases) < every:
        own = ", ".join(sorted(biases))
        raise UnsupportedError(f"Megatron has biases on q, k and v alone, or on every linear layer; not {own}")
    if features & _OF_GEMMA and not features >= _OF_GEMMA | {"sliding_window"}:
        raise UnsupportedError(f"Megatron has {in_words(features & _OF_GEMMA)} only in Bridge's Gemma 3")
    if size.shared_intermediate == 0:
        raise UnsupportedError("Megatron cannot express a shared expert of width 0, which the model's tensors have")
    if any(own != size.layer_blocks[-1] for own in size.mtp_blocks):
        raise UnsupportedError("Megatron builds MTP layers like the last layer; --set mtp=false leaves them out")


def _layer_arguments(block: str, architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    """Returns those of a block that take more than a table."""
    windowed = [int(layer not in architecture.full_layers) for layer in range(size.layers)]
    match block:
        case "latent_attention":
            direct = {"q_lora_rank": None} if "direct_queries" in size.features else {}
            return {"qk_pos_emb_head_dim": architecture.head_dim, **direct}
        case "delta_net":
            return {"linear_attention_freq": [int(block in own) for own in size.layer_blocks]}
        case "mtp":
            return {"mtp_num_layers": len(size.mtp_blocks)}
        case "single_blocks":
            return {HYBRID_PATTERN: layer_letters(size), "moe_layer_freq": None}
        case "mixed_windows" if "local_rope" not in size.features:
            return {"window_attn_skip_freq": windowed}
        case "local_rope":
            period = min(architecture.full_layers, default=size.layers) + 1
            is_regular = windowed == [int((layer + 1) % period > 0) for layer in range(size.layers)]
            kinds = ["sliding_attention" if has_window else "full_attention" for has_window in windowed]
            pattern = [period - 1, 1] if is_regular else kinds
            return {"window_size": architecture.sliding_window, "interleaved_attn_pattern": pattern}
        case "siglip_tower":
            own = {name: architecture.settings[key] for name, key in _PROJECTOR.items()}
            return {"vision_projector_config": {"_target_": _PROJECTOR_CLASS, "hidden_size": size.hidden, **own}}
        case "query_scale":
            return {"softmax_scale": architecture.settings["query_pre_attn_scalar"] ** -0.5}
    return {}


def _activation_arguments(activation: str, features: frozenset[str]) -> dict[str, Any]:
    gated = "ungated" not in features
    if gated and activation in ("silu", "swish"):
        return {"swiglu": "clamped_swiglu" not in features}
    if gated and activation in _TANH_GELUS and features >= _OF_GEMMA:
        return {"swiglu": False, "gated_linear_unit": True, "activation_func": TANH_GELU}
    if not gated and activation in ("gelu", *_TANH_GELUS):
        return {"swiglu": False, "bias_gelu_fusion": activation in _TANH_GELUS}
    if not gated and activation == "relu2":
        return {"swiglu": False, "squared_relu": True}
    kind = "a gated" if gated else "an ungated"
    raise UnsupportedError(f"Megatron's arguments cannot express {kind} {activation} MLP")


def _expert_arguments(architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    chosen, is_sigmoid = architecture.experts_per_token, "sigmoid_routing" in size.features
    require_same_groups(architecture.blocks.get("expert_groups"), chosen, "no router of Megatron's")
    if is_sigmoid and architecture.norm_topk != ((chosen or 0) > 1):
        said = f"norm_topk_prob = {architecture.norm_topk}"
        raise UnsupportedError(f"Megatron renormalises sigmoid scores just if it chooses several experts; not {said}")
    if not is_sigmoid and architecture.norm_topk and chosen == 1:
        raise UnsupportedError(
            "Megatron cannot renormalise softmax scores (norm_topk_prob) with num_experts_per_tok = 1"
        )
    pattern = [int(layer not in size.dense_layers) for layer in range(size.layers)]
    return {
        "num_experts": size.experts,
        "moe_ffn_hidden_size": size.expert_intermediate,
        "moe_router_topk": chosen,
        "moe_router_pre_softmax": not architecture.norm_topk,
        "moe_layer_freq": pattern if size.dense_layers else 1,
        "moe_shared_expert_intermediate_size": size.shared_intermediate,
        "moe_shared_expert_gate": "shared_gate" in size.features or None,
    }

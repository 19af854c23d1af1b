"""Reads the neutral `Architecture` from a job's settings. What has no counterpart is refused by name."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from ckpttool.core.errors import UnsupportedError
from ckpttool.core.findings import some_of
from ckpttool.formats.megatron.convert.rope import rope_of
from ckpttool.formats.megatron.layout.parameters import hybrid_pattern
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.formats.megatron.layout.switches import ARGUMENTS, arguments_of, setting_arguments, unmatched
from ckpttool.mapping.architecture import Architecture, layers_at_interval
from ckpttool.mapping.blocks import READ_OFF, blocks, is_set

_ACTIVATIONS = {
    "silu": "silu",
    "gelu": "gelu",
    "squared_relu": "relu2",
    "fast_gelu": "gelu_new",
    "openai_gelu": "gelu_new",
    "quick_gelu": "quick_gelu",
}
_BY_FLAG = {"swiglu": "silu", "squared_relu": "relu2", "openai_gelu": "gelu_new", "quick_geglu": "quick_gelu"}


def architecture_of(config: Settings) -> Architecture:
    """Takes `TrainingState.model_config`."""
    if names := untranslated(config):
        raise UnsupportedError(f"no known model family has {spelled_out(names, config)}")
    found, heads = dict(_blocks_in(config)), config["num_attention_heads"]
    is_latent, (theta, scaling) = "latent_attention" in found, rope_of(config, found)
    chosen = config.get("moe_router_topk", 2) if config.get("num_experts") else None
    require_same_groups(found.get("expert_groups"), chosen, "no known model family")
    # Sigmoid scores are renormalised whatever the job says, unless there is only one.
    norm_topk = (chosen or 0) > 1 if "sigmoid_routing" in found else not config.get("moe_router_pre_softmax")
    window, full_layers = _windows(config)
    return Architecture(
        heads=heads,
        kv_heads=heads if is_latent else config.get("num_query_groups") or heads,
        head_dim=config.get("qk_pos_emb_head_dim" if is_latent else "kv_channels") or config["hidden_size"] // heads,
        vocab=config.get("vocab_size"),
        max_positions=config.get("max_position_embeddings") or config.get("seq_length"),
        norm_eps=config.get("norm_epsilon"),
        activation=_activation(config, "clamped_swiglu" in found),
        rope_theta=theta,
        rope_scaling=scaling,
        no_rope_layers=_marked_layers(config.get("no_rope_freq"), config, mark=1),
        sliding_window=window,
        experts_per_token=chosen,
        norm_topk=bool(chosen and norm_topk),
        full_layers=full_layers,
        blocks={name: settings for name, settings in found.items() if name in blocks() and name not in READ_OFF},
    )


def untranslated(config: Settings) -> list[str]:
    """Returns the names of the settings that may change the model, and that none of its blocks accounts for."""
    accounted = {name for block, _ in _blocks_in(config) for name in arguments_of(block)}
    if set(hybrid_pattern(config)) - set("MG*E-|/"):
        accounted -= set(arguments_of("single_blocks"))
    return [name for name in unmatched(config) if name not in accounted]


def spelled_out(names: Iterable[str], settings: Settings) -> str:
    return some_of((f"{name} = {settings[name]}" for name in names), 6)


def _blocks_in(config: Settings) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields each block that the job switches on, with its settings in neutral words."""
    for name, block in ARGUMENTS["blocks"].items():
        settings = {key: _at(config, argument) for key, argument in setting_arguments(name).items()}
        switches = block.get("switches", {})
        is_on = all(config.get(argument) in _listed(values) for argument, values in switches.items())
        if block.get("shown_by"):
            is_on = is_on and any(_at(config, argument) for argument in block["shown_by"])
        elif not switches:
            is_on = "letter" not in block and is_set(name, settings)
        if is_on or block.get("letter", "\0") in hybrid_pattern(config):
            yield name, settings | _gemma_settings(name, config)


def _at(config: Settings, path: str) -> Any:
    section, _, name = path.rpartition(".")
    within = config.get(section) if section else config
    return within.get(name) if isinstance(within, Mapping) else None


def _listed(values: Any) -> list[Any]:
    return values if isinstance(values, list) else [values]


def _gemma_settings(block: str, config: Settings) -> dict[str, Any]:
    if block == "local_rope":
        return {"rope_local_base_freq": float(config["rotary_base"][0])}
    if block != "query_scale":
        return {}
    scalar = config["softmax_scale"] ** -2 if config.get("softmax_scale") else config["kv_channels"]
    return {"query_pre_attn_scalar": round(scalar) if abs(scalar - round(scalar)) < 1e-6 * scalar else scalar}


def require_same_groups(groups: Mapping[str, Any] | None, chosen: int | None, who: str) -> None:
    """transformers scores a group by its best two experts, and Megatron by its share of those that are chosen."""
    if groups and chosen and chosen // groups["topk_group"] != 2:
        routing = f"{chosen} experts from {groups['topk_group']} of {groups['n_group']} groups"
        raise UnsupportedError(f"{who} chooses {routing} in the same way: the two agree only on two experts to a group")


def _activation(config: Settings, is_clamped: bool) -> str:
    function = str(config.get("activation_func", "gelu")).rpartition(".")[2]
    activation = next((word for flag, word in _BY_FLAG.items() if config.get(flag)), _ACTIVATIONS.get(function))
    if is_clamped and activation == "quick_gelu" and config.get("activation_func_clamp_value"):
        return "silu"  # as gpt-oss calls it
    if activation in (None, "quick_gelu") or is_clamped:
        offset = " with glu_linear_offset" * is_clamped
        raise UnsupportedError(
            f"no known model family has the activation {activation or config['activation_func']}{offset}"
        )
    # The fused kernel computes GELU's tanh approximation.
    is_tanh = activation == "gelu_new" or (
        activation == "gelu" and config.get("bias_gelu_fusion", config.get("bias_activation_fusion"))
    )
    return ("gelu_pytorch_tanh" if config.get("gated_linear_unit") else "gelu_new") if is_tanh else str(activation)


def _marked_layers(pattern: Any, config: Settings, mark: int) -> tuple[int, ...]:
    """A pattern is a number for each layer, or an interval at whose ends the layers have the mark."""
    if isinstance(pattern, int):
        return layers_at_interval(pattern, config["num_layers"]) if pattern else ()
    return tuple(layer for layer, number in enumerate(pattern or ()) if bool(number) == mark)


def _windows(config: Settings) -> tuple[int | None, tuple[int, ...]]:
    """Returns the window and the layers without it. transformers and Bridge's Gemma count the current token too."""
    if pattern := config.get("interleaved_attn_pattern"):
        kinds = pattern if isinstance(pattern[0], str) else ["sliding_attention"] * pattern[0] + [""] * pattern[1]
        layers = layers_at_interval(1, config["num_layers"])
        return config["window_size"], tuple(n for n in layers if kinds[n % len(kinds)] != "sliding_attention")
    before, after = config.get("window_size") or (-1, 0)
    if after:
        raise UnsupportedError(f"no known model family has window_size = {config['window_size']}")
    return (
        (None, ()) if before < 0 else (int(before) + 1, _marked_layers(config.get("window_attn_skip_freq"), config, 0))
    )

"""Translates the ways in which Megatron encodes positions, in both directions."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from typing import Any

from ckpttool.core.errors import UnsupportedError
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.mapping.architecture import Architecture, Dimensions, whole_scaling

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
_USUAL_BASE, _USUAL_CONTEXT = 10000, 4096
# YaRN's settings in transformers' words, and the arguments for them in latent attention and in any other.
_LATENT_YARN = {
    "factor": "rotary_scaling_factor",
    **{key: key for key in ("original_max_position_embeddings", "beta_fast", "beta_slow", "mscale", "mscale_all_dim")},
}
_YARN = {
    **_LATENT_YARN,
    **{key: f"yarn_{key}" for key in ("original_max_position_embeddings", "beta_fast", "beta_slow")},
    "truncate": "yarn_correction_range_round_to_int",
}


def rope_of(config: Settings, blocks: Collection[str]) -> tuple[float | None, dict[str, Any] | None]:
    """Returns the base and the scaling, or None for a model without rotary positions."""
    kind, base = config.get("position_embedding_type"), config.get("rotary_base", _USUAL_BASE)
    if "local_rope" in blocks:  # Bridge's Gemma has both bases in one field, and scales the second linearly
        factor = float(config.get("rope_scaling_factor") or 1)
        return float(base[1]), {"rope_type": "linear", "factor": factor} if factor != 1 else None
    if "latent_attention" in blocks:
        return float(base), _latent_yarn(config)
    if kind == "yarn":
        # Bridge's fields all have the prefix, and Megatron-LM's arguments only some.
        return float(base), _yarn({key: config.get(f"yarn_{n}", config.get(n)) for key, n in _YARN.items()})
    return (float(base), _other_scaling(config)) if kind in ("rope", "mrope") else (None, None)


def _latent_yarn(config: Settings) -> dict[str, Any] | None:
    stated = {key: config.get(name) for key, name in _LATENT_YARN.items()}
    if config.get("rotary_interleaved"):
        raise UnsupportedError("no known model family has rotary_interleaved in latent attention")
    if (config.get("rope_type") or "yarn") == "yarn":
        return _yarn(stated)
    if stated["mscale_all_dim"] and (stated["factor"] or 1) > 1:
        raise UnsupportedError("no known model family scales its attention by mscale_all_dim without YaRN")
    return None


def _yarn(stated: Mapping[str, Any]) -> dict[str, Any] | None:
    scaling = whole_scaling({"rope_type": "yarn", **stated})
    if (factor := float(scaling.get("factor", 1))) == 1:
        return None
    scaling = {"original_max_position_embeddings": _USUAL_CONTEXT, **scaling, "factor": factor}
    scaling |= {key: float(scaling[key]) for key in ("beta_fast", "beta_slow", "mscale", "mscale_all_dim")}
    if scaling["mscale"] and scaling["mscale_all_dim"]:
        return scaling
    # transformers uses the two only together.
    if (scaling.pop("mscale"), scaling.pop("mscale_all_dim")) != (1, 0):
        raise UnsupportedError("no known model family has YaRN with only one of mscale and mscale_all_dim")
    return scaling


def _other_scaling(config: Settings) -> dict[str, Any] | None:
    linear = config.get("rotary_seq_len_interpolation_factor")
    if not config.get("use_rope_scaling"):
        return {"rope_type": "linear", "factor": float(linear)} if linear else None
    if linear:
        raise UnsupportedError("no known model family has both use_rope_scaling and a RoPE interpolation factor")
    stated = {word: config[name] for name, word in _LLAMA3_IN_NEMO.items() if name in config}
    return {**_LLAMA3, **stated, "factor": float(config.get("rope_scaling_factor", 8))}


def position_arguments(architecture: Architecture, size: Dimensions) -> dict[str, Any]:
    theta, features = architecture.rope_theta, size.features
    if theta is None:
        return {"position_embedding_type": "none" if "no_positions" in features else "learned_absolute"}
    if not float(theta).is_integer() or "positions" in features:
        raise UnsupportedError(f"Megatron cannot express RoPE with the base {theta}, or beside learned positions")
    kind = "mrope" if "vision_tower" in features else "rope"
    arguments: dict[str, Any] = {"position_embedding_type": kind, "rotary_base": int(theta)}
    if architecture.no_rope_layers:
        arguments["no_rope_freq"] = [int(layer in architecture.no_rope_layers) for layer in range(size.layers)]
    if "local_rope" in features:
        arguments["rotary_base"] = [architecture.settings["rope_local_base_freq"], int(theta)]
    stated = architecture.rope_scaling or {}
    if stated.get("mscale_all_dim") and not stated.get("mscale"):
        # transformers then leaves it out of the rotation, and Megatron never does.
        raise UnsupportedError("Megatron cannot express YaRN with mscale_all_dim and without mscale")
    if (scaled := _scaling_arguments(whole_scaling(stated), features)) is None:
        raise UnsupportedError(f"Megatron cannot express the RoPE scaling {dict(stated)}")
    return arguments | scaled


def _scaling_arguments(scaling: dict[str, Any], features: Collection[str]) -> dict[str, Any] | None:
    shape, factor = {key: value for key, value in scaling.items() if key != "factor"}, scaling.get("factor")
    is_latent, is_linear = "latent_attention" in features, shape == {"rope_type": "linear"} and factor
    if "local_rope" in features:
        return {"rope_scaling_factor": float(factor or 1)} if is_linear or not scaling else None
    if not scaling:
        return {"rope_type": "rope", "rotary_scaling_factor": 1.0} if is_latent else {}
    if "vision_tower" in features:
        return None
    if scaling["rope_type"] == "yarn":
        return _yarn_arguments(scaling, is_latent, features)
    if shape == _LLAMA3 and not is_latent:
        return {"use_rope_scaling": True, "rope_scaling_factor": factor}
    is_whole = is_linear and not is_latent and float(factor or 0).is_integer()
    return {"rotary_seq_len_interpolation_factor": int(factor or 0)} if is_whole else None


def _yarn_arguments(scaling: dict[str, Any], is_latent: bool, features: Collection[str]) -> dict[str, Any] | None:
    names = _LATENT_YARN if is_latent else _YARN
    if not scaling["mscale_all_dim"]:
        scaling["mscale"] = 1.0  # transformers ignores it then
    rest = {key: value for key, value in scaling.items() if key not in (*names, "rope_type")}
    if rest not in ({}, {"truncate": True}) or not all(key in scaling for key in names) or not scaling["mscale"]:
        return None
    if not is_latent and ("partial_rope" in features or "mtp" in features):
        return None
    arguments = {name: scaling[key] for key, name in names.items()}
    if not is_latent:
        return {"position_embedding_type": "yarn", **arguments}
    # These two have no flag, so they are stated only if they must be.
    usual = whole_scaling({"rope_type": "yarn"})
    return {"rope_type": "yarn", **{n: v for n, v in arguments.items() if not n.startswith("beta_") or v != usual[n]}}

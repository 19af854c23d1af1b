"""Puts the `model_config.yaml` of NeMo 1 into the words of Megatron Core, as NeMo's GPT model does."""

from __future__ import annotations

from ckpttool.formats.common.opaque import other_entries
from ckpttool.formats.megatron.layout.settings import Settings
from ckpttool.storage.files import File, Folder

NEMO_CONFIG, NEMO_WEIGHTS, NEMO_PREFIX = "model_config.yaml", "model_weights", "model."

_RENAMED = {
    "bias": ("add_bias_linear", True),
    "qkv_bias": ("add_qkv_bias", False),
    "encoder_seq_length": ("seq_length", 512),
    "rotary_percentage": ("rotary_percent", 1.0),
}
_DEFAULTS = {
    "share_embeddings_and_output_weights": True,
    "position_embedding_type": "learned_absolute",
    "rotary_base": 10000,
    "layernorm_epsilon": 1e-5,
    "bias_activation_fusion": True,
}
_LLAMA_3_1 = {"scale_factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "old_context_len": 8192}
_TRANSLATED = (*_RENAMED, *_LLAMA_3_1, "activation", "scale_positional_embedding")
_WITHOUT_EFFECT = (
    "rope_scaling",
    "apply_residual_connection_post_layernorm",
    "normalize_attention_scores",
    "attention_type",
    "use_flash_attention",
    "num_micro_batches_with_partial_activation_checkpoints",
)
"""On what Megatron Core's layers compute."""
_FUNCTIONS = {"swiglu": "silu", "geglu": "gelu", "reglu": "relu", "squared-relu": "squared_relu"}
_BEYOND_MEGATRON = ("apply_embedding_scaling", "mcore_customization_config", "drop_layers")
_PLAIN_LAYERS = (None, "", "te_gpt", "megatron_gpt_full_te_layer_autocast", "modelopt")


def config_beside(store: Folder) -> File | None:
    return store.parent.find(NEMO_CONFIG) if store.name == NEMO_WEIGHTS else None


def in_megatrons_words(config: Settings) -> Settings | None:
    """Returns None for a model that NeMo's own code changes, which these words cannot describe."""
    if not config.get("mcore_gpt") or config.get("name") not in _PLAIN_LAYERS or any(map(config.get, _BEYOND_MEGATRON)):
        return None
    own = _DEFAULTS | other_entries(config, (*_TRANSLATED, *_WITHOUT_EFFECT))
    own |= {theirs: config.get(name, usual) for name, (theirs, usual) in _RENAMED.items()}
    if config.get("scale_positional_embedding"):
        own |= {name: config.get(name, usual) for name, usual in _LLAMA_3_1.items()}
    activation = str(config.get("activation", "gelu")).removeprefix("fast-")
    norm = str(config.get("normalization", "layernorm")).lower()
    own |= {
        "gated_linear_unit": activation.endswith("glu"),
        "activation_func": _FUNCTIONS.get(activation, activation),
        "normalization": "RMSNorm" if norm == "rmsnorm" else "LayerNorm",
        "layernorm_zero_centered_gamma": norm == "layernorm1p" or bool(config.get("layernorm_zero_centered_gamma")),
    }
    return {"config": own}

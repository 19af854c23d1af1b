"""Lists what is true of particular architectures, by `model_type`, as transformers builds and saves them."""

from __future__ import annotations

import re
from typing import NamedTuple


def _types(names: str) -> frozenset[str]:
    return frozenset(names.split())


UNTIED_UNLESS_SAID = _types(
    "llama mistral mixtral qwen2 qwen2_moe qwen3 qwen3_moe phi3 olmo2 olmo3 olmoe granite gpt_oss"
)
TIED_UNLESS_SAID = _types("gpt2 gpt_bigcode gpt_neo opt bloom gemma gemma2 gemma3_text smollm3")
"""transformers 4 left `tie_word_embeddings` out of a config when it was true, its default then."""
OWN_HEAD_SIZE = _types("qwen3 gemma gemma2 gemma3_text gpt_oss qwen3_vl_text qwen3_vl_moe_text glm4 seed_oss")
"""Without a `head_dim`, it is not the hidden size over the heads."""
LLAMA_LIKE = UNTIED_UNLESS_SAID | OWN_HEAD_SIZE | _types("smollm3 ministral glm4_moe qwen2_vl_text qwen2_5_vl_text")
"""Every layer has the same parts but for its MLP, under Llama's names and in the sizes that Llama's settings give."""

OTHER_LAYER_COUNTS = _types(
    "dory efficientnet groupvit_text_model hrm_text mask2former oneformer seamless_m4t seamless_m4t_v2"
)
"""The number of stored layers is not the config's, as where layers are shared or each counts twice."""
OTHER_WIDTHS = _types("fun_asr_nano_encoder mobilebert")
"""Some of the usual names belong to tensors that do not have the hidden size."""
SHARES_KV = _types("kolibri1_1")
"""Some layers use the keys and values of others, and the config does not say so in `num_kv_shared_layers`."""

CONV1D_MODELS = _types("gpt2 openai-gpt imagegpt decision_transformer")
CONV1D_MODULES = ("c_attn", "q_attn", "c_proj", "c_fc")
"""In those models these store their matrices as `[in, out]`."""

LLAMA_SHAPES = {
    "self_attn.q_proj": ("queries", "hidden"),
    "self_attn.k_proj": ("keys", "hidden"),
    "self_attn.v_proj": ("keys", "hidden"),
    "self_attn.o_proj": ("hidden", "queries"),
    "mlp.gate_proj": ("mlp", "hidden"),
    "mlp.up_proj": ("mlp", "hidden"),
    "mlp.down_proj": ("hidden", "mlp"),
    "block_sparse_moe.experts.0.w1": ("mlp", "hidden"),
    "block_sparse_moe.experts.0.w3": ("mlp", "hidden"),
    "block_sparse_moe.experts.0.w2": ("hidden", "mlp"),
    "mlp.experts.0.gate_proj": ("expert", "hidden"),
    "mlp.experts.0.up_proj": ("expert", "hidden"),
    "mlp.experts.0.down_proj": ("hidden", "expert"),
}
"""The shape of each weight in a layer of a `LLAMA_LIKE` model."""


class Part(NamedTuple):
    title: str
    usual_name: str
    pattern: re.Pattern[str]
    models: frozenset[str]
    settings: tuple[tuple[str, object], ...] = ()
    """Any of these calls for it, in any model."""
    of_experts: bool = False


PARTS = (
    Part(
        "router bias",
        "mlp.gate.e_score_correction_bias",
        re.compile(r"(correction|expert|router|gate)[._]bias"),
        _types(
            "afmoe axk1 axk2 bailing_hybrid deepseek_v3 deepseek_v32 dots1 ernie4_5_moe exaone_moe glm4_moe "
            "glm4_moe_lite glm4v_moe_text glm_moe_dsa hy_v3 kimi_k2 kimi_linear laguna longcat_flash mimo_v2_flash "
            "minimax_m2 minimax_m3_vl_text nemotron_h solar_open beam dots3_note_text hy_v4 kolibri1 kolibri1_1 "
            "minicpm5_moe"
        ),
        (("topk_method", "noaux_tc"), ("use_expert_bias", True), ("moe_router_enable_expert_bias", True)),
        of_experts=True,
    ),
    Part("router bias", "mlp.router.bias", re.compile(r"router\.bias"), _types("gpt_oss"), of_experts=True),
    Part("router", "mlp.gate.weight", re.compile(r"\b(gate|router)\.q?weight"), LLAMA_LIKE, of_experts=True),
    Part("attention sinks", "self_attn.sinks", re.compile(r"sinks"), _types("gpt_oss")),
    Part("q, k and v biases", "self_attn.q_proj.bias", re.compile(r"(q|qkv)_proj\.bias"), _types("qwen2")),
    Part(
        "q and k norms",
        "self_attn.q_norm.weight",
        re.compile(r"q_norm"),
        _types("qwen3 qwen3_moe qwen3_vl_text qwen3_vl_moe_text gemma3_text olmo2 olmo3 olmoe"),
    ),
    *(
        Part(name.rpartition(".")[2], f"{name}.weight", re.compile(pattern), LLAMA_LIKE)
        for name, pattern in {
            "self_attn.q_proj": r"\b(q|qkv)_proj",
            "self_attn.k_proj": r"\b(k|qkv)_proj",
            "self_attn.v_proj": r"(\b|qk)v_proj",
            "self_attn.o_proj": r"\bo_proj",
            "mlp.gate_proj": r"gate_(up_)?proj|\bw1\b",
            "mlp.up_proj": r"up_proj|\bw3\b",
            "mlp.down_proj": r"down_proj|\bw2\b",
            "post_attention_layernorm": r"post_attention_layernorm",
        }.items()
    ),
)
"""Parts whose loss from every layer leaves the layers alike."""

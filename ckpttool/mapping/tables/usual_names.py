"""Lists what tensors' names mean in almost any model, for code that must also judge models that no table has."""

import re

_EMBEDDINGS = "embed_tokens|tok_embeddings|wte|word_embeddings"
EMBEDDING = re.compile(rf"(.+\.)?({_EMBEDDINGS})\.weight")
"""An embedding that a head may be tied to."""
ANY_EMBEDDING = re.compile(rf"(.+\.)?({_EMBEDDINGS}|embed_in|shared)\.weight")
HEAD = re.compile(r"(.+\.)?lm_head\.weight")
BY_TOKEN = re.compile(rf"(.+\.)?({_EMBEDDINGS}|embed_in|embed_out|lm_head)\.(weight|bias)")
"""A tensor with a row for each token."""
TOKEN_EMBEDDING = re.compile(rf"(.+\.)?({_EMBEDDINGS}|embed_in|shared|token_embedding|tok_emb|embed(dings?)?)\.weight")
TOKEN_HEAD = re.compile(
    r"(.+\.)?((lm_head|predictions)(\.pp_block|\.decoder)?|embed_out|output_layer|proj_out)\.(weight|bias)"
    r"|(model\.)?(output|head)\.(weight|bias)|final_logits_bias"
)
"""These two are wider, for a caller that also knows the size of the vocabulary."""
TASK_HEAD = re.compile(
    r"([^\W\d]\w*\.)*?((\w*_)?(head|classifier)s\.[^.]+|(\w*_)?(head|classifier|score)(_\w+|\d+)?)(?=\.)"
)
"""The module of one task's head, at the start of a name. It lies in no numbered layer, as an attention head does."""
LOOKED_UP = re.compile(r"emb|\bw[tp]e\b")
"""Any table whose rows are looked up."""
BY_POSITION = re.compile(r"\b(wpe|pos\w*|embed_positions)(\.weight)?$")
PLANNED_EMBEDDING = re.compile(rf"(.+\.)?({_EMBEDDINGS}|embed_in|embeddings)\.\w+")
"""An embedding among the tensors that a class's plan for tensor parallelism cuts."""
# DeepSpeed's AutoTP and peft know only these two names.
PLAIN_EMBEDDING = re.compile(r"(.+\.)?embed_tokens\.weight")
PLAIN_BY_TOKEN = re.compile(rf"{PLAIN_EMBEDDING.pattern}|(.+\.)?lm_head\.(weight|bias)")

KEYS_AND_VALUES = re.compile(r"\b[kv]_(proj|norm)\.")
MLP = re.compile(r"mlp|(gate|up|down)_proj|w[123]")
STACKED_EXPERTS = re.compile(
    r"(.+)\.(?:experts\.(?:gate_up|gate|up|down)_proj(?:_blocks|\.weight)?|(?:in|out)put_linear\.weight)"
)
EXPERTS_SAID_TRANSPOSED = ("aria", "aria_text", "ergo", "gpt_oss", "openai_privacy_filter")
"""The model types whose stacked experts tell peft that they are `[experts, in, out]`."""
ROUTERS = ("gate.weight", "router.weight", "router.layer.weight", "router.classifier.weight")

ROUTER_BIAS = re.compile(r"(correction|expert|router|gate)[._]bias")
WITH_ROUTER_BIAS = {"topk_method": "noaux_tc", "use_expert_bias": True, "moe_router_enable_expert_bias": True}
"""Each of these settings calls for one."""
PUBLISHED_AS = {
    "deepseek_v4": {
        "model.": "",
        "model.embed_tokens.": "embed.",
        "model.layers.#.attn.norm.": "layers.#.attn.kv_norm.",
        **{f"model.hc_head.hc_{part}.": f"hc_head_{part}." for part in ("fn", "base", "scale")},
    },
    "kimi_k25": {
        "language_model.model.blocks.": "language_model.model.layers.",
        "vision_tower.encoder.patch_embed.": "vision_tower.patch_embed.",
    },
}
"""For a module as `save_pretrained` names it, its name in the model's published files."""
COMPUTED = re.compile(r"\.(inv_freq|attn\.(masked_)?bias|position_ids)$")
"""Buffers that older releases of transformers saved."""
OLDER_SPELLINGS = {
    r"LayerNorm\.gamma$": "LayerNorm.weight",
    r"LayerNorm\.beta$": "LayerNorm.bias",
    r"\.weight_g$": ".parametrizations.weight.original0",
    r"\.weight_v$": ".parametrizations.weight.original1",
    r"\b(vision|text)_model\.": "",
    r"\.language_model\.": ".",
    r"(?<=language_model\.)model\.": "",
    r"^model\.": "model.language_model.",
}
"""What `from_pretrained` mends in the names of published files. A model that was built anew is never saved so."""

SIZED_BY_CLASS = ("perceiver",)
"""The classes of these model types make different sizes of one config."""
OTHER_TIES = {("share_encoder_decoder_embeddings", False): [("lm_head.weight", "model.decoder.embed_tokens.weight")]}
"""Under such a setting, a class has these ties in place of its usual ones, and other sizes than were seen."""

SHAPES: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"), ("any", "hidden")),
    **dict.fromkeys(("mlp.gate_proj", "mlp.up_proj"), ("any", "hidden")),
    **dict.fromkeys(("self_attn.o_proj", "self_attn.out_proj", "mlp.down_proj"), ("hidden", "any")),
    **dict.fromkeys(("attention.output.dense", "output.dense"), ("hidden", "any")),
    **dict.fromkeys(("input_layernorm", "post_attention_layernorm", "ln_1", "ln_2"), ("hidden",)),
}
"""The shape of a layer's weight, by its module."""

IN_EVERY_LAYER = re.compile(
    r"\b([qkvo]_proj|(qkv|out|gate|up|gate_up|down)_proj|[qk]_norm|(input|post_attention)_layernorm|c_(attn|proj|fc)"
    r"|ln_[12]|fc[12]|w[123]|query|key|value|query_key_value|dense(_h_to_4h|_4h_to_h)?|LayerNorm|gate|router)"
    r"\.(weight|bias)$|(correction|expert)_bias$|\bA_log$|experts\.\w+_proj$"
)
"""No known model has these in one layer and not in another that is otherwise the same."""
IN_SOME_LAYERS = re.compile(
    r"relative_attention_bias|rel_attn_embed|downsample|shortcut|\battn_norm|pre_ln|sink|router_states|indexer|lora_"
    r"|identity|attention_input|dense_bias|final_layernorm|^proj\.|inv_freq|(attn|attention)\.(masked_)?bias$"
    r"|scale|zero|absmax|quant_|g_idx|SCB|weight_(format|shape)"
)
"""What some models have only in their first layer, or in every other one, and what comes with quantised weights."""

"""Which of a job's settings are known to leave its model equal to one of the families.

Megatron has a thousand settings and gains more with each release, so this lists what is known to be harmless. Any other
setting whose name speaks of the model, and that is switched on, stops a conversion.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

# Read by `architecture.py`, or shown by the tensors themselves.
_TRANSLATED = """
    num_layers encoder_num_layers num_attention_heads group_query_attention ffn_hidden_size max_position_embeddings
    add_position_embedding use_rotary_position_embeddings rotary_base rotary_interleaved no_rope_freq use_rope_scaling
    rotary_seq_len_interpolation_factor rope_scaling_factor scale_factor low_freq_factor high_freq_factor norm_epsilon
    layernorm_epsilon swiglu squared_relu openai_gelu gated_linear_unit activation_func add_bias_linear add_qkv_bias
    qk_layernorm window_size untie_embeddings_and_output_weights share_embeddings_and_output_weights num_experts
    moe_layer_freq moe_ffn_hidden_size moe_router_topk moe_router_pre_softmax moe_shared_expert_intermediate_size
    moe_shared_expert_gate
"""
# They steer training, storage or the choice of kernels.
_OF_TRAINING = """
    apply_query_key_layer_scaling clone_scatter_output_in_embedding create_attention_mask_in_dataloader
    reset_attention_mask reset_position_ids use_arbitrary_attention_mask use_flash_attn flash_attention_version
    persist_layer_norm no_persist_layer_norm memory_efficient_layer_norm use_te_activation_func use_kitchen_attention
    use_transformer_engine_full_layer_spec embedding_min_norm embedding_path output_bert_embeddings freeze_all_layers
    hetereogenous_dist_checkpoint num_layers_per_virtual_pipeline_stage standalone_embedding_stage
    moe_router_bias_update_rate moe_input_jitter_eps moe_token_drop_policy moe_mlp_glu_interleave_size
    moe_shared_expert_glu_interleave_size moe_use_upcycling moe_upcycling_granularity moe_extended_tp
    moe_ep_invariant_combine moe_virtual_expert_load_balance moe_router_padding_for_quantization moe_paged_stash
    moe_pad_expert_input_to_capacity moe_router_skip_muon qk_clip freeze_base_model_for_mtp
    num_microbatches_with_partial_activation_checkpoints
"""
# They take effect only under a switch that is held against `_MATCHED`, or that must be off.
_OF_OTHER_MODELS = """
    qk_head_dim qk_pos_emb_head_dim rope_type rotary_scaling_factor original_max_position_embeddings
    attention_latent_norm_epsilon moe_router_group_topk moe_router_qb_num_bins moe_router_quantile_balancing_ema
    moe_router_quantile_balancing_estimation_scope hash_moe_vocab_size linear_attention_freq linear_attention_type
    linear_conv_kernel_dim linear_key_head_dim linear_value_head_dim linear_num_key_heads linear_num_value_heads
    wide_residual_retention_max_forget mup_base_head_dim mup_base_hidden_size mup_attn_scale_power
    mtp_use_repeated_layer mtp_detach_heads mtp_kd_logit_temperature mla_proj_use_quantization decoder_num_layers
"""
_HARMLESS = frozenset(" ".join((_TRANSLATED, _OF_TRAINING, _OF_OTHER_MODELS)).split())
# The first words of the settings of other models, and of the parts of Megatron that are not the model.
_HARMLESS_STARTS = re.compile(
    r"_|((adaptive_)?muon|bert|biencoder|csa|dino|dsa|eval|gdn|gdp|grpo|logits_(load|save)|mamba|mhc|mlp_chunks"
    r"|moe_paged_stash|moe_routing_trace|qk_clip|relative_attention|retriever|retro|rl|rollout|save|sglang|vllm|yarn)_"
)

# A name with one of these words speaks of what the model computes ...
_WHAT = """
    act activation alibi attention attn bias cap capping clamp embed embedding embeddings expert experts ffn gate gated
    geglu gelu glu heterogeneous hybrid layer layernorm layers lm linear logit logits mhc mla mlp moe mrope mtp mult
    multiplier mup nope norm position qk qkv relu residual rmsnorm rope rotary router routing scale scaling shared silu
    sink sinks sliding softcap softcapping softmax spec swiglu variant window yarn
"""
# ... unless one of these says that it is about how that is computed, trained or reported.
_HOW = """
    backend bf16 buffer cache checkpoint ckpt comm compute cp ddp decay deepep dispatch dispatcher distributed dropout
    dtype entropy fp16 fp32 fp4 fp8 fuse fused fusion gemm grad graph graphs grouped gtp hybridep impl inference init
    kernel layout log logging loss lr memory ncclep offload offloading optimizer overlap parallel pipeline recompute
    replay sharding sms tp wd wgrad wise
"""
_WHAT_WORDS, _HOW_WORDS = frozenset(_WHAT.split()), frozenset(_HOW.split())
_FACTORS = ("mult", "multiplier", "scale", "scale_factor", "scaling_factor")

# Settings with the values, beside being switched off, under which the model is one that a family computes.
_MATCHED: dict[str, tuple[Any, ...]] = {
    "position_embedding_type": ("rope", "learned_absolute"),
    "normalization": ("LayerNorm", "RMSNorm"),
    "rotary_percent": (1,),
    "softmax_type": ("vanilla",),
    "softmax_scale": (),
    "moe_router_score_function": ("softmax",),
    # These only add a term to the loss. Sinkhorn and quantile balancing route differently.
    "moe_router_load_balancing_type": ("none", "aux_loss", "seq_aux_loss", "global_aux_loss"),
    "moe_router_num_groups": (1,),
    "moe_shortcut_connection": (),
    "parallel_attention": (),
    "parallel_attn": (),
    "parallel_residual": (),
    "use_parallel_residual": (),
    "retro_add_retriever": (),
    "dsa_indexer_topk": (),
}
_NEVER_ZERO = ("rotary_percent",)
_SPECS = ("spec", "transformer_layer_spec")
# The layer specs of Megatron, NeMo and Bridge themselves.
_STOCK_SPEC = re.compile(
    r"local|megatron\.core\.models\.gpt\.gpt_layer_specs\b.*|.*\bget_gpt_(layer|decoder)_\w*spec"
    r"|(.*\.)?(default|local|transformer_engine(_full)?|quantization|modelopt_transformer)_layer_spec"
)


def unmatched(settings: Mapping[str, Any]) -> list[str]:
    """The names of the settings that may make the model compute something that no family does."""
    return [name for name, value in settings.items() if not _is_matched(str(name), value)]


def _is_matched(name: str, value: Any) -> bool:
    if value is None or (isinstance(value, int | float | str | list | tuple) and not value and name not in _NEVER_ZERO):
        return True
    values = value if isinstance(value, list | tuple) else [value]
    if name in _MATCHED:
        return all(isinstance(one, int | float | str) and one in _MATCHED[name] for one in values)
    if name in _SPECS:
        return bool(_STOCK_SPEC.fullmatch(".".join(map(str, values))))
    words = set(name.lower().split("_"))
    if name in _HARMLESS or _HARMLESS_STARTS.match(name) or words & _HOW_WORDS or not words & _WHAT_WORDS:
        return True
    return name.endswith(_FACTORS) and type(value) in (int, float) and value == 1

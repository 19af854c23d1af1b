# Megatron-LM's arguments, by what they mean to a checkpoint.

# What the model computes. Nothing here depends on the topology or on the layer implementation.
model: [
  num_layers, hidden_size, ffn_hidden_size, num_attention_heads, num_query_groups, kv_channels, vocab_size, seq_length,
  max_position_embeddings, position_embedding_type, rotary_base, rotary_percent, rotary_interleaved, no_rope_freq,
  rotary_seq_len_interpolation_factor, use_rope_scaling, rope_scaling_factor, normalization, norm_epsilon, swiglu,
  squared_relu, quick_geglu, openai_gelu, gated_linear_unit, activation_func, add_bias_linear, add_qkv_bias,
  qk_layernorm, qk_l2_norm, layernorm_zero_centered_gamma, apply_layernorm_1p, apply_residual_connection_post_layernorm,
  attention_output_gate, attn_logit_softcapping, softmax_type, softmax_scale, window_size, window_attn_skip_freq,
  use_mup, untie_embeddings_and_output_weights, multi_latent_attention, mtp_num_layers, num_experts, moe_layer_freq,
  moe_ffn_hidden_size, moe_router_topk, moe_router_pre_softmax, moe_router_score_function, moe_router_num_groups,
  moe_router_topk_scaling_factor, moe_router_enable_expert_bias, moe_shared_expert_intermediate_size,
  moe_shared_expert_gate, moe_apply_probs_on_input, moe_shortcut_connection, activation_func_clamp_value,
  activation_func_tanh_clamp_scale, glu_linear_offset, bias_gelu_fusion, bias_activation_fusion, low_freq_factor,
  high_freq_factor, old_context_len,
]

# The fields of Megatron Core's configuration classes, which the YAML files spell out, that `args` names otherwise.
of_fields:
  num_moe_experts: num_experts
  num_layers_in_first_pipeline_stage: decoder_first_pipeline_num_layers
  num_layers_in_last_pipeline_stage: decoder_last_pipeline_num_layers
  rope_scaling: use_rope_scaling
  seq_len_interpolation_factor: rotary_seq_len_interpolation_factor
  bucket_size: ddp_bucket_size
  num_buckets: ddp_num_buckets
  pad_buckets_for_high_nccl_busbw: ddp_pad_buckets_for_high_nccl_busbw
  grad_reduce_in_fp32: accumulate_allreduce_grads_in_fp32

# Arguments that Megatron derives from a degree of parallelism.
echoes:
  transformer_pipeline_model_parallel_size: pp
  tensor_parallel_num_weight_shards: tp
  expert_tensor_parallel_num_weight_shards: etp
  batch_parallel_size: dp

# The flags that turn a switch off, and the switches that have no flag to turn them on.
off_flags:
  add_bias_linear: --disable-bias-linear
  add_position_embedding: --no-position-embedding
  bias_gelu_fusion: --no-bias-gelu-fusion
  moe_grouped_gemm: --no-moe-grouped-gemm
  accumulate_allreduce_grads_in_fp32: --grad-reduce-in-bf16
  yarn_correction_range_round_to_int: --no-yarn-correction-range-round-to-int
  bias_dropout_fusion: --no-bias-dropout-fusion
  apply_rope_fusion: --no-rope-fusion
without_on_flag: [add_bias_linear, add_position_embedding, bias_gelu_fusion, store_param_remainders]
other_flags: {layernorm_zero_centered_gamma: --apply-layernorm-1p}
# Only a config has these, or only the parser.
without_flag: [beta_fast, beta_slow]
without_field: [spec, quick_geglu]

# The arguments of each block in blocks.yaml that a Llama's do not cover.
#   switches   a job has the block if it has these values; of several, the first is written
#   shown_by   or if any of these is set; `letter`: or if its hybrid pattern has this
#   settings   the argument for each of the block's settings that has another name, or null if it has none;
#              with none of the above, they switch it on
#   implies    these are written too
#   reads      and these are translated in code
#   epsilon    a framework that gives the block's inner norms an epsilon of its own, and that epsilon
blocks:
  latent_attention:
    switches: {multi_latent_attention: true}
    settings: {qk_nope_head_dim: qk_head_dim}
    epsilon: [transformers, 1.0e-06]
    implies: {apply_rope_fusion: false}
    reads: [
      qk_pos_emb_head_dim, rope_type, rotary_scaling_factor, original_max_position_embeddings, beta_fast, beta_slow, mscale,
      mscale_all_dim,
    ]
  yarn:
    switches: {position_embedding_type: yarn}
    reads: [
      rotary_scaling_factor, mscale, mscale_all_dim, yarn_rotary_scaling_factor, yarn_mscale, yarn_mscale_all_dim,
      yarn_original_max_position_embeddings, yarn_beta_fast, yarn_beta_slow, yarn_correction_range_round_to_int,
    ]
  no_positions: {switches: {position_embedding_type: none}}
  partial_rope: {settings: {partial_rotary_factor: rotary_percent}}
  output_gate: {switches: {attention_output_gate: true}}
  sinks: {switches: {softmax_type: learnable}}
  mixed_windows: {shown_by: [window_attn_skip_freq]}
  delta_net:
    switches: {experimental_attention_variant: [gated_delta_net, gdn]}
    letter: G
    reads: [linear_attention_freq]
  mamba2:
    letter: M
    epsilon: [Megatron, 1.0e-05]
    settings: {n_groups: mamba_num_groups, ssm_state_size: mamba_state_dim}
  single_blocks:
    shown_by: [hybrid_layer_pattern, hybrid_override_pattern]
    implies: {spec: [megatron.core.models.hybrid.hybrid_layer_specs, hybrid_stack_spec]}
    reads: [is_hybrid_model, hybrid_attention_ratio, hybrid_mlp_ratio, hybrid_stack_spec]
  mtp: {shown_by: [mtp_num_layers]}
  zero_centred:
    shown_by: [layernorm_zero_centered_gamma, apply_layernorm_1p]
    implies: {layernorm_zero_centered_gamma: true}
  clamped_swiglu:
    switches: {glu_linear_offset: 1.0}
    settings: {swiglu_limit: activation_func_clamp_value}
    implies: {quick_geglu: true, bias_dropout_fusion: false}
  sigmoid_routing: {switches: {moe_router_score_function: sigmoid}, implies: {moe_router_dtype: fp32}}
  router_bias: {switches: {moe_router_enable_expert_bias: true}}
  scaled_routing: {settings: {routed_scaling_factor: moe_router_topk_scaling_factor}}
  expert_groups: {settings: {n_group: moe_router_num_groups, topk_group: moe_router_group_topk}}
  # Only Bridge's Gemma 3 has this field.
  scaled_embedding: {shown_by: &gemma [interleaved_attn_pattern]}
  local_rope: {shown_by: *gemma, settings: {rope_local_base_freq: null}}
  query_scale: {shown_by: *gemma, settings: {query_pre_attn_scalar: null}, reads: [softmax_scale]}
  vision_tower:
    switches: {position_embedding_type: mrope}
    shown_by: [vision_config]
    implies: {apply_rope_fusion: false}
    reads: [num_position_embeddings]
  deepstack:
    shown_by: [vision_config.deepstack_visual_indexes]
  siglip_tower:
    shown_by: [vision_projector_config]
    settings: {image_token_index: image_token_id, boi_token_index: vision_start_token_id, eoi_token_index: vision_end_token_id}
    reads: [vision_config]

# The classes of Megatron Bridge that build a model: the first whose blocks it has.
#   alone   Megatron-LM has no such model, so there is no command line
#   pairs   it stores each layer as two, a mixer and an MLP, though its config counts them as one
#   spec    the layer spec that it must be given
providers:
  - &qwen3_5
    for: [vision_tower, delta_net, experts]
    class: qwen_vl.qwen35_vl_provider.Qwen35VLMoEModelProvider
    vision_config: Qwen3_5MoeVisionConfig
    alone: true
    pairs: true
  - {<<: *qwen3_5, for: [vision_tower, delta_net], class: qwen_vl.qwen35_vl_provider.Qwen35VLModelProvider, vision_config: Qwen3_5VisionConfig}
  - {for: [vision_tower, experts], class: qwen_vl.qwen3_vl_provider.Qwen3VLMoEModelProvider, vision_config: Qwen3VLMoeVisionConfig, alone: true}
  - {for: [vision_tower], class: qwen_vl.qwen3_vl_provider.Qwen3VLModelProvider, vision_config: Qwen3VLVisionConfig, alone: true}
  - {for: [siglip_tower], class: gemma_vl.gemma3_vl_provider.Gemma3VLModelProvider, vision_config: SiglipVisionConfig, alone: true}
  - {for: [sandwich_norms], class: gemma.gemma3_provider.Gemma3ModelProvider, alone: true}
  - {for: [single_blocks], class: hybrid.hybrid_provider.HybridModelProvider}
  # Megatron-LM would add a norm before the queries.
  - for: [direct_queries]
    class: mla_provider.MLAModelProvider
    spec: {_target_: megatron.bridge.models.deepseek.attention.get_deepseek_decoder_block_spec, _partial_: true, use_transformer_engine: true}
    alone: true
  - for: [latent_attention]
    class: mla_provider.MLAModelProvider
    spec: &layer_by_layer
      _target_: megatron.core.models.gpt.gpt_layer_specs.get_gpt_decoder_block_spec
      _partial_: true
      use_transformer_engine: true
  - for: [delta_net]
    class: gpt_provider.GPTModelProvider
    spec:
      _target_: megatron.core.models.gpt.experimental_attention_variant_module_specs.get_transformer_block_with_experimental_attention_variant_spec
      _call_: false
  - {for: [dense_layers], class: gpt_provider.GPTModelProvider, spec: *layer_by_layer}
  - {for: [], class: gpt_provider.GPTModelProvider}

# Those that Megatron Bridge's provider of a GPT model takes.
of_bridge: [
  num_layers, hidden_size, ffn_hidden_size, num_attention_heads, num_query_groups, kv_channels, normalization,
  norm_epsilon, add_bias_linear, add_qkv_bias, qk_layernorm, window_size, position_embedding_type, rotary_base,
  no_rope_freq, use_rope_scaling, rope_scaling_factor, rotary_seq_len_interpolation_factor, hidden_dropout,
  attention_dropout, num_experts, moe_ffn_hidden_size, moe_router_topk, moe_router_pre_softmax, moe_layer_freq,
  moe_shared_expert_intermediate_size, moe_shared_expert_gate, make_vocab_size_divisible_by, vocab_size,
]

# The rest decides whether an argument that is switched on stops a conversion. These never do.
harmless:
  # They are translated, or the tensors themselves show them.
  translated: [
    num_layers, encoder_num_layers, num_attention_heads, group_query_attention, ffn_hidden_size,
    max_position_embeddings, add_position_embedding, use_rotary_position_embeddings, rotary_base, rotary_interleaved,
    no_rope_freq, use_rope_scaling, rotary_seq_len_interpolation_factor, rope_scaling_factor, scale_factor,
    low_freq_factor, high_freq_factor, norm_epsilon, layernorm_epsilon, swiglu, squared_relu, openai_gelu,
    gated_linear_unit, activation_func, add_bias_linear, add_qkv_bias, qk_layernorm, window_size,
    untie_embeddings_and_output_weights, share_embeddings_and_output_weights, num_experts, moe_layer_freq,
    moe_ffn_hidden_size, moe_router_topk, moe_router_pre_softmax, moe_shared_expert_intermediate_size,
    moe_shared_expert_gate,
  ]
  # They steer training, storage or the choice of kernels.
  of_training: [
    apply_query_key_layer_scaling, clone_scatter_output_in_embedding, create_attention_mask_in_dataloader,
    reset_attention_mask, reset_position_ids, use_arbitrary_attention_mask, use_flash_attn, flash_attention_version,
    persist_layer_norm, no_persist_layer_norm, memory_efficient_layer_norm, use_te_activation_func,
    use_kitchen_attention, use_transformer_engine_full_layer_spec, embedding_min_norm, embedding_path,
    output_bert_embeddings, freeze_all_layers, hetereogenous_dist_checkpoint, num_layers_per_virtual_pipeline_stage,
    standalone_embedding_stage, moe_router_bias_update_rate, moe_input_jitter_eps, moe_token_drop_policy,
    moe_mlp_glu_interleave_size, moe_shared_expert_glu_interleave_size, moe_use_upcycling, moe_upcycling_granularity,
    moe_extended_tp, moe_ep_invariant_combine, moe_virtual_expert_load_balance, moe_router_padding_for_quantization,
    moe_paged_stash, moe_pad_expert_input_to_capacity, moe_router_skip_muon, qk_clip, freeze_base_model_for_mtp,
    num_microbatches_with_partial_activation_checkpoints,
  ]
  # They take effect only under a switch that is held against `matched`, or that must be off.
  of_other_models: [
    qk_head_dim, qk_pos_emb_head_dim, rope_type, rotary_scaling_factor, original_max_position_embeddings,
    attention_latent_norm_epsilon, moe_router_group_topk, moe_router_qb_num_bins, moe_router_quantile_balancing_ema,
    moe_router_quantile_balancing_estimation_scope, hash_moe_vocab_size, linear_attention_freq, linear_attention_type,
    linear_conv_kernel_dim, linear_key_head_dim, linear_value_head_dim, linear_num_key_heads, linear_num_value_heads,
    wide_residual_retention_max_forget, mup_base_head_dim, mup_base_hidden_size, mup_attn_scale_power,
    mtp_use_repeated_layer, mtp_detach_heads, mtp_kd_logit_temperature, mla_proj_use_quantization, decoder_num_layers,
  ]
# The first words of the arguments of other models, and of the parts of Megatron that are not the model.
harmless_starts: [
  muon, adaptive_muon, bert, biencoder, csa, dino, dsa, eval, gdn, gdp, grpo, logits_load, logits_save, mamba, mhc,
  mlp_chunks, moe_paged_stash, moe_routing_trace, qk_clip, relative_attention, retriever, retro, rl, rollout, save,
  sglang, vllm, yarn,
]

# A name with one of these words speaks of what the model computes ...
what: [
  act, activation, alibi, attention, attn, bias, cap, capping, clamp, embed, embedding, embeddings, expert, experts,
  ffn, gate, gated, geglu, gelu, glu, heterogeneous, hybrid, layer, layernorm, layers, lm, linear, logit, logits, mhc,
  mla, mlp, moe, mrope, mtp, mult, multiplier, mup, nope, norm, position, qk, qkv, relu, residual, rmsnorm, rope,
  rotary, router, routing, scale, scaling, shared, silu, sink, sinks, sliding, softcap, softcapping, softmax, spec,
  swiglu, variant, window, yarn,
]
# ... unless one of these says that it is about how that is computed, trained or reported.
how: [
  backend, bf16, buffer, cache, checkpoint, ckpt, comm, compute, cp, ddp, decay, deepep, dispatch, dispatcher,
  distributed, dropout, dtype, entropy, fp16, fp32, fp4, fp8, fuse, fused, fusion, gemm, grad, graph, graphs, grouped,
  gtp, hybridep, impl, inference, init, kernel, layout, log, logging, loss, lr, memory, ncclep, offload, offloading,
  optimizer, overlap, parallel, pipeline, recompute, replay, sharding, sms, tp, wd, wgrad, wise,
]

# The values, beside being switched off, under which the model is one that a family computes.
matched:
  position_embedding_type: [rope, learned_absolute]
  normalization: [LayerNorm, RMSNorm]
  rotary_percent: [1]
  softmax_type: [vanilla]
  softmax_scale: []
  moe_router_score_function: [softmax]
  # These only add a term to the loss. Sinkhorn and quantile balancing route differently.
  moe_router_load_balancing_type: [none, aux_loss, seq_aux_loss, global_aux_loss]
  moe_router_num_groups: [1]
  moe_shortcut_connection: []
  parallel_attention: []
  parallel_attn: []
  parallel_residual: []
  use_parallel_residual: []
  retro_add_retriever: []
  dsa_indexer_topk: []

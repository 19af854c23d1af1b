# Families that list their blocks. docs/families.md explains the fields, and blocks.yaml has the blocks.
shared:
  - &gated_queries
    stored: ~self_attn.q_proj.weight
    parts: [~self_attn.q_proj.weight, ~self_attn.output_gate.weight]
    join: grouped
    groups: heads
  - &convolution
    stored: ~linear_attn.conv1d.weight
    parts: [~linear_attn.conv1d_q.weight, ~linear_attn.conv1d_k.weight, ~linear_attn.conv1d_v.weight]
  - &qwen_mtp
    - {stored: mtp.pre_fc_norm_embedding.weight, parts: mtp.layers.0.enorm.weight}
    - {stored: mtp.pre_fc_norm_hidden.weight, parts: mtp.layers.0.hnorm.weight}
    - {stored: mtp.fc.weight, parts: mtp.layers.0.eh_proj.weight}
    - {stored: mtp.norm.weight, parts: mtp.layers.0.final_norm.weight}
  - &vision_attention
    stored: "visual.blocks.{layer}.attn.qkv.{p}"
    parts: ["visual.blocks.{layer}.attn.query.{p}", "visual.blocks.{layer}.attn.key.{p}", "visual.blocks.{layer}.attn.value.{p}"]

families:
  deepseek_v3: &deepseek
    class: DeepseekV3ForCausalLM
    blocks: [latent_attention, router_bias, shared_expert, sigmoid_routing]
    may_have: [experts, direct_queries, dense_layers, norm_topk, scaled_routing, expert_groups, mtp]
    rules: [{stored: ~self_attn.q_proj.weight, parts: ~self_attn.q_direct_proj.weight}]
    renames: &deepseek_names {.shared_expert.: .shared_experts., .final_norm.: .shared_head.norm.}
    order: [~mlp.experts., ~mlp.gate.]
    mtp_after_layers: true
    keys: {head_dim: qk_rope_head_dim, num_experts: n_routed_experts}
    derived: [first_k_dense_replace, n_shared_experts]
    defaults: {head_dim: 64, num_experts_per_tok: 8, norm_topk_prob: true, routed_scaling_factor: 2.5, n_group: 8, topk_group: 4}
    fixed: {rope_interleave: true, scoring_func: sigmoid, topk_method: noaux_tc}
  kimi_k2: *deepseek

  glm4_moe:
    class: Glm4MoeForCausalLM
    blocks: [experts, router_bias, shared_expert, sigmoid_routing]
    may_have: [partial_rope, dense_layers, norm_topk, scaled_routing, expert_groups, mtp]
    switches: {attention_bias: [qkv_bias], use_qk_norm: [qk_norm]}
    renames: *deepseek_names
    order: [~mlp.experts., ~mlp.gate.]
    mtp_after_layers: true
    keys: {num_experts: n_routed_experts}
    derived: [first_k_dense_replace, n_shared_experts]
    defaults: {partial_rotary_factor: 0.5, rms_norm_eps: 1.0e-05, num_key_value_heads: 8, num_experts_per_tok: 8, norm_topk_prob: true}

  gpt_oss:
    class: GptOssForCausalLM
    blocks: [sinks, experts, norm_topk, clamped_swiglu, mlp_bias, gate_bias]
    may_have: [sliding_window, mixed_windows]
    switches: {attention_bias: [qkv_bias, o_bias]}
    rules:
      - stored: ~mlp.experts.gate_up_proj
        parts: ["~mlp.experts.{expert}.gate_proj.weight", "~mlp.experts.{expert}.up_proj.weight"]
        join: interleaved
        transpose: true
      - stored: ~mlp.experts.gate_up_proj_bias
        parts: ["~mlp.experts.{expert}.gate_proj.bias", "~mlp.experts.{expert}.up_proj.bias"]
        join: interleaved
      - {stored: ~mlp.experts.down_proj, parts: "~mlp.experts.{expert}.down_proj.weight", transpose: true}
      - {stored: ~mlp.experts.down_proj_bias, parts: "~mlp.experts.{expert}.down_proj.bias"}
    renames: {mlp.gate.: mlp.router.}
    keys: {num_experts: num_local_experts, moe_intermediate_size: intermediate_size, norm_topk_prob: null}
    derived: [layer_types]
    defaults: {
      head_dim: 64, num_key_value_heads: 8, rms_norm_eps: 1.0e-05, num_experts_per_tok: 4, norm_topk_prob: true,
      swiglu_limit: 7.0, sliding_window: 128, sliding_window_pattern: 2, rope_theta: 150000.0,
      rope_parameters: {rope_type: yarn, factor: 32.0, truncate: false, original_max_position_embeddings: 4096},
    }
    fixed: {swiglu_alpha: 1.702, hidden_act: silu}

  qwen3_next:
    class: Qwen3NextForCausalLM
    blocks: [delta_net, output_gate, qk_norm, zero_centred, experts, shared_expert, shared_gate]
    may_have: [partial_rope, dense_layers, norm_topk, mtp]
    rules:
      - [*gated_queries, *convolution, *qwen_mtp]
      - stored: ~linear_attn.in_proj_qkvz.weight
        parts: [~linear_attn.in_proj_q.weight, ~linear_attn.in_proj_k.weight, ~linear_attn.in_proj_v.weight, ~linear_attn.in_proj_z.weight]
        join: grouped
        groups: linear_num_key_heads
      - stored: ~linear_attn.in_proj_ba.weight
        parts: [~linear_attn.in_proj_b.weight, ~linear_attn.in_proj_a.weight]
        join: grouped
        groups: linear_num_key_heads
    derived: [layer_types, mlp_only_layers]
    defaults: {head_dim: 256, num_key_value_heads: 2, partial_rotary_factor: 0.25, num_experts_per_tok: 10, norm_topk_prob: true}
    fixed: {hidden_act: silu}

  qwen3_5_text: &qwen3_5
    class: Qwen3_5ForCausalLM
    blocks: [delta_net, output_gate, qk_norm, zero_centred]
    may_have: [partial_rope, mtp]
    rules:
      - [*gated_queries, *convolution, *qwen_mtp, *vision_attention]
      - stored: ~linear_attn.in_proj_qkv.weight
        parts: [~linear_attn.in_proj_q.weight, ~linear_attn.in_proj_k.weight, ~linear_attn.in_proj_v.weight]
    order: [~linear_attn.norm., ~linear_attn.out_proj., ~linear_attn.in_proj_]
    keys: {num_nextn_predict_layers: mtp_num_hidden_layers, norm_topk_prob: null}
    derived: [layer_types]
    defaults: &qwen3_5_defaults {
      head_dim: 256, num_key_value_heads: 4, partial_rotary_factor: 0.25, norm_topk_prob: true, mrope_section: [11, 11, 10],
      image_token_id: 248056, video_token_id: 248057, vision_start_token_id: 248053, vision_end_token_id: 248054,
    }
    fixed: {hidden_act: silu}
  qwen3_5_moe_text: &qwen3_5_moe
    <<: *qwen3_5
    class: Qwen3_5MoeForCausalLM
    blocks: [delta_net, output_gate, qk_norm, zero_centred, experts, shared_expert, shared_gate, norm_topk]
    defaults: {<<: *qwen3_5_defaults, num_key_value_heads: 2, num_experts_per_tok: 8}
  qwen3_5:
    <<: *qwen3_5
    class: Qwen3_5ForConditionalGeneration
    blocks: [delta_net, output_gate, qk_norm, zero_centred, vision_tower]
    renames: &two_towers {model.: model.language_model., visual.: model.visual.}
    text_config: qwen3_5_text
  qwen3_5_moe:
    <<: *qwen3_5_moe
    class: Qwen3_5MoeForConditionalGeneration
    blocks: [delta_net, output_gate, qk_norm, zero_centred, experts, shared_expert, shared_gate, norm_topk, vision_tower]
    renames: *two_towers
    text_config: qwen3_5_moe_text

  nemotron_h:
    class: NemotronHForCausalLM
    blocks: [mamba2, single_blocks, no_positions, ungated, router_bias, shared_expert, sigmoid_routing]
    may_have: [experts, dense_layers, norm_topk, scaled_routing, expert_groups]
    rules:
      - stored: "~mamba.conv1d.{p}"
        parts: ["~mamba.conv1d_x.{p}", "~mamba.conv1d_B.{p}", "~mamba.conv1d_C.{p}"]
      - stored: ~mamba.in_proj.weight
        parts: [~mamba.in_proj_z.weight, ~mamba.in_proj_x.weight, ~mamba.in_proj_B.weight, ~mamba.in_proj_C.weight, ~mamba.in_proj_dt.weight]
    renames: {
      embed_tokens.: embeddings., model.norm.: model.norm_f., ~input_layernorm.: ~norm., ~mamba.: ~mixer.,
      ~self_attn.: ~mixer., ~mlp.: ~mixer., shared_expert.: shared_experts.,
    }
    saved_renames: {model.: backbone.}
    order: [~input_layernorm., ~mamba., ~self_attn., ~mlp.up_proj., ~mlp.down_proj., ~mlp.experts., ~mlp.gate., ~mlp.shared_expert.]
    keys: {
      rms_norm_eps: layer_norm_epsilon, hidden_act: mlp_hidden_act, num_experts: n_routed_experts,
      shared_expert_intermediate_size: moe_shared_expert_intermediate_size,
    }
    derived: [hybrid_override_pattern]
    defaults: {head_dim: 128, num_key_value_heads: 8, rms_norm_eps: 1.0e-05, hidden_act: relu2, num_experts_per_tok: 2, norm_topk_prob: true}
    fixed: {
      mamba_hidden_act: silu, sliding_window: null, moe_latent_size: null, time_step_limit: &unlimited [0.0, .inf],
      mamba_dt_limit: *unlimited,
    }

  gemma3_text: &gemma3
    class: Gemma3ForCausalLM
    blocks: [qk_norm, sandwich_norms, zero_centred, scaled_embedding, local_rope, query_scale]
    may_have: [sliding_window, mixed_windows]
    renames: &gemma3_names {
      attention_output_norm: post_attention_layernorm, post_attention_layernorm: pre_feedforward_layernorm,
      mlp_output_norm: post_feedforward_layernorm,
    }
    order: [~attention_output_norm., ~post_attention_layernorm.]
    keys: {hidden_act: hidden_activation}
    derived: [layer_types]
    defaults: &gemma3_defaults {
      head_dim: 256, num_key_value_heads: 4, hidden_act: gelu_pytorch_tanh, tie_word_embeddings: true, rope_theta: 1000000.0,
      rope_local_base_freq: 10000.0, query_pre_attn_scalar: 256, sliding_window: 4096, sliding_window_pattern: 6,
    }
    fixed: {final_logit_softcapping: null, attn_logit_softcapping: null, use_bidirectional_attention: false}
  gemma3:
    <<: *gemma3
    class: Gemma3ForConditionalGeneration
    blocks: [qk_norm, sandwich_norms, zero_centred, scaled_embedding, local_rope, query_scale, siglip_tower]
    renames: {
      <<: *gemma3_names, model.: model.language_model., vision_tower.: model.vision_tower.,
      multi_modal_projector.: model.multi_modal_projector.,
    }
    saved_renames: {model.language_model.: language_model.model., lm_head.: language_model.lm_head., model.: ""}
    text_config: gemma3_text
    # The published configs leave out whatever has its default.
    defaults: {
      <<: *gemma3_defaults, num_attention_heads: 8, hidden_size: 2304, num_hidden_layers: 26, vocab_size: 262208,
      max_position_embeddings: 131072, vision_config.hidden_size: 768, vision_config.intermediate_size: 3072,
    }

  qwen3_vl: &qwen3_vl
    class: Qwen3VLForConditionalGeneration
    blocks: [qk_norm, vision_tower, deepstack]
    rules: [*vision_attention]
    renames: *two_towers
    text_config: qwen3_vl_text
    defaults: &qwen3_vl_defaults {
      head_dim: 128, num_key_value_heads: 32, rope_theta: 500000.0, mrope_section: [24, 20, 20],
      image_token_id: 151655, video_token_id: 151656, vision_start_token_id: 151652, vision_end_token_id: 151653,
    }
  qwen3_vl_moe:
    <<: *qwen3_vl
    class: Qwen3VLMoeForConditionalGeneration
    blocks: [qk_norm, vision_tower, deepstack, experts, norm_topk]
    may_have: [dense_layers]
    rules:
      - *vision_attention
      - {stored: ~mlp.experts.gate_up_proj, parts: ["~mlp.experts.{expert}.gate_proj.weight", "~mlp.experts.{expert}.up_proj.weight"]}
      - {stored: ~mlp.experts.down_proj, parts: "~mlp.experts.{expert}.down_proj.weight"}
    order: [~mlp.experts., ~mlp.gate.]
    text_config: qwen3_vl_moe_text
    keys: {norm_topk_prob: null}
    defaults: {<<: *qwen3_vl_defaults, head_dim: null, num_key_value_heads: 16, num_experts_per_tok: 4, norm_topk_prob: true}

# The order of `model.parameters()` in transformers, which its files do not keep. A name sorts by its dotted parts:
# numbers by value, and words as they are listed here. Only the order among the children of one module matters.
# tests/conformance/test_module_orders.py holds every model type here against transformers 4 and 5.
buffers: '\.(inv_freq|attn\.(masked_)?bias|e_score_correction_bias)$'
# An adapter does not record its model's type. Among transformers' causal models, only this one has the same names and
# shapes in another order.
exceptions: '(?i)xglm'
in_every_model: >-
  base_model model transformer weight bias base_layer lora_A lora_B lora_embedding_A lora_embedding_B
  lora_magnitude_vector
orders:
  - model_types: >-
      llama mistral qwen2 qwen3 smollm3 gemma gemma2 gemma3_text olmo2 olmo3 granite cohere cohere2 phi3 glm4
      mixtral qwen2_moe qwen3_moe olmoe gpt_oss
    words: >-
      embed_tokens layers norm lm_head score
      self_attn mlp block_sparse_moe input_layernorm post_attention_layernorm pre_feedforward_layernorm
      post_feedforward_layernorm post_self_attn_layernorm post_mlp_layernorm
      sinks q_proj k_proj v_proj o_proj qkv_proj q_norm k_norm
      router gate experts shared_expert shared_expert_gate
      gate_proj up_proj gate_up_proj gate_up_proj_bias down_proj down_proj_bias w1 w2 w3
  # The router after the experts. Qwen3-MoE has this order in version 5, and the one above in version 4.
  - model_types: qwen3_moe deepseek_v3 glm4_moe
    words: >-
      embed_tokens layers norm lm_head score
      self_attn mlp input_layernorm post_attention_layernorm
      q_proj k_proj v_proj q_a_proj q_a_layernorm q_b_proj kv_a_proj_with_mqa kv_a_layernorm kv_b_proj o_proj
      q_norm k_norm
      experts gate shared_experts gate_proj up_proj gate_up_proj down_proj
  - model_types: qwen3_5_text
    words: >-
      embed_tokens layers linear_attn self_attn mlp input_layernorm post_attention_layernorm
      q_proj k_proj v_proj o_proj q_norm k_norm gate_proj up_proj down_proj
      dt_bias A_log conv1d norm out_proj in_proj_qkv in_proj_z in_proj_b in_proj_a lm_head score
  - model_types: gpt2
    words: wte wpe h ln_f lm_head score ln_1 attn ln_2 mlp c_attn c_fc c_proj
  # `saved_as` has a pattern for each name that transformers 5 changes as it saves, and the name in memory.
  # A word such as `vision_tower/k_proj` holds only inside that module.
  - model_types: gemma3
    saved_as:
      '^language_model\.lm_head': lm_head
      '^language_model\.model': model.language_model
      '^vision_tower(\.vision_model)?': model.vision_tower
      '^multi_modal_projector': model.multi_modal_projector
    words: >-
      vision_tower multi_modal_projector language_model lm_head mm_input_projection_weight mm_soft_emb_norm
      embeddings encoder post_layernorm patch_embedding position_embedding embed_tokens layers norm
      layer_norm1 self_attn layer_norm2 mlp input_layernorm post_attention_layernorm pre_feedforward_layernorm
      post_feedforward_layernorm
      vision_tower/k_proj vision_tower/v_proj q_proj k_proj v_proj o_proj out_proj q_norm k_norm
      gate_proj up_proj down_proj fc1 fc2

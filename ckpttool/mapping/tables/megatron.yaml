# Megatron's torch_dist keys, with the layer's number in place of the layer axis. docs/families.md explains the fields.
# Where several rules have the same parts, the first is written. The writer then names each norm for the job's layers.
namings:
  megatron:
    layers: "decoder.layers.{layer}."
    mtp_layers: "mtp.layers.{layer}.transformer_layer."
    zero_centred: null
    rules:
      - {stored: embedding.word_embeddings.weight, parts: model.embed_tokens.weight}
      - {stored: embedding.position_embeddings.weight, parts: model.embed_positions.weight}

      - {stored: "~input_layernorm.{p}", parts: &first_norm "~input_layernorm.{p}"}
      - {stored: "~self_attention.linear_qkv.layer_norm_{p}", parts: *first_norm}
      - {stored: "~self_attention.in_proj.layer_norm_{p}", parts: *first_norm}
      - {stored: "~mixer.in_proj.layer_norm_{p}", parts: *first_norm}
      - {stored: "~norm.{p}", parts: *first_norm}
      - {stored: "~pre_mlp_layernorm.{p}", parts: *first_norm, when: single_blocks}
      - {stored: "~mlp.linear_fc1.layer_norm_{p}", parts: *first_norm, when: single_blocks}

      # Attention.
      - {stored: ~self_attention.core_attention.softmax_offset, parts: ~self_attn.sinks}
      - {stored: "~self_attention.linear_proj.{p}", parts: "~self_attn.o_proj.{p}"}
      - {stored: ~self_attention.linear_proj.post_layernorm.weight, parts: ~attention_output_norm.weight}
      - stored: ~self_attention.linear_qkv.weight
        parts: [~self_attn.q_proj.weight, ~self_attn.output_gate.weight, ~self_attn.k_proj.weight, ~self_attn.v_proj.weight]
        join: grouped
        when: output_gate
      - stored: "~self_attention.linear_qkv.{p}"
        parts: ["~self_attn.q_proj.{p}", "~self_attn.k_proj.{p}", "~self_attn.v_proj.{p}"]
        join: grouped

      # Latent attention.
      - {stored: ~self_attention.linear_q_proj.weight, parts: ~self_attn.q_direct_proj.weight}
      - {stored: ~self_attention.linear_q_down_proj.weight, parts: ~self_attn.q_a_proj.weight}
      - {stored: ~self_attention.q_layernorm.weight, parts: ~self_attn.q_a_layernorm.weight, when: latent_attention}
      - {stored: ~self_attention.linear_q_up_proj.layer_norm_weight, parts: ~self_attn.q_a_layernorm.weight}
      - {stored: ~self_attention.linear_q_up_proj.weight, parts: ~self_attn.q_b_proj.weight}
      - {stored: ~self_attention.linear_kv_down_proj.weight, parts: ~self_attn.kv_a_proj_with_mqa.weight}
      - {stored: ~self_attention.kv_layernorm.weight, parts: ~self_attn.kv_a_layernorm.weight}
      - {stored: ~self_attention.linear_kv_up_proj.layer_norm_weight, parts: ~self_attn.kv_a_layernorm.weight}
      - {stored: ~self_attention.linear_kv_up_proj.weight, parts: ~self_attn.kv_b_proj.weight}

      - {stored: "~self_attention.q_layernorm.{p}", parts: "~self_attn.q_norm.{p}"}
      - {stored: "~self_attention.k_layernorm.{p}", parts: "~self_attn.k_norm.{p}"}

      # The delta net. Megatron centres its gated norm like every other, and transformers does not.
      - {stored: ~self_attention.dt_bias, parts: ~linear_attn.dt_bias}
      - {stored: ~self_attention.A_log, parts: ~linear_attn.A_log}
      - {stored: ~self_attention.in_proj.weight.query, parts: ~linear_attn.in_proj_q.weight}
      - {stored: ~self_attention.in_proj.weight.key, parts: ~linear_attn.in_proj_k.weight}
      - {stored: ~self_attention.in_proj.weight.value, parts: ~linear_attn.in_proj_v.weight}
      - {stored: ~self_attention.in_proj.weight.z, parts: ~linear_attn.in_proj_z.weight}
      - {stored: ~self_attention.in_proj.weight.beta, parts: ~linear_attn.in_proj_b.weight}
      - {stored: ~self_attention.in_proj.weight.alpha, parts: ~linear_attn.in_proj_a.weight}
      - {stored: ~self_attention.conv1d.weight.query, parts: ~linear_attn.conv1d_q.weight}
      - {stored: ~self_attention.conv1d.weight.key, parts: ~linear_attn.conv1d_k.weight}
      - {stored: ~self_attention.conv1d.weight.value, parts: ~linear_attn.conv1d_v.weight}
      - {stored: ~self_attention.out_norm.weight, parts: ~linear_attn.norm.weight, shift: -1, when: zero_centred}
      - {stored: ~self_attention.out_norm.weight, parts: ~linear_attn.norm.weight}
      - {stored: ~self_attention.out_proj.weight, parts: ~linear_attn.out_proj.weight}

      # Mamba-2.
      - {stored: "~mixer.conv1d.{p}.x", parts: "~mamba.conv1d_x.{p}"}
      - {stored: "~mixer.conv1d.{p}.B", parts: "~mamba.conv1d_B.{p}"}
      - {stored: "~mixer.conv1d.{p}.C", parts: "~mamba.conv1d_C.{p}"}
      - {stored: ~mixer.dt_bias, parts: ~mamba.dt_bias}
      - {stored: ~mixer.A_log, parts: ~mamba.A_log}
      - {stored: ~mixer.D, parts: ~mamba.D}
      - {stored: ~mixer.in_proj.weight.z, parts: ~mamba.in_proj_z.weight}
      - {stored: ~mixer.in_proj.weight.x, parts: ~mamba.in_proj_x.weight}
      - {stored: ~mixer.in_proj.weight.B, parts: ~mamba.in_proj_B.weight}
      - {stored: ~mixer.in_proj.weight.C, parts: ~mamba.in_proj_C.weight}
      - {stored: ~mixer.in_proj.weight.dt, parts: ~mamba.in_proj_dt.weight}
      - {stored: ~mixer.norm.weight, parts: ~mamba.norm.weight}
      - {stored: ~mixer.out_proj.weight, parts: ~mamba.out_proj.weight}

      # The MLP.
      - {stored: "~pre_mlp_layernorm.{p}", parts: "~post_attention_layernorm.{p}"}
      - {stored: "~mlp.linear_fc1.layer_norm_{p}", parts: "~post_attention_layernorm.{p}"}
      - {stored: "~mlp.linear_fc1.{p}", parts: ["~mlp.gate_proj.{p}", "~mlp.up_proj.{p}"], when: gated}
      - {stored: "~mlp.linear_fc1.{p}", parts: "~mlp.up_proj.{p}", when: ungated}
      - {stored: "~mlp.linear_fc2.{p}", parts: "~mlp.down_proj.{p}"}
      - {stored: ~mlp.linear_fc2.post_layernorm.weight, parts: ~mlp_output_norm.weight}

      # Experts.
      - {stored: "~mlp.router.{p}", parts: "~mlp.gate.{p}"}
      - {stored: ~mlp.router.expert_bias, parts: ~mlp.gate.e_score_correction_bias}
      - stored: "~mlp.experts.experts.linear_fc1.{p}"
        parts: ["~mlp.experts.{expert}.gate_proj.{p}", "~mlp.experts.{expert}.up_proj.{p}"]
        when: gated
      - {stored: "~mlp.experts.experts.linear_fc1.{p}", parts: "~mlp.experts.{expert}.up_proj.{p}", when: ungated}
      - {stored: "~mlp.experts.experts.linear_fc2.{p}", parts: "~mlp.experts.{expert}.down_proj.{p}"}
      - {stored: ~mlp.shared_experts.gate_weight, parts: ~mlp.shared_expert_gate.weight}
      - stored: ~mlp.shared_experts.linear_fc1.weight
        parts: [~mlp.shared_expert.gate_proj.weight, ~mlp.shared_expert.up_proj.weight]
        when: gated
      - {stored: ~mlp.shared_experts.linear_fc1.weight, parts: ~mlp.shared_expert.up_proj.weight, when: ungated}
      - {stored: ~mlp.shared_experts.linear_fc2.weight, parts: ~mlp.shared_expert.down_proj.weight}

      - {stored: "decoder.final_norm.{p}", parts: "model.norm.{p}", when: single_blocks}
      - {stored: "decoder.final_layernorm.{p}", parts: "model.norm.{p}"}
      - {stored: "decoder.final_norm.{p}", parts: "model.norm.{p}"}
      - {stored: output_layer.weight, parts: lm_head.weight}

      - {stored: "mtp.layers.{layer}.enorm.weight"}
      - {stored: "mtp.layers.{layer}.hnorm.weight"}
      - {stored: "mtp.layers.{layer}.eh_proj.weight"}
      - {stored: "mtp.layers.{layer}.final_layernorm.weight", parts: "mtp.layers.{layer}.final_norm.weight"}

      # Megatron Bridge's vision tower for Qwen. All other names then start with `language_model.`.
      - {stored: "vision_model.patch_embed.proj.{p}", parts: "visual.patch_embed.proj.{p}"}
      - {stored: vision_model.pos_embed.weight, parts: visual.pos_embed.weight}
      - stored: "vision_model.decoder.layers.{layer}.self_attention.linear_proj.{p}"
        parts: "visual.blocks.{layer}.attn.proj.{p}"
      - stored: "vision_model.decoder.layers.{layer}.self_attention.linear_qkv.layer_norm_{p}"
        parts: "visual.blocks.{layer}.norm1.{p}"
      - stored: "vision_model.decoder.layers.{layer}.self_attention.linear_qkv.{p}"
        parts: ["visual.blocks.{layer}.attn.query.{p}", "visual.blocks.{layer}.attn.key.{p}", "visual.blocks.{layer}.attn.value.{p}"]
        join: grouped
        groups: vision_config.num_heads
      - {stored: "vision_model.decoder.layers.{layer}.mlp.linear_fc1.layer_norm_{p}", parts: "visual.blocks.{layer}.norm2.{p}"}
      - {stored: "vision_model.decoder.layers.{layer}.mlp.linear_fc1.{p}", parts: "visual.blocks.{layer}.mlp.linear_fc1.{p}"}
      - {stored: "vision_model.decoder.layers.{layer}.mlp.linear_fc2.{p}", parts: "visual.blocks.{layer}.mlp.linear_fc2.{p}"}
      - stored: "vision_model.decoder.deepstack_merger_list.{layer}.patch_norm.{p}"
        parts: "visual.deepstack_merger_list.{layer}.norm.{p}"
      - stored: "vision_model.decoder.deepstack_merger_list.{layer}.linear_fc1.{p}"
        parts: "visual.deepstack_merger_list.{layer}.linear_fc1.{p}"
      - stored: "vision_model.decoder.deepstack_merger_list.{layer}.linear_fc2.{p}"
        parts: "visual.deepstack_merger_list.{layer}.linear_fc2.{p}"
      - {stored: "vision_model.merger.patch_norm.{p}", parts: "visual.merger.norm.{p}"}
      - {stored: "vision_model.merger.linear_fc1.{p}", parts: "visual.merger.linear_fc1.{p}"}
      - {stored: "vision_model.merger.linear_fc2.{p}", parts: "visual.merger.linear_fc2.{p}"}

      # Its Gemma 3 holds transformers' own SigLIP, and the language model likewise under `language_model.`.
      - {stored: "vision_tower.embeddings.patch_embedding.{p}"}
      - {stored: "vision_tower.embeddings.position_embedding.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.layer_norm1.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.self_attn.k_proj.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.self_attn.v_proj.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.self_attn.q_proj.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.self_attn.out_proj.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.layer_norm2.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.mlp.fc1.{p}"}
      - {stored: "vision_tower.encoder.layers.{layer}.mlp.fc2.{p}"}
      - {stored: "vision_tower.post_layernorm.{p}"}
      - {stored: multi_modal_projector.mm_soft_embed_norm.weight, parts: multi_modal_projector.mm_soft_emb_norm.weight}
      - {stored: multi_modal_projector.proj.weight, parts: multi_modal_projector.mm_input_projection_weight, transpose: true}

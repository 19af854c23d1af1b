# Megatron's torch_dist keys, with the layer's number in place of the layer axis. docs/families.md explains the fields.
namings:
  megatron:
    rules:
      - {stored: embedding.word_embeddings.weight, parts: model.embed_tokens.weight}
      - {stored: embedding.position_embeddings.weight, parts: model.embed_positions.weight}
      - stored: "decoder.layers.{layer}.self_attention.linear_qkv.layer_norm_{p}"
        parts: "model.layers.{layer}.input_layernorm.{p}"
      - stored: "decoder.layers.{layer}.self_attention.linear_proj.{p}"
        parts: "model.layers.{layer}.self_attn.o_proj.{p}"
      - stored: "decoder.layers.{layer}.self_attention.linear_qkv.{p}"
        parts:
          - "model.layers.{layer}.self_attn.q_proj.{p}"
          - "model.layers.{layer}.self_attn.k_proj.{p}"
          - "model.layers.{layer}.self_attn.v_proj.{p}"
        join: grouped
      - stored: "decoder.layers.{layer}.self_attention.q_layernorm.{p}"
        parts: "model.layers.{layer}.self_attn.q_norm.{p}"
      - stored: "decoder.layers.{layer}.self_attention.k_layernorm.{p}"
        parts: "model.layers.{layer}.self_attn.k_norm.{p}"
      - stored: "decoder.layers.{layer}.mlp.linear_fc1.layer_norm_{p}"
        parts: "model.layers.{layer}.post_attention_layernorm.{p}"
      # The same norm in one of Transformer Engine's MoE layers.
      - stored: "decoder.layers.{layer}.pre_mlp_layernorm.{p}"
        parts: "model.layers.{layer}.post_attention_layernorm.{p}"

      - stored: "decoder.layers.{layer}.mlp.linear_fc1.{p}"
        parts: ["model.layers.{layer}.mlp.gate_proj.{p}", "model.layers.{layer}.mlp.up_proj.{p}"]
        when: gated
      - {stored: "decoder.layers.{layer}.mlp.linear_fc1.{p}", parts: "model.layers.{layer}.mlp.up_proj.{p}", when: ungated}
      - {stored: "decoder.layers.{layer}.mlp.linear_fc2.{p}", parts: "model.layers.{layer}.mlp.down_proj.{p}"}

      - {stored: "decoder.layers.{layer}.mlp.router.weight", parts: "model.layers.{layer}.mlp.gate.weight"}
      - stored: "decoder.layers.{layer}.mlp.experts.experts.linear_fc1.weight"
        parts:
          - "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight"
          - "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
        when: gated
      - stored: "decoder.layers.{layer}.mlp.experts.experts.linear_fc2.weight"
        parts: "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"
      - stored: "decoder.layers.{layer}.mlp.shared_experts.gate_weight"
        parts: "model.layers.{layer}.mlp.shared_expert_gate.weight"
      - stored: "decoder.layers.{layer}.mlp.shared_experts.linear_fc1.weight"
        parts:
          - "model.layers.{layer}.mlp.shared_expert.gate_proj.weight"
          - "model.layers.{layer}.mlp.shared_expert.up_proj.weight"
        when: gated
      - stored: "decoder.layers.{layer}.mlp.shared_experts.linear_fc2.weight"
        parts: "model.layers.{layer}.mlp.shared_expert.down_proj.weight"

      - {stored: "decoder.final_layernorm.{p}", parts: "model.norm.{p}"}
      - {stored: output_layer.weight, parts: lm_head.weight}

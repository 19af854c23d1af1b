# nanotron's Llama and Qwen2. Their order and their TP cuts are in formats/nanotron/layout/architecture.py.
namings:
  nanotron:
    only: [qkv_bias, experts, shared_expert, shared_gate, dense_layers, norm_topk, sliding_window, no_rope]
    rules:
      - {stored: model.token_position_embeddings.pp_block.token_embedding.weight, parts: model.embed_tokens.weight}
      - stored: "model.decoder.{layer}.pp_block.input_layernorm.weight"
        parts: "model.layers.{layer}.input_layernorm.weight"
      - stored: "model.decoder.{layer}.pp_block.attn.qkv_proj.{p}"
        parts:
          - "model.layers.{layer}.self_attn.q_proj.{p}"
          - "model.layers.{layer}.self_attn.k_proj.{p}"
          - "model.layers.{layer}.self_attn.v_proj.{p}"
      - stored: "model.decoder.{layer}.pp_block.attn.o_proj.weight"
        parts: "model.layers.{layer}.self_attn.o_proj.weight"
      - stored: "model.decoder.{layer}.pp_block.post_attention_layernorm.weight"
        parts: "model.layers.{layer}.post_attention_layernorm.weight"
      - stored: "model.decoder.{layer}.pp_block.mlp.gate_up_proj.weight"
        parts: ["model.layers.{layer}.mlp.gate_proj.weight", "model.layers.{layer}.mlp.up_proj.weight"]
      - stored: "model.decoder.{layer}.pp_block.mlp.down_proj.weight"
        parts: "model.layers.{layer}.mlp.down_proj.weight"
      - stored: "model.decoder.{layer}.pp_block.mlp.router.weight"
        parts: "model.layers.{layer}.mlp.gate.weight"
      - stored: "model.decoder.{layer}.pp_block.mlp.shared_expert.gate_up_proj.weight"
        parts:
          - "model.layers.{layer}.mlp.shared_expert.gate_proj.weight"
          - "model.layers.{layer}.mlp.shared_expert.up_proj.weight"
      - stored: "model.decoder.{layer}.pp_block.mlp.shared_expert.down_proj.weight"
        parts: "model.layers.{layer}.mlp.shared_expert.down_proj.weight"
      - stored: "model.decoder.{layer}.pp_block.mlp.shared_expert_gate.weight"
        parts: "model.layers.{layer}.mlp.shared_expert_gate.weight"
      - stored: "model.decoder.{layer}.pp_block.mlp.experts.merged_gate_up_proj"
        parts:
          - "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight"
          - "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
        transpose: true
      - stored: "model.decoder.{layer}.pp_block.mlp.experts.merged_down_proj"
        parts: "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"
        transpose: true
      - {stored: model.final_layer_norm.pp_block.weight, parts: model.norm.weight}
      - {stored: model.lm_head.pp_block.weight, parts: lm_head.weight}

# docs/families.md explains these fields. Rules stand in module order; a list within a list is spliced in.
shared:
  - &embedding
    - {stored: model.embed_tokens.weight, tp: 0}
  - &attention
    - {stored: "model.layers.{layer}.self_attn.q_proj.{p}", tp: 0}
    - {stored: "model.layers.{layer}.self_attn.k_proj.{p}", tp: 0}
    - {stored: "model.layers.{layer}.self_attn.v_proj.{p}", tp: 0}
    - {stored: "model.layers.{layer}.self_attn.o_proj.{p}", tp: 1}
    - {stored: "model.layers.{layer}.self_attn.q_norm.weight"}
    - {stored: "model.layers.{layer}.self_attn.k_norm.weight"}
  - &mlp
    - {stored: "model.layers.{layer}.mlp.gate_proj.{p}", tp: 0}
    - {stored: "model.layers.{layer}.mlp.up_proj.{p}", tp: 0}
    - {stored: "model.layers.{layer}.mlp.down_proj.{p}", tp: 1}
  - &shared_expert
    - {stored: "model.layers.{layer}.mlp.shared_expert.gate_proj.weight", tp: 0}
    - {stored: "model.layers.{layer}.mlp.shared_expert.up_proj.weight", tp: 0}
    - {stored: "model.layers.{layer}.mlp.shared_expert.down_proj.weight", tp: 1}
    - {stored: "model.layers.{layer}.mlp.shared_expert_gate.weight"}
  - &router
    - {stored: "model.layers.{layer}.mlp.gate.weight"}
  - &fused_experts
    - stored: "model.layers.{layer}.mlp.experts.gate_up_proj"
      parts:
        - "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight"
        - "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
    - stored: "model.layers.{layer}.mlp.experts.down_proj"
      parts: "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"
  - &norms_and_head
    - {stored: "model.layers.{layer}.input_layernorm.weight"}
    - {stored: "model.layers.{layer}.post_attention_layernorm.weight"}
    - {stored: model.norm.weight}
    - {stored: lm_head.weight, tp: 0}
  - &rotary_buffers ["model.rotary_emb.inv_freq", "model.layers.{layer}.self_attn.rotary_emb.inv_freq"]
  - &titan_norms
    - {stored: "layers.{layer}.attention_norm.weight", parts: "model.layers.{layer}.input_layernorm.weight"}
    - {stored: "layers.{layer}.ffn_norm.weight", parts: "model.layers.{layer}.post_attention_layernorm.weight"}
    - {stored: norm.weight, parts: model.norm.weight}

namings:
  # As transformers saves a model, and as version 4 holds one in memory.
  hf:
    rebuilt: *rotary_buffers
    rules:
      - [*embedding, *attention, *mlp, *router]
      - {stored: "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight", tp: 0}
      - {stored: "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight", tp: 0}
      - {stored: "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight", tp: 1}
      - [*shared_expert, *norms_and_head]

  # As transformers 5 holds a model in memory. The router comes first, except in Qwen3-MoE.
  hf-fused:
    rebuilt: *rotary_buffers
    rules: [*embedding, *attention, *mlp, *router, *fused_experts, *shared_expert, *norms_and_head]
  hf-fused-qwen3:
    rebuilt: *rotary_buffers
    rules: [*embedding, *attention, *mlp, *fused_experts, *router, *norms_and_head]

  hf-mixtral:
    rebuilt: *rotary_buffers
    rules:
      - [*embedding, *attention]
      - {stored: "model.layers.{layer}.block_sparse_moe.gate.weight", parts: "model.layers.{layer}.mlp.gate.weight"}
      - stored: "model.layers.{layer}.block_sparse_moe.experts.{expert}.w1.weight"
        parts: "model.layers.{layer}.mlp.experts.{expert}.gate_proj.weight"
        tp: 0
      - stored: "model.layers.{layer}.block_sparse_moe.experts.{expert}.w2.weight"
        parts: "model.layers.{layer}.mlp.experts.{expert}.down_proj.weight"
        tp: 1
      - stored: "model.layers.{layer}.block_sparse_moe.experts.{expert}.w3.weight"
        parts: "model.layers.{layer}.mlp.experts.{expert}.up_proj.weight"
        tp: 0
      - *norms_and_head

  hf-gpt2:
    root: transformer.
    rebuilt: ["transformer.h.{layer}.attn.bias", "transformer.h.{layer}.attn.masked_bias"]
    rules:
      - {stored: transformer.wte.weight, parts: model.embed_tokens.weight}
      - {stored: transformer.wpe.weight, parts: model.embed_positions.weight}
      - {stored: "transformer.h.{layer}.ln_1.{p}", parts: "model.layers.{layer}.input_layernorm.{p}"}
      - stored: "transformer.h.{layer}.attn.c_attn.{p}"
        parts: &qkv
          - "model.layers.{layer}.self_attn.q_proj.{p}"
          - "model.layers.{layer}.self_attn.k_proj.{p}"
          - "model.layers.{layer}.self_attn.v_proj.{p}"
        transpose: true
      - {stored: "transformer.h.{layer}.attn.c_proj.{p}", parts: "model.layers.{layer}.self_attn.o_proj.{p}", transpose: true}
      - {stored: "transformer.h.{layer}.ln_2.{p}", parts: "model.layers.{layer}.post_attention_layernorm.{p}"}
      - {stored: "transformer.h.{layer}.mlp.c_fc.{p}", parts: "model.layers.{layer}.mlp.up_proj.{p}", transpose: true}
      - {stored: "transformer.h.{layer}.mlp.c_proj.{p}", parts: "model.layers.{layer}.mlp.down_proj.{p}", transpose: true}
      - {stored: "transformer.ln_f.{p}", parts: "model.norm.{p}"}
      - {stored: lm_head.weight}

  torchtitan-0.2:
    interleaved_rope: true
    rebuilt: [freqs_cis]
    rules:
      - {stored: tok_embeddings.weight, parts: model.embed_tokens.weight, tp: 0}
      - {stored: "layers.{layer}.attention.wq.weight", parts: "model.layers.{layer}.self_attn.q_proj.weight", tp: 0}
      - {stored: "layers.{layer}.attention.wk.weight", parts: "model.layers.{layer}.self_attn.k_proj.weight", tp: 0}
      - {stored: "layers.{layer}.attention.wv.weight", parts: "model.layers.{layer}.self_attn.v_proj.weight", tp: 0}
      - {stored: "layers.{layer}.attention.wo.weight", parts: "model.layers.{layer}.self_attn.o_proj.weight", tp: 1}
      - {stored: "layers.{layer}.feed_forward.w1.weight", parts: "model.layers.{layer}.mlp.gate_proj.weight", tp: 0}
      - {stored: "layers.{layer}.feed_forward.w2.weight", parts: "model.layers.{layer}.mlp.down_proj.weight", tp: 1}
      - {stored: "layers.{layer}.feed_forward.w3.weight", parts: "model.layers.{layer}.mlp.up_proj.weight", tp: 0}
      - *titan_norms
      - {stored: output.weight, parts: lm_head.weight, tp: 0}

  torchtitan-0.4:
    interleaved_rope: true
    rules:
      - {stored: tok_embeddings.weight, parts: model.embed_tokens.weight, tp: 0}
      - {stored: "layers.{layer}.attention.qkv_linear.wqkv.{p}", parts: *qkv, join: grouped, tp: 0}
      - {stored: "layers.{layer}.attention.wo.weight", parts: "model.layers.{layer}.self_attn.o_proj.weight", tp: 1}
      - stored: "layers.{layer}.feed_forward.w13.weight"
        parts: ["model.layers.{layer}.mlp.gate_proj.weight", "model.layers.{layer}.mlp.up_proj.weight"]
        join: stacked
        tp: 1
        fsdp: 1
      - {stored: "layers.{layer}.feed_forward.w2.weight", parts: "model.layers.{layer}.mlp.down_proj.weight", tp: 1}
      - *titan_norms
      - {stored: lm_head.weight, tp: 0}

# Keyed by `model_type`. A model with no config of its own gets the first family that can express it.
families:
  llama:
    class: LlamaForCausalLM
    switches: {attention_bias: [qkv_bias, o_bias], mlp_bias: [mlp_bias]}
  mistral:
    class: MistralForCausalLM
    may_have: [sliding_window]
    defaults: {sliding_window: 4096, num_key_value_heads: 8}
  qwen2:
    class: Qwen2ForCausalLM
    has: [qkv_bias]
  qwen3:
    class: Qwen3ForCausalLM
    has: [qk_norm]
    switches: {attention_bias: [qkv_bias, o_bias]}
    defaults: {head_dim: 128}
  smollm3:
    class: SmolLM3ForCausalLM
    may_have: [no_rope]
    switches: {attention_bias: [qkv_bias, o_bias], mlp_bias: [mlp_bias]}
    defaults: {no_rope_layer_interval: 4, rope_theta: 2000000.0, num_key_value_heads: 4, tie_word_embeddings: true}
  gpt2:
    class: GPT2LMHeadModel
    saved: hf-gpt2
    has: [qkv_bias, o_bias, mlp_bias, norm_bias, positions, ungated]
    keys:
      hidden_size: n_embd
      num_hidden_layers: n_layer
      num_attention_heads: n_head
      intermediate_size: n_inner
      max_position_embeddings: n_positions
      rms_norm_eps: layer_norm_epsilon
      hidden_act: activation_function
      num_key_value_heads: null
      head_dim: null
    defaults: {rms_norm_eps: 1.0e-05, hidden_act: gelu_new, max_position_embeddings: 1024, tie_word_embeddings: true}
    fixed: {scale_attn_weights: true, scale_attn_by_inverse_layer_idx: false}
  mixtral:
    class: MixtralForCausalLM
    saved: hf-mixtral
    in_memory: hf-fused
    has: [experts, norm_topk]
    may_have: [sliding_window]
    keys: {num_experts: num_local_experts, moe_intermediate_size: intermediate_size, norm_topk_prob: null}
    defaults: {norm_topk_prob: true, rope_theta: 1000000.0, rms_norm_eps: 1.0e-05, num_key_value_heads: 8, num_experts_per_tok: 2}
  qwen2_moe:
    class: Qwen2MoeForCausalLM
    in_memory: hf-fused
    has: [experts, shared_expert, shared_gate]
    may_have: [norm_topk, dense_layers]
    switches: {qkv_bias: [qkv_bias]}
    defaults: {num_experts_per_tok: 4}
  qwen3_moe:
    class: Qwen3MoeForCausalLM
    in_memory: hf-fused-qwen3
    has: [experts, qk_norm]
    may_have: [norm_topk, dense_layers]
    switches: {attention_bias: [qkv_bias, o_bias]}
    defaults: {num_experts_per_tok: 8}

# torchtitan's models, and their names in Hugging Face's files. Its Llama is a naming in families.yaml.
#
# A block maps torchtitan's names to Hugging Face's. In a name:
#   ~        starts a name within a layer, and ^ is the language model's prefix in Hugging Face
#   (a|b)    gives one rule for each choice, and pairs the choices of the two sides in order
#   [a,b]    gives the parts that are one tensor on the other side
#   {p}      is weight or bias, and {expert} says that torchtitan stacks the experts on a first axis
# `Rule` in mapping/torchtitan/rule.py explains the further fields. Sizes are keys of the model's config.
blocks:
  embedding:
    tok_embeddings.weight: ^embed_tokens.weight
  wrapped_embedding:
    tok_embeddings.embedding.weight: ^embed_tokens.weight
  head:
    norm.weight: ^norm.weight
    lm_head.weight: HEAD
  old_head:
    norm.weight: ^norm.weight
    output.weight: HEAD
  norms:
    ~(attention|ffn)_norm.weight: ~(input|post_attention)_layernorm.weight
  sandwich_norms:
    ~(attention|post_attention|ffn|post_ffn)_norm.weight: ~(input|post_attention|pre_feedforward|post_feedforward)_layernorm.weight

  fused_attention:
    ~attention.qkv_linear.wqkv.weight: &qkv
      hf: ~self_attn.[q,k,v]_proj.weight
      rows: [num_attention_heads * head_dim, num_key_value_heads * head_dim, num_key_value_heads * head_dim]
      groups: num_key_value_heads
    ~attention.wo.weight: ~self_attn.o_proj.weight
  fused_attention_biases:
    ~attention.qkv_linear.wqkv.bias: {<<: *qkv, hf: "~self_attn.[q,k,v]_proj.bias"}
    ~attention.wo.bias: ~self_attn.o_proj.bias
  interleaved_attention:
    ~attention.qkv_linear.wqkv.weight: {<<: *qkv, rotary: [num_attention_heads, num_key_value_heads]}
    ~attention.wo.weight: ~self_attn.o_proj.weight
  attention:
    ~attention.w(q|k|v|o).weight: ~self_attn.(q|k|v|o)_proj.weight
  attention_biases:
    ~attention.w(q|k|v|o).bias: ~self_attn.(q|k|v|o)_proj.bias
  qk_norm:
    ~attention.(q|k)_norm.weight: ~self_attn.(q|k)_norm.weight
  sinks:
    ~attention.sinks: ~self_attn.sinks
  latent_attention:
    ~attention.(wq|wq_a|q_norm|wq_b).weight: ~self_attn.(q_proj|q_a_proj|q_a_layernorm|q_b_proj).weight
    ~attention.(wkv_a|kv_norm|wo).weight: ~self_attn.(kv_a_proj_with_mqa|kv_a_layernorm|o_proj).weight
  latent_expansion:
    ~attention.inner_attention.wkv_b.weight: ~self_attn.kv_b_proj.weight
  old_latent_expansion:
    ~attention.wkv_b.weight: ~self_attn.kv_b_proj.weight
  delta_net:
    ~attention.in_proj_[q,k,v].weight: &delta_qkv
      hf: ~linear_attn.in_proj_qkv.weight
      rows:
        - linear_num_key_heads * linear_key_head_dim
        - linear_num_key_heads * linear_key_head_dim
        - linear_num_value_heads * linear_value_head_dim
    ~attention.conv_[q,k,v].weight: {<<: *delta_qkv, hf: ~linear_attn.conv1d.weight}
    ~attention.(in_proj_z|in_proj_a|in_proj_b|norm|out_proj).weight: ~linear_attn.(in_proj_z|in_proj_a|in_proj_b|norm|out_proj).weight
    ~attention.(A_log|dt_bias): ~linear_attn.(A_log|dt_bias)

  mlp:
    ~feed_forward.w13.weight: {hf: "~mlp.[gate,up]_proj.weight", axes: &halves 2 f h -> (2 f) h}
    ~feed_forward.w2.weight: ~mlp.down_proj.weight
  old_mlp:
    ~feed_forward.w(1|2|3).weight: ~mlp.(gate|down|up)_proj.weight
  experts:
    ~feed_forward.router.gate.weight: ~mlp.gate.weight
    ~feed_forward.routed_experts.w13.weight:
      hf: ~mlp.experts.{expert}.[gate,up]_proj.weight
      axes: &stacked_halves e 2 f h -> e (2 f) h
    ~feed_forward.routed_experts.w2.weight: ~mlp.experts.{expert}.down_proj.weight
  stacked_experts:
    ~feed_forward.router.gate.weight: ~mlp.gate.weight
    ~feed_forward.routed_experts.w13.weight: {hf: ~mlp.experts.gate_up_proj, axes: *stacked_halves}
    ~feed_forward.routed_experts.w2.weight: ~mlp.experts.down_proj
  old_experts:
    ~moe.router.gate.weight: ~mlp.gate.weight
    ~moe.experts.w(1|2|3): ~mlp.experts.{expert}.(gate|down|up)_proj.weight
  router_bias:
    ~feed_forward.expert_bias_E: ~mlp.gate.e_score_correction_bias
  shared_experts:
    ~feed_forward.shared_experts.w13.weight: {hf: "~mlp.shared_experts.[gate,up]_proj.weight", axes: *halves}
    ~feed_forward.shared_experts.w2.weight: ~mlp.shared_experts.down_proj.weight
  old_shared_experts:
    ~moe.expert_bias: ~mlp.gate.e_score_correction_bias
    ~moe.shared_experts.w(1|2|3).weight: ~mlp.shared_experts.(gate|down|up)_proj.weight
  gated_shared_expert:
    ~feed_forward.shared_experts.w13.weight: {hf: "~mlp.shared_expert.[gate,up]_proj.weight", axes: *halves}
    ~feed_forward.shared_experts.(w2|gate).weight: ~mlp.shared_expert(.down_proj|_gate).weight
  mtp:
    ~(enorm|hnorm|eh_proj|mtp_norm).weight: ~(enorm|hnorm|eh_proj|shared_head.norm).weight

  # transformers multiplies from the right here, and has the columns of gate and up in turn.
  gpt_oss_experts:
    ~feed_forward.router.gate.{p}: ~mlp.router.{p}
    ~feed_forward.routed_experts.w13.weight: {hf: ~mlp.experts.gate_up_proj, axes: e 2 f h -> e h (f 2)}
    ~feed_forward.routed_experts.w13.bias: {hf: ~mlp.experts.gate_up_proj_bias, axes: e 2 f -> e (f 2)}
    ~feed_forward.routed_experts.w2.weight: {hf: ~mlp.experts.down_proj, axes: &transposed e a b -> e b a}
    ~feed_forward.routed_experts.w2.bias: ~mlp.experts.down_proj_bias
  old_gpt_oss_experts:
    ~moe.router.gate.{p}: ~mlp.router.{p}
    ~moe.experts.mlp(1|2)_weight: {hf: ~mlp.experts.(gate_up|down)_proj, axes: *transposed}
    ~moe.experts.mlp(1|2)_bias: ~mlp.experts.(gate_up|down)_proj_bias
  llama4_feed_forward:
    ~feed_forward.w(1|2|3).weight: ~feed_forward.(gate|down|up)_proj.weight
    ~moe.router.gate.weight: ~feed_forward.router.weight
    ~moe.experts.w[1,3]: {hf: ~feed_forward.experts.gate_up_proj, axis: 1, axes: *transposed}
    ~moe.experts.w2: {hf: ~feed_forward.experts.down_proj, axes: *transposed}
    ~moe.shared_experts.w(1|2|3).weight: ~feed_forward.shared_expert.(gate|down|up)_proj.weight

  kimi_k3_attention:
    ~attention.(q_proj|output_gate|output_proj).weight:
      {hf: ~self_attn.(q_proj|g_proj|o_proj).weight, beside: ~self_attn.A_log}
    ~attention.(k_proj|v_proj|q_conv|k_conv|v_conv).weight: ~self_attn.(k_proj|v_proj|q_conv1d|k_conv1d|v_conv1d).weight
    ~attention.(forget_a|forget_b|beta|output_norm).weight: ~self_attn.(f_a_proj|f_b_proj|b_proj|o_norm).weight
    ~attention.A_log: ~self_attn.A_log
    ~attention.dt_bias: {hf: ~self_attn.dt_bias, axes: h d -> (h d), where: {h: linear_attn_config.num_heads}}
    ~attention.gate.weight: ~self_attn.g_proj.weight
  kimi_k3_residuals:
    ~attention_res_(norm|proj).weight: ~self_attention_res_(norm|proj).weight
    ~ffn_res_(norm|proj).weight: ~mlp_res_(norm|proj).weight
    output_res_(norm|proj).weight: ^output_attn_res_(norm|proj).weight
  kimi_k3_experts:
    ~feed_forward.(router.gate.weight|expert_bias_E): ~block_sparse_moe.gate.(weight|e_score_correction_bias)
    ~feed_forward.routed_experts.w13.weight: {hf: "~block_sparse_moe.experts.{expert}.w[1,3].weight", axes: *stacked_halves}
    ~feed_forward.routed_experts.w2.weight: ~block_sparse_moe.experts.{expert}.w2.weight
    ~feed_forward.routed_(down|up|norm).weight: ~block_sparse_moe.routed_expert_(down_proj|up_proj|norm).weight
    ~feed_forward.shared_experts.w13.weight: {hf: "~block_sparse_moe.shared_experts.[gate,up]_proj.weight", axes: *halves}
    ~feed_forward.shared_experts.w2.weight: ~block_sparse_moe.shared_experts.down_proj.weight

  deepseek_v4:
    (tok_embeddings|norm|lm_head).weight: (embed|norm|head).weight
    hc_head.hc_(base|fn|scale): hc_head_(base|fn|scale)
    ~(attention_norm|ffn_norm).weight: ~(attn_norm|ffn_norm).weight
    ~hc_attn_pre.hc_(base|fn|scale): ~hc_attn_(base|fn|scale)
    ~hc_ffn_pre.hc_(base|fn|scale): ~hc_ffn_(base|fn|scale)
    ~attention.attn_sink.weight: {hf: ~attn.attn_sink, axes: h 1 -> h}
    ~attention.(wq_a|q_norm|wq_b|wkv|kv_norm|wo_a|wo_b).weight: ~attn.(wq_a|q_norm|wq_b|wkv|kv_norm|wo_a|wo_b).weight
    ~attention.compressor.(ape|norm.weight|wgate.weight|wkv.weight):
      {hf: ~attn.compressor.(ape|norm.weight|wgate.weight|wkv.weight), beside: ~attn.indexer.wq_b.weight}
    ~attention.compressor_128.(ape|norm.weight|wgate.weight|wkv.weight): ~attn.compressor.(ape|norm.weight|wgate.weight|wkv.weight)
    ~attention.indexer.compressor.(ape|norm.weight|wgate.weight|wkv.weight): ~attn.indexer.compressor.(ape|norm.weight|wgate.weight|wkv.weight)
    ~attention.indexer.(wq_b|weights_proj).weight: ~attn.indexer.(wq_b|weights_proj).weight
    ~feed_forward.(router.gate.weight|router.tid2eid|expert_bias_E): ~ffn.gate.(weight|tid2eid|bias)
    ~feed_forward.routed_experts.w13.weight: {hf: "~ffn.experts.{expert}.w[1,3].weight", axes: *stacked_halves}
    ~feed_forward.routed_experts.w2.weight: ~ffn.experts.{expert}.w2.weight
    ~feed_forward.shared_experts.w13.weight: {hf: "~ffn.shared_experts.w[1,3].weight", axes: *halves}
    ~feed_forward.shared_experts.w2.weight: ~ffn.shared_experts.w2.weight
  deepseek_v4_mtp:
    ~(enorm|hnorm|e_proj|h_proj|mtp_norm).weight: ~(enorm|hnorm|e_proj|h_proj|norm).weight
    ~hc_head.hc_(base|fn|scale): ~hc_head_(base|fn|scale)

  muse_glimmer_gate:
    ~attention.o_gate.weight: ~self_attn.gate_proj.weight
  muse_spark:
    ~attention.output_gate.weight: ~self_attn.gate_proj.weight
    ~(attention|ffn)_residual.gate: ~post_(attention|feedforward)_residual_gate.gate
    ~feed_forward.(pooler|pre_expert_norm|unpooler).weight: ~mlp.(pre_expert_proj|pre_expert_norm|post_expert_proj).weight
    ~feed_forward.routed_experts.output_postprocess.weight: ~mlp.experts.post_expert_norm.weight

  qwen_tower:
    vision_encoder.patch_embed.weight:
      hf: model.visual.patch_embed.proj.weight
      axes: o (c t y x) -> o c t y x
      where: {t: vision_config.temporal_patch_size, y: vision_config.patch_size, x: vision_config.patch_size}
    vision_encoder.(patch_embed.bias|pos_embed): model.visual.(patch_embed.proj.bias|pos_embed.weight)
    vision_encoder.layers.{layer}.attn.w[q,k,v].{p}: model.visual.blocks.{layer}.attn.qkv.{p}
    vision_encoder.layers.{layer}.(norm1|norm2|attn.proj|mlp.linear_fc1|mlp.linear_fc2).{p}: model.visual.blocks.{layer}.(norm1|norm2|attn.proj|mlp.linear_fc1|mlp.linear_fc2).{p}
    vision_encoder.merger.(norm|linear_fc1|linear_fc2).{p}: model.visual.merger.(norm|linear_fc1|linear_fc2).{p}
  moon_tower:
    vision_encoder.patch_embed.weight:
      hf: vision_tower.patch_embed.proj.weight
      axes: o (c y x) -> o c y x
      where: {y: vision_config.patch_size, x: vision_config.patch_size}
    vision_encoder.(patch_embed.bias|pos_embed): vision_tower.patch_embed.(proj.bias|pos_emb.weight)
    vision_encoder.layers.{layer}.attn.w[q,k,v].{p}: vision_tower.encoder.blocks.{layer}.wqkv.{p}
    vision_encoder.layers.{layer}.(norm1|norm2|attn.proj|mlp.linear_fc1|mlp.linear_fc2).{p}: vision_tower.encoder.blocks.{layer}.(norm0|norm1|wo|mlp.fc0|mlp.fc1).{p}
    vision_encoder.final_norm.{p}: vision_tower.encoder.final_layernorm.{p}
  kimi_projector:
    vision_encoder.projector.(pre_norm|linear_1|linear_2|post_norm).{p}: mm_projector.(pre_norm|proj.0|proj.2|post_norm).{p}
  kimi_vl_projector:
    vision_encoder.projector.(pre_norm|linear_1|linear_2).{p}: multi_modal_projector.(pre_norm|linear_1|linear_2).{p}
  muse_tower:
    vision_encoder.(conv1_linear.weight|positional_embedding_vlm): model.vision_tower.patch_embedder.(patch_embedding|position_embedding_table).weight
    vision_encoder.ln_(pre|post).{p}: model.vision_tower.ln_(pre|post).{p}
    vision_encoder.layers.{layer}.attn.w(q|k).{p}:
      hf: model.vision_tower.layers.{layer}.attn.(q|k)_proj.{p}
      rotary: [vision_config.num_attention_heads]
    vision_encoder.layers.{layer}.(attn.wv|attn.proj|norm1|norm2|mlp.linear_fc1|mlp.linear_fc2).{p}: model.vision_tower.layers.{layer}.(attn.v_proj|attn.proj|norm1|norm2|mlp.fc1|mlp.fc2).{p}
    vision_(adapter.c_fc|adapter.c_proj|projection).weight: model.vision_(adapter.fc1|adapter.fc2|projection).weight
  muse_audio:
    audio_encoder.layers.{layer}.patchifier.(linear|norm).{p}: model.audio_tower.layers.{layer}.patch_embedder.(proj|norm).{p}
    audio_encoder.layers.{layer}.block1.(conv.conv|norm|linear1|linear2).{p}: model.audio_tower.layers.{layer}.conv_blocks.0.(conv|norm|mlp.fc1|mlp.fc2).{p}
    audio_encoder.layers.{layer}.block2.(conv.conv|norm|linear1|linear2).{p}: model.audio_tower.layers.{layer}.conv_blocks.1.(conv|norm|mlp.fc1|mlp.fc2).{p}
    audio_encoder.(norm|o_proj|dual_norm).{p}: model.audio_tower.(norm|proj|post_proj_norm).{p}

  flux:
    (img_in|txt_in|final_layer.linear).{p}: (x_embedder|context_embedder|proj_out).{p}
    time_in.(in|out)_layer.{p}: time_text_embed.timestep_embedder.linear_(1|2).{p}
    vector_in.(in|out)_layer.{p}: time_text_embed.text_embedder.linear_(1|2).{p}
    final_layer.adaLN_modulation.1.{p}: {hf: "norm_out.linear.{p}", swap: true}
    double_blocks.{layer}.(img|txt)_mod.lin.{p}: transformer_blocks.{layer}.(norm1|norm1_context).linear.{p}
    double_blocks.{layer}.img_attn.qkv.{p}: transformer_blocks.{layer}.attn.to_[q,k,v].{p}
    double_blocks.{layer}.txt_attn.qkv.{p}: transformer_blocks.{layer}.attn.add_[q,k,v]_proj.{p}
    double_blocks.{layer}.(img|txt)_attn.proj.{p}: transformer_blocks.{layer}.attn.(to_out.0|to_add_out).{p}
    double_blocks.{layer}.img_attn.norm.(query|key)_norm.weight: transformer_blocks.{layer}.attn.norm_(q|k).weight
    double_blocks.{layer}.txt_attn.norm.(query|key)_norm.weight: transformer_blocks.{layer}.attn.norm_added_(q|k).weight
    double_blocks.{layer}.img_mlp.(0|2).{p}: transformer_blocks.{layer}.ff.net.(0.proj|2).{p}
    double_blocks.{layer}.txt_mlp.(0|2).{p}: transformer_blocks.{layer}.ff_context.net.(0.proj|2).{p}
    single_blocks.{layer}.linear1.{p}:
      hf: single_transformer_blocks.{layer}.[attn.to_q,attn.to_k,attn.to_v,proj_mlp].{p}
      rows: [&width num_attention_heads * attention_head_dim, *width, *width, 4 * num_attention_heads * attention_head_dim]
    single_blocks.{layer}.(modulation.lin|linear2).{p}: single_transformer_blocks.{layer}.(norm.linear|proj_out).{p}
    single_blocks.{layer}.norm.(query|key)_norm.weight: single_transformer_blocks.{layer}.attn.norm_(q|k).weight

# The models of each release, by the `model_type` of transformers or the class of diffusers.
#   model     torchtitan's name for it
#   blocks    where two have a rule for the same tensor, the first applies
#   text      the language model's prefix, and `head` the head's name
#   mtp       the prefix of the layers for multi-token prediction, unless they are numbered on from the model's own
#   copies    tensors that the files repeat in each such layer
#   unused    tensors that the files have and no computation reads: each has the shape of another, and one value
#   balance   the ends of the names of a router's load-balancing bias, which the files lack, and of its weight;
#             `is_balanced` says whether a job has that bias by default
#   lacks     prefixes of tensors that torchtitan's model has no place for, and the config key that calls for them
#   fixed     config keys of which it can express only one value; a list is a pattern that repeats over the layers
releases:
  "0.4":
    qwen3:
      model: qwen3
      blocks: [embedding, fused_attention, qk_norm, mlp, norms, head]
      fixed: &qwen3 {hidden_act: silu, use_sliding_window: false}
    qwen3_moe: {model: qwen3, blocks: [embedding, fused_attention, qk_norm, mlp, experts, norms, head], fixed: *qwen3}
    deepseek_v3: &deepseek
      model: deepseek_v3
      blocks: [embedding, latent_attention, latent_expansion, mlp, experts, router_bias, shared_experts, norms, mtp, head]
      copies: {~embed_tokens.weight: ^embed_tokens.weight, ~shared_head.head.weight: HEAD}
      fixed: &interleaved {rope_interleave: true, hidden_act: silu}
    deepseek_v2: {<<: *deepseek, balance: &balance [.expert_bias_E, .router.gate.weight]}
    kimi_k2: {<<: *deepseek, model: kimi_k2_7}
    gpt_oss:
      model: gpt_oss
      blocks: [embedding, fused_attention, fused_attention_biases, sinks, gpt_oss_experts, norms, head]
      balance: *balance
      is_balanced: false
    qwen3_5_text: &qwen3_5_text
      model: qwen3_5
      blocks: [embedding, attention, qk_norm, delta_net, mlp, stacked_experts, experts, gated_shared_expert, norms, head]
      lacks: {mtp.: mtp_num_hidden_layers}
      fixed: &silu {hidden_act: silu}
    qwen3_5_moe_text: *qwen3_5_text
    qwen3_5: &qwen3_5
      <<: *qwen3_5_text
      text: model.language_model.
      blocks:
        [embedding, attention, qk_norm, delta_net, mlp, stacked_experts, experts, gated_shared_expert, norms, head, qwen_tower]
    qwen3_5_moe: *qwen3_5
    kimi_k25: &kimi
      model: kimi_k2_7
      text: language_model.model.
      head: language_model.lm_head.weight
      blocks:
        [embedding, latent_attention, latent_expansion, mlp, experts, router_bias, shared_experts, norms, head, moon_tower,
         kimi_projector]
      fixed: *interleaved
    kimi_vl:
      <<: *kimi
      blocks:
        [embedding, latent_attention, latent_expansion, mlp, experts, router_bias, shared_experts, norms, head, moon_tower,
         kimi_vl_projector]
    kimi_k3:
      model: kimi_k3
      text: language_model.model.
      head: language_model.lm_head.weight
      blocks:
        [embedding, kimi_k3_attention, latent_attention, latent_expansion, mlp, kimi_k3_experts, kimi_k3_residuals, norms,
         head, moon_tower, kimi_projector]
      unused:
        ^layers.0.self_attention_res_norm.weight: [^layers.0.mlp_res_norm.weight, 1]
        ^layers.0.self_attention_res_proj.weight: [^layers.0.mlp_res_proj.weight, 0]
    deepseek_v4: {model: deepseek_v4, text: "", head: head.weight, mtp: mtp., blocks: [deepseek_v4, deepseek_v4_mtp]}
    muse_glimmer:
      model: muse_glimmer
      text: model.language_model.
      blocks: [wrapped_embedding, interleaved_attention, muse_glimmer_gate, mlp, sandwich_norms, head, muse_tower]
    muse_spark:
      model: muse_spark
      text: model.language_model.
      blocks:
        [wrapped_embedding, interleaved_attention, mlp, stacked_experts, router_bias, muse_spark, sandwich_norms, head,
         muse_tower, muse_audio]
    FluxTransformer2DModel: &flux
      {model: flux, blocks: [flux], lacks: {time_text_embed.guidance_embedder.: guidance_embeds}}

  "0.2":
    qwen3: {model: qwen3, blocks: [embedding, attention, qk_norm, old_mlp, norms, old_head], fixed: *qwen3}
    qwen3_moe:
      model: qwen3
      blocks: [embedding, attention, qk_norm, old_mlp, old_experts, norms, old_head]
      balance: &old_balance [.expert_bias, .router.gate.weight]
      fixed: *qwen3
    deepseek_v3: &old_deepseek
      model: deepseek_v3
      blocks: [embedding, latent_attention, old_latent_expansion, old_mlp, old_experts, old_shared_experts, norms, old_head]
      fixed: *interleaved
    deepseek_v2: {<<: *old_deepseek, balance: *old_balance}
    gpt_oss:
      model: gpt_oss
      blocks: [embedding, attention, attention_biases, sinks, old_gpt_oss_experts, norms, old_head]
      balance: *old_balance
      fixed: {swiglu_alpha: 1.702, layer_types: [sliding_attention, full_attention]}
    llama4_text: &llama4
      model: llama4
      blocks: [embedding, attention, llama4_feed_forward, norms, old_head]
      balance: *old_balance
      fixed: *silu
    llama4:
      <<: *llama4
      text: language_model.model.
      head: language_model.lm_head.weight
      lacks: {vision_model.: vision_config, multi_modal_projector.: vision_config}
    FluxTransformer2DModel: *flux

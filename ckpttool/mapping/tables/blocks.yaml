# The blocks that models are made of, under their neutral names. docs/families.md explains the fields.
# `~` stands for a layer's prefix. Blocks and tensors are in transformers' usual module order.

# ---- Outside the layers.

vision_tower:
  words: a vision tower
  settings: {
    vision_config.depth: 27, vision_config.hidden_size: 1152, vision_config.intermediate_size: 4304,
    vision_config.num_heads: 16, vision_config.in_channels: 3, vision_config.patch_size: 16,
    vision_config.temporal_patch_size: 2, vision_config.spatial_merge_size: 2, vision_config.out_hidden_size: 3584,
    vision_config.num_position_embeddings: 2304, vision_config.hidden_act: gelu_pytorch_tanh, mrope_section: null,
    image_token_id: null, video_token_id: null, vision_start_token_id: null, vision_end_token_id: null,
  }
  count: vision_config.depth
  biased: (?<!pos_embed)\.weight
  tensors:
    visual.patch_embed.proj.weight: [
      &width vision_config.hidden_size, vision_config.in_channels, vision_config.temporal_patch_size,
      vision_config.patch_size, vision_config.patch_size,
    ]
    visual.pos_embed.weight: [vision_config.num_position_embeddings, *width]
    visual.blocks.{layer}.norm1.weight: [*width]
    visual.blocks.{layer}.norm2.weight: [*width]
    visual.blocks.{layer}.attn.query.weight: [*width, *width]
    visual.blocks.{layer}.attn.key.weight: [*width, *width]
    visual.blocks.{layer}.attn.value.weight: [*width, *width]
    visual.blocks.{layer}.attn.proj.weight: [*width, *width]
    visual.blocks.{layer}.mlp.linear_fc1.weight: [vision_config.intermediate_size, *width]
    visual.blocks.{layer}.mlp.linear_fc2.weight: [*width, vision_config.intermediate_size]
    visual.merger.norm.weight: [*width]
    visual.merger.linear_fc1.weight:
      [&merged vision_config.hidden_size * vision_config.spatial_merge_size * vision_config.spatial_merge_size, *merged]
    visual.merger.linear_fc2.weight: [vision_config.out_hidden_size, *merged]
deepstack:
  words: visual features that are added to several layers
  settings: {vision_config.deepstack_visual_indexes: [8, 16, 24]}
  count: vision_config.deepstack_visual_indexes
  biased: \.weight
  tensors:
    visual.deepstack_merger_list.{layer}.norm.weight: [*merged]
    visual.deepstack_merger_list.{layer}.linear_fc1.weight: [*merged, *merged]
    visual.deepstack_merger_list.{layer}.linear_fc2.weight: [vision_config.out_hidden_size, *merged]
siglip_tower:
  words: a SigLIP tower
  settings: {
    vision_config.num_hidden_layers: 12, vision_config.hidden_size: 1152, vision_config.intermediate_size: 4304,
    vision_config.num_attention_heads: 12, vision_config.num_channels: 3, vision_config.patch_size: 16,
    vision_config.image_size: 224, vision_config.layer_norm_eps: 1.0e-06, vision_config.hidden_act: gelu_pytorch_tanh,
    vision_config.vision_use_head: false, mm_tokens_per_image: 256, image_token_index: 262144, boi_token_index: 255999,
    eoi_token_index: 256000,
  }
  count: vision_config.num_hidden_layers
  biased: ^vision_tower(?!.*position_embedding)
  tensors:
    vision_tower.embeddings.patch_embedding.weight:
      [*width, vision_config.num_channels, vision_config.patch_size, vision_config.patch_size]
    vision_tower.embeddings.position_embedding.weight: [patches, *width]
    vision_tower.encoder.layers.{layer}.layer_norm1.weight: [*width]
    vision_tower.encoder.layers.{layer}.self_attn.k_proj.weight: [*width, *width]
    vision_tower.encoder.layers.{layer}.self_attn.v_proj.weight: [*width, *width]
    vision_tower.encoder.layers.{layer}.self_attn.q_proj.weight: [*width, *width]
    vision_tower.encoder.layers.{layer}.self_attn.out_proj.weight: [*width, *width]
    vision_tower.encoder.layers.{layer}.layer_norm2.weight: [*width]
    vision_tower.encoder.layers.{layer}.mlp.fc1.weight: [vision_config.intermediate_size, *width]
    vision_tower.encoder.layers.{layer}.mlp.fc2.weight: [*width, vision_config.intermediate_size]
    vision_tower.post_layernorm.weight: [*width]
    multi_modal_projector.mm_input_projection_weight: [*width, hidden_size]
    multi_modal_projector.mm_soft_emb_norm.weight: [*width]
embedding:
  usual: true
  tensors: {model.embed_tokens.weight: [rows, hidden_size]}
positions:
  words: learned positions
  tensors: {model.embed_positions.weight: [positions, hidden_size]}

# ---- What mixes the tokens of a layer.

sinks:
  words: attention sinks
  with: attention
  tensors: {~self_attn.sinks: [heads]}
attention:
  usual: true
  place: mixer
  tensors:
    ~self_attn.q_proj.weight: [heads * head_dim, hidden_size]
    ~self_attn.k_proj.weight: [kv_heads * head_dim, hidden_size]
    ~self_attn.v_proj.weight: [kv_heads * head_dim, hidden_size]
    ~self_attn.o_proj.weight: [hidden_size, heads * head_dim]
output_gate:
  words: a gate on the attention's output
  with: attention
  tensors: {~self_attn.output_gate.weight: [heads * head_dim, hidden_size]}
qk_norm:
  words: q and k norms
  with: attention
  tensors: {~self_attn.q_norm.weight: [head_dim], ~self_attn.k_norm.weight: [head_dim]}
direct_queries:
  words: latent attention without a low rank for the queries
  with: latent_attention
  without: self_attn\.q_[ab]_
  tensors: {~self_attn.q_direct_proj.weight: [&queries heads * qk_nope_head_dim + heads * head_dim, hidden_size]}
# `head_dim` is the rotary part of a head, which follows the other. Its pairs are neighbouring rows.
latent_attention:
  words: latent attention
  place: mixer
  settings: {q_lora_rank: 1536, kv_lora_rank: 512, qk_nope_head_dim: 128, v_head_dim: 128}
  tensors:
    ~self_attn.q_a_proj.weight: [q_lora_rank, hidden_size]
    ~self_attn.q_a_layernorm.weight: [q_lora_rank]
    ~self_attn.q_b_proj.weight: [*queries, q_lora_rank]
    ~self_attn.kv_a_proj_with_mqa.weight: [kv_lora_rank + head_dim, hidden_size]
    ~self_attn.kv_a_layernorm.weight: [kv_lora_rank]
    ~self_attn.kv_b_proj.weight: [heads * qk_nope_head_dim + heads * v_head_dim, kv_lora_rank]
    ~self_attn.o_proj.weight: [hidden_size, heads * v_head_dim]
delta_net:
  words: a gated delta net
  place: mixer
  settings: {
    linear_num_key_heads: 16, linear_key_head_dim: 128, linear_num_value_heads: 32, linear_value_head_dim: 128,
    linear_conv_kernel_dim: 4,
  }
  tensors:
    ~linear_attn.dt_bias: [linear_num_value_heads]
    ~linear_attn.A_log: [linear_num_value_heads]
    ~linear_attn.conv1d_q.weight: [&keys linear_num_key_heads * linear_key_head_dim, 1, linear_conv_kernel_dim]
    ~linear_attn.conv1d_k.weight: [*keys, 1, linear_conv_kernel_dim]
    ~linear_attn.conv1d_v.weight: [&values linear_num_value_heads * linear_value_head_dim, 1, linear_conv_kernel_dim]
    ~linear_attn.in_proj_q.weight: [*keys, hidden_size]
    ~linear_attn.in_proj_k.weight: [*keys, hidden_size]
    ~linear_attn.in_proj_v.weight: [*values, hidden_size]
    ~linear_attn.in_proj_z.weight: [*values, hidden_size]
    ~linear_attn.in_proj_b.weight: [linear_num_value_heads, hidden_size]
    ~linear_attn.in_proj_a.weight: [linear_num_value_heads, hidden_size]
    ~linear_attn.norm.weight: [linear_value_head_dim]
    ~linear_attn.out_proj.weight: [hidden_size, *values]
mamba2:
  words: Mamba-2
  place: mixer
  settings: {mamba_num_heads: 128, mamba_head_dim: 64, n_groups: 8, ssm_state_size: 128}
  biased: conv1d_\w\.weight
  tensors:
    ~mamba.dt_bias: [mamba_num_heads]
    ~mamba.A_log: [mamba_num_heads]
    ~mamba.D: [mamba_num_heads]
    ~mamba.conv1d_x.weight: [&inner mamba_num_heads * mamba_head_dim, 1, 4]
    ~mamba.conv1d_B.weight: [&states n_groups * ssm_state_size, 1, 4]
    ~mamba.conv1d_C.weight: [*states, 1, 4]
    ~mamba.in_proj_z.weight: [*inner, hidden_size]
    ~mamba.in_proj_x.weight: [*inner, hidden_size]
    ~mamba.in_proj_B.weight: [*states, hidden_size]
    ~mamba.in_proj_C.weight: [*states, hidden_size]
    ~mamba.in_proj_dt.weight: [mamba_num_heads, hidden_size]
    ~mamba.norm.weight: [*inner]
    ~mamba.out_proj.weight: [hidden_size, *inner]

# ---- What works on each token alone.

mlp:
  usual: true
  place: mlp
  tensors:
    ~mlp.gate_proj.weight: [intermediate_size, hidden_size]
    ~mlp.up_proj.weight: [intermediate_size, hidden_size]
    ~mlp.down_proj.weight: [hidden_size, intermediate_size]
experts:
  words: experts
  place: mlp
  tensors:
    ~mlp.gate.weight: [num_experts, hidden_size]
    ~mlp.experts.{expert}.gate_proj.weight: [moe_intermediate_size, hidden_size]
    ~mlp.experts.{expert}.up_proj.weight: [moe_intermediate_size, hidden_size]
    ~mlp.experts.{expert}.down_proj.weight: [hidden_size, moe_intermediate_size]
router_bias:
  words: a bias that balances the experts
  with: experts
  tensors: {~mlp.gate.e_score_correction_bias: [num_experts]}
shared_expert:
  words: a shared expert
  with: experts
  tensors:
    ~mlp.shared_expert.gate_proj.weight: [shared_expert_intermediate_size, hidden_size]
    ~mlp.shared_expert.up_proj.weight: [shared_expert_intermediate_size, hidden_size]
    ~mlp.shared_expert.down_proj.weight: [hidden_size, shared_expert_intermediate_size]
shared_gate:
  words: a gate on the shared expert
  with: experts
  tensors: {~mlp.shared_expert_gate.weight: [1, hidden_size]}

# ---- Norms, and the end of the model.

# The first comes before the mixer, and the second before the MLP.
norms:
  usual: true
  tensors: {~input_layernorm.weight: [hidden_size], ~post_attention_layernorm.weight: [hidden_size]}
sandwich_norms:
  words: norms after attention and after the MLP
  tensors: {~attention_output_norm.weight: [hidden_size], ~mlp_output_norm.weight: [hidden_size]}
head:
  usual: true
  tensors: {model.norm.weight: [hidden_size], lm_head.weight: [rows, hidden_size]}
# Each of these also has all the tensors of an ordinary layer.
mtp:
  words: multi-token prediction
  count: mtp_layers
  tensors:
    mtp.layers.{layer}.enorm.weight: [hidden_size]
    mtp.layers.{layer}.hnorm.weight: [hidden_size]
    mtp.layers.{layer}.eh_proj.weight: [hidden_size, 2 * hidden_size]
    mtp.layers.{layer}.final_norm.weight: [hidden_size]

# ---- Biases of other blocks' weights.

qkv_bias: {words: "q, k and v biases", bias_of: '^model\..*\.[qkv]_proj\.'}
o_bias: {words: an attention output bias, bias_of: '\.o_proj\.'}
mlp_bias: {words: MLP biases, bias_of: '\.(gate|up|down)_proj\.'}
gate_bias: {words: a trained bias in the router, bias_of: '\.mlp\.gate\.'}
norm_bias: {words: norm biases, bias_of: '^model\..*norm\.'}

# ---- What no tensor of its own shows. A block with settings is absent while they have the values given here.

ungated: {words: an MLP without a gate, without: '\.gate_proj\.'}
dense_layers: {words: dense layers among MoE layers}
norm_topk: {words: renormalised routing, with: experts}
sliding_window: {words: a sliding window}
mixed_windows: {words: layers with and without a sliding window}
no_rope: {words: layers without RoPE}
no_positions: {words: no position embedding}
single_blocks: {words: layers that are a mixer or an MLP alone, without: post_attention_layernorm}
partial_rope: {words: RoPE on a part of each head, settings: {partial_rotary_factor: 1.0}}
local_rope: {words: another RoPE base in layers with a window, settings: {rope_local_base_freq: null}}
query_scale: {words: a scale of its own for the queries, settings: {query_pre_attn_scalar: null}}
scaled_embedding: {words: an embedding that is scaled by the root of its width}
# The gate is x * sigmoid(1.702 x), 1 is added to the other factor, and both are clamped.
clamped_swiglu: {words: a clamped SwiGLU, settings: {swiglu_limit: null}}
sigmoid_routing: {words: sigmoid routing, with: experts}
scaled_routing: {words: a factor on the routed experts, with: experts, settings: {routed_scaling_factor: 1.0}}
# A group of experts is scored by its best two.
expert_groups: {words: routing by groups of experts, with: experts, settings: {n_group: 1, topk_group: 1}}
# The norms store their weight less 1. This is how they are stored and not what they compute, so it is converted.
zero_centred: {words: zero-centred norms, shifts: '^(model|mtp)\.(?!.*\.(linear_attn|mamba)\.).*norm\.weight'}

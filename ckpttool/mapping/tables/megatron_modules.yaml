# What Megatron Core's modules hold, under their torch_dist names. This is all that a reshard knows of a model.

# The start of each parameter's name, by module, in the order in which local layers list them. A start that ends
# with `.` or `_` stands for a weight and then a bias.
order:
  - embedding.: [word_embeddings., position_embeddings., tokentype_embeddings.]
  - "": [enorm., hnorm., eh_proj., input_layernorm., self_attention.linear_qkv.layer_norm_]
  - mixer.: [conv1d., dt_bias, A_log, D, in_proj.layer_norm_, in_proj., norm., out_proj.]
  - "": [norm.]
  - self_attention.: [
      dt_bias, A_log, in_proj.layer_norm_, in_proj., conv1d., out_norm., out_proj., core_attention.softmax_offset,
      linear_proj., linear_proj.post_layernorm., linear_qkv., linear_q_proj., linear_q_down_proj.,
      linear_q_up_proj.layer_norm_, linear_q_up_proj., linear_kv_down_proj., linear_kv_up_proj.layer_norm_, linear_kv_up_proj.,
      q_layernorm., k_layernorm., kv_layernorm.,
    ]
  - "": [pre_mlp_layernorm.]
  - mlp.: [linear_fc1.layer_norm_, linear_fc1., linear_fc2., linear_fc2.post_layernorm., router.]
  - mlp.experts.experts.: [linear_fc1., linear_fc2.]
  - mlp.shared_experts.: [gate_weight, linear_fc1., linear_fc2.]
  - "": [final_layernorm., decoder.final_layernorm., decoder.final_norm., output_layer.]

# The same for Megatron Bridge's vision towers, which come before the language model. A stack has each layer in turn.
towers:
  vision_model.patch_embed.: [proj.]
  vision_model.pos_embed.: [weight]
  vision_model.decoder.layers.: [
    self_attention.linear_proj., self_attention.linear_qkv.layer_norm_, self_attention.linear_qkv.,
    mlp.linear_fc1.layer_norm_, mlp.linear_fc1., mlp.linear_fc2.,
  ]
  vision_model.decoder.deepstack_merger_list.: &merger [patch_norm., linear_fc1., linear_fc2.]
  vision_model.merger.: *merger
  vision_tower.embeddings.: [patch_embedding., position_embedding.]
  vision_tower.encoder.layers.: [
    layer_norm1., self_attn.k_proj., self_attn.v_proj., self_attn.q_proj., self_attn.out_proj., layer_norm2., mlp.fc1., mlp.fc2.,
  ]
  vision_tower.: [post_layernorm.]
  multi_modal_projector.: [mm_soft_embed_norm., proj.]

# The settings of Bridge's providers that freeze a part of a model that sees. A name belongs to the first that matches.
freezers:
  freeze_vision_projection: merger|^multi_modal_projector\.
  freeze_vision_model: ^vision_
  freeze_language_model: ""

# By a tensor that shows a module, the key of the norm before it. `engine` is Transformer Engine's. Local layers have the
# same or else `local`, except that hybrid models and latent attention keep the norm `apart`.
norms:
  self_attention.linear_qkv.weight: {engine: self_attention.linear_qkv.layer_norm_, apart: input_layernorm.}
  self_attention.A_log: {engine: self_attention.in_proj.layer_norm_, apart: input_layernorm.}
  mixer.A_log: {engine: mixer.in_proj.layer_norm_, apart: norm.}
  self_attention.linear_q_up_proj.weight: {engine: self_attention.linear_q_up_proj.layer_norm_, apart: self_attention.q_layernorm.}
  self_attention.linear_kv_up_proj.weight: {engine: self_attention.linear_kv_up_proj.layer_norm_, apart: self_attention.kv_layernorm.}
  mlp.linear_fc1.weight: {engine: mlp.linear_fc1.layer_norm_, apart: pre_mlp_layernorm.}
  mlp.router.weight: {engine: pre_mlp_layernorm., apart: pre_mlp_layernorm., local: mlp.linear_fc1.layer_norm_}

# The pieces of a parameter, from its first rows to its last: of Mamba and the gated delta product, and of delta nets.
pieces:
  mixer: [z, x, B, C, dt, V, K, Q, b, a]
  self_attention: [query, key, value, z, beta, alpha, f, b, w, g, gate]

# Patterns of names, which hold for a job's own layers too.
kinds:
  column_parallel:
    - (?:^|\.)(linear_(qkv|fc1|q_proj|q_up_proj|kv_up_proj)|word_embeddings|output_layer|eh_proj)\.(weight|bias)$
    - softmax_offset$
    - multi_modal_projector\.proj\.weight$
    - \.(in_proj|conv1d)\.(weight|bias)\.\w+$
    - (mixer|self_attention)\.(A_log|D|dt_bias)$
    - mixer\.norm\.weight$
  row_parallel:
    - ^(?!.*vision_tower\.).*\.(linear_proj|linear_fc2|out_proj)\.weight$
  replicated:
    - (norm|router|position_embeddings|tokentype_embeddings)[._](weight|bias)$
    - gate_weight$
    - (^|\.)(vision_tower|vision_model\.(patch|pos)_embed)\.
    - \.(linear_proj|linear_fc2|out_proj)\.bias$
  linear:
    - ^(?!.*vision_tower\.).*(\.linear_\w+|eh_proj|\.in_proj|\.out_proj|multi_modal_projector\.proj)\.weight$
  buffer:
    - router\.(?!(weight|bias)$)
    - (_extra_state|inv_freq)$

# By a tensor that shows the kind of layer, the arguments that count what its ranks divide.
counted_by_rank:
  mixer.A_log: [mamba_num_groups]
  self_attention.A_log: [linear_num_key_heads, linear_num_value_heads]

# A layer with a tensor whose name starts with a key has one that starts with each of its values.
companions:
  self_attention.linear_qkv.: [self_attention.linear_proj.weight, self_attention.linear_qkv.weight]
  self_attention.linear_q_down_proj.: [self_attention.linear_q_up_proj.weight]
  self_attention.linear_q_up_proj.: [self_attention.linear_q_down_proj.weight]
  self_attention.linear_kv_up_proj.: [self_attention.linear_kv_down_proj.weight]
  self_attention.in_proj.: [self_attention.out_proj.weight]
  self_attention.A_log: [self_attention.in_proj.weight]
  mixer.in_proj.: [mixer.out_proj.weight, mixer.conv1d, mixer.A_log, mixer.dt_bias]
  mixer.A_log: [mixer.in_proj.weight]
  mlp.linear_fc1.weight: [mlp.linear_fc2.weight]
  mlp.linear_fc2.weight: [mlp.linear_fc1.weight]
  mlp.shared_experts.linear_fc1.weight: [mlp.shared_experts.linear_fc2.weight]
  mlp.shared_experts.linear_fc2.weight: [mlp.shared_experts.linear_fc1.weight]
  mlp.experts.experts.linear_fc1.weight: [mlp.experts.experts.linear_fc2.weight]
  mlp.experts.experts.linear_fc2.weight: [mlp.experts.experts.linear_fc1.weight]
  mlp.router.weight: [mlp.experts.]
  mlp.experts.experts.: [mlp.router.]
# The same, under an argument.
companions_if:
  qk_layernorm:
    self_attention.linear_qkv.: [self_attention.q_layernorm.weight, self_attention.k_layernorm.weight]
  moe_shared_expert_intermediate_size:
    mlp.router.weight: [mlp.shared_experts.linear_fc1.weight]

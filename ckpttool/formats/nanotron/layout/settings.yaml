# What nanotron's two versions have in their configuration. It is parsed strictly, so an unknown key stops a job.

# What the Llama of 1.2 does, having no such settings. Note that 1.5 defaults to RoPE that is not interleaved.
implied_by_old_llama:
  attention_bias: false
  rope_theta: 10000.0
  rope_interleaved: true
  _attn_implementation: flash_attention_2
  z_loss_enabled: false
  z_loss_coefficient: 0.0001

# The settings that only Qwen2 has, and that do not change what the model computes.
qwen2_defaults:
  rope_seq_len_interpolation_factor: null
  flex_attention_mask: null
  _fused_rotary_emb: true
  _fused_rms_norm: true
  _use_qkv_packed: true
  _use_doc_masking: false
  log_attn_probs: true
  ring_attn_heads_k_stride: null

# The keys of each section of config.yaml in 1.2.
old_keys:
  general: [project, run, seed, step, consumed_train_samples, benchmark_csv_path, ignore_sanity_checks]
  parallelism: [dp, pp, tp, pp_engine, tp_mode, tp_linear_async_communication, expert_parallel_size]
  model: [model_config, init_method, dtype, make_vocab_size_divisible_by, ddp_bucket_cap_mb]
  tokenizer: [tokenizer_name_or_path, tokenizer_revision, tokenizer_max_length]
  checkpoints: [checkpoints_path, checkpoint_interval, save_initial_state, resume_checkpoint_path,
    checkpoints_path_is_shared_file_system]
  logging: [log_level, log_level_replica, iteration_step_info_interval]
  tokens: [sequence_length, train_steps, micro_batch_size, batch_accumulation_per_replica, val_check_interval,
    limit_val_batches, limit_test_batches]
  optimizer: [zero_stage, weight_decay, clip_grad, accumulate_grad_in_fp32, learning_rate_scheduler]

# The keys that 1.5 added to those sections.
new_defaults:
  checkpoints: {load_lr_scheduler: true, load_optimizer: true, save_final_state: true}
  parallelism: {context_parallel_size: 1, recompute_layer: false, tp_recompute_allgather: true}
  optimizer: {weight_decay_exclude_named_params: []}

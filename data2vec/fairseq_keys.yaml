# fairseq's keys that settings.py does not read. A checkpoint's `cfg` holds them all, as fairseq's own files do.
#   fixed:  only this value is implemented, and any other is refused.
#   unused: no value changes the result here. This one is fairseq's default.

both:
  fixed:
    common: {tpu: false, threshold_loss_scale: null, model_parallel_size: 1, quantization_config_path: null}
    distributed_training: {pipeline_model_parallel: false, tpu: false}
    dataset: {max_tokens: null, combine_valid_subsets: null, max_tokens_valid: null, max_valid_steps: null,
      curriculum: 0, num_shards: 1, shard_id: 0}
    optimization: {stop_min_lr: -1.0, use_bmuf: false, skip_remainder_batch: false}
    checkpoint: {continue_once: null, optimizer_overrides: '{}', keep_interval_updates_pattern: -1,
      keep_best_checkpoints: -1, patience: -1, checkpoint_suffix: ''}
    criterion: {_name: model}
    optimizer: {_name: composite, groups: {default: {optimizer: {_name: adam}, lr_scheduler: {_name: cosine}}},
      dynamic_groups: true}
    lr_scheduler: {_name: pass_through}
    ema: {store_ema: false}
  unused:
    _name: null
    common: {_name: null, no_progress_bar: false, log_file: null, aim_repo: null, aim_run_hash: null,
      azureml_logging: false, memory_efficient_bf16: false, memory_efficient_fp16: false,
      fp16_no_flatten_grads: false, fp16_scale_tolerance: 0.0, on_cpu_convert_precision: false, amp: false,
      amp_batch_retries: 2, amp_init_scale: 128, amp_scale_window: null, user_dir: null, empty_cache_freq: 0,
      all_gather_list_size: 16384, profile: false, reset_logging: false, suppress_crashes: false,
      use_plasma_view: false, plasma_path: /tmp/plasma}
    common_eval: {_name: null, path: null, post_process: null, quiet: false, model_overrides: '{}', results_path: null}
    distributed_training: {_name: null, distributed_num_procs: 1, distributed_backend: nccl, device_id: 0,
      distributed_no_spawn: false, ddp_backend: pytorch_ddp, ddp_comm_hook: none, bucket_cap_mb: 25,
      fix_batches_to_gpus: false, find_unused_parameters: false, gradient_as_bucket_view: false, fast_stat_sync: false,
      heartbeat_timeout: -1, broadcast_buffers: false, slowmo_momentum: null, slowmo_base_algorithm: localsgd,
      localsgd_frequency: 3, pipeline_balance: null, pipeline_devices: null, pipeline_chunks: 0,
      pipeline_encoder_balance: null, pipeline_encoder_devices: null, pipeline_decoder_balance: null,
      pipeline_decoder_devices: null, pipeline_checkpoint: never, zero_sharding: none, fp16: false,
      memory_efficient_fp16: false, no_reshard_after_forward: false, fp32_reduce_scatter: false, cpu_offload: false,
      use_sharded_state: false, not_fsdp_flatten_parameters: false}
    dataset: {_name: null, skip_invalid_size_inputs_valid_test: false, required_batch_size_multiple: 8,
      required_seq_len_multiple: 1, dataset_impl: null, data_buffer_size: 10, ignore_unused_valid_subsets: false,
      fixed_validation_seed: null, gen_subset: test, grouped_shuffling: false, update_epoch_batch_itr: false,
      update_ordered_indices_seed: false}
    optimization: {_name: null, sentence_avg: false, debug_param_names: false}
    checkpoint: {_name: null, reset_lr_scheduler: false, checkpoint_shard_count: 1,
      load_checkpoint_on_all_dp_ranks: false, write_checkpoints_asynchronously: false, model_parallel_size: 1}
    bmuf: {_name: null, block_lr: 1.0, block_momentum: 0.875, global_sync_iter: 50, warmup_iterations: 500,
      use_nbm: false, average_sync: false, distributed_world_size: 1}
    generation: {_name: null, beam: 5, beam_mt: 0, nbest: 1, max_len_a: 0.0, max_len_b: 200, max_len_a_mt: 0.0,
      max_len_b_mt: 200, min_len: 1, match_source_len: false, unnormalized: false, no_early_stop: false,
      no_beamable_mm: false, lenpen: 1.0, lenpen_mt: 1.0, unkpen: 0.0, replace_unk: null, sacrebleu: false,
      score_reference: false, prefix_size: 0, no_repeat_ngram_size: 0, sampling: false, sampling_topk: -1,
      sampling_topp: -1.0, constraints: null, temperature: 1.0, diverse_beam_groups: -1, diverse_beam_strength: 0.5,
      diversity_rate: -1.0, print_alignment: null, print_step: false, lm_path: null, lm_weight: 0.0,
      iter_decode_eos_penalty: 0.0, iter_decode_max_iter: 10, iter_decode_force_max_iter: false,
      iter_decode_with_beam: 1, iter_decode_with_external_reranker: false, retain_iter_history: false,
      retain_dropout: false, retain_dropout_modules: null, decoding_format: null, no_seed_provided: false,
      eos_token: null}
    eval_lm: {_name: null, output_word_probs: false, output_word_stats: false, context_window: 0,
      softmax_batch: 9223372036854775807}
    interactive: {_name: null, buffer_size: 0, input: '-'}
    criterion: {loss_weights: {}, can_sum: true}
    scoring: null
    bpe: null
    tokenizer: null
    ema: {_name: null, ema_decay: 0.9999, ema_start_update: 0, ema_seed_model: null, ema_update_freq: 1,
      ema_fp32: false}

data2vec_multi:
  fixed:
    model: {_name: data2vec_multi, norm_affine: true, dropout_input: 0.0, layerdrop: 0.0, layer_norm_first: false,
      batch_norm_target_layer: false, ema_encoder_only: false, modalities: {image: {type: IMAGE, prenet_layerdrop: 0.0,
      prenet_dropout: 0.0, num_extra_tokens: 1, mask_prob_min: null, keep_masked_pct: 0.0, add_masks: false,
      remove_masks: false, mask_dropout: 0.0, encoder_zero_mask: true, mask_channel_prob: 0.0, ema_local_encoder: true,
      local_grad_mult: 1.0, use_alibi_encoder: false, decoder: {add_positions_masked: false, add_positions_all: false,
      projection_layers: 1}, in_chans: 3, fixed_positions: true, transformer_decoder: false}}, shared_decoder: null,
      supported_modality: IMAGE, mae_init: false, skip_ema: false, recon_loss: 0.0, decoder_group: false}
    task: {_name: mae_image_pretraining, precompute_mask_config: {mask_dropout: 0.0, expand_adjacent: false,
      non_overlapping: false}}
  unused:
    model: {ema_same_dtype: true, log_norms: true, modalities: {_name: null, audio: {type: AUDIO, prenet_depth: 4,
      prenet_layerdrop: 0.0, prenet_dropout: 0.0, start_drop_path_rate: 0.0, end_drop_path_rate: 0.0,
      num_extra_tokens: 0, init_extra_token_zero: true, mask_noise_std: 0.01, mask_prob_min: null, mask_prob: 0.7,
      inverse_mask: false, mask_prob_adjust: 0.0, keep_masked_pct: 0.0, mask_length: 5, add_masks: false,
      remove_masks: false, mask_dropout: 0.0, encoder_zero_mask: true, mask_channel_prob: 0.0, mask_channel_length: 64,
      ema_local_encoder: false, local_grad_mult: 1.0, use_alibi_encoder: false, alibi_scale: 1.0, learned_alibi: false,
      alibi_max_pos: null, learned_alibi_scale: false, learned_alibi_scale_per_head: false,
      learned_alibi_scale_per_layer: false, decoder: {decoder_dim: 384, decoder_groups: 16, decoder_kernel: 5,
      decoder_layers: 5, input_dropout: 0.1, add_positions_masked: false, add_positions_all: false,
      decoder_residual: true, projection_layers: 1, projection_ratio: 2.0}, extractor_mode: layer_norm,
      feature_encoder_spec: '[(512, 10, 5)] + [(512, 3, 2)] * 4 + [(512,2,2)] + [(512,2,2)]', conv_pos_width: 95,
      conv_pos_groups: 16, conv_pos_depth: 5, conv_pos_pre_ln: false}, image: {mask_channel_length: 64,
      alibi_scale: 1.0, learned_alibi: false, alibi_max_pos: null, learned_alibi_scale: false,
      learned_alibi_scale_per_head: false, learned_alibi_scale_per_layer: false, decoder: {projection_ratio: 2.0},
      alibi_dims: 2, alibi_distance: manhattan, enc_dec_transformer: false}, text: {type: TEXT, prenet_depth: 4,
      prenet_layerdrop: 0.0, prenet_dropout: 0.0, start_drop_path_rate: 0.0, end_drop_path_rate: 0.0,
      num_extra_tokens: 0, init_extra_token_zero: true, mask_noise_std: 0.01, mask_prob_min: null, mask_prob: 0.7,
      inverse_mask: false, mask_prob_adjust: 0.0, keep_masked_pct: 0.0, mask_length: 5, add_masks: false,
      remove_masks: false, mask_dropout: 0.0, encoder_zero_mask: true, mask_channel_prob: 0.0, mask_channel_length: 64,
      ema_local_encoder: false, local_grad_mult: 1.0, use_alibi_encoder: false, alibi_scale: 1.0, learned_alibi: false,
      alibi_max_pos: null, learned_alibi_scale: false, learned_alibi_scale_per_head: false,
      learned_alibi_scale_per_layer: false, decoder: {decoder_dim: 384, decoder_groups: 16, decoder_kernel: 5,
      decoder_layers: 5, input_dropout: 0.1, add_positions_masked: false, add_positions_all: false,
      decoder_residual: true, projection_layers: 1, projection_ratio: 2.0}, max_source_positions: 512,
      learned_pos: true, dropout: 0.1, no_scale_embedding: true, layernorm_embedding: true,
      no_token_positional_embeddings: false}}}
    task: {key: source}
    criterion: {log_keys: [ema_decay, target_var, pred_var, model_norm, ema_norm, masked_pct]}

mae_image_classification:
  fixed:
    model: {_name: mae_image_classification, mixup_mode: batch, dropout_input: 0.0, layerdrop: 0.0,
      prenet_layerdrop: 0.0, prenet_dropout: 0.0}
    task: {_name: mae_image_classification}
  unused:
    model: {remove_alibi: false}
    criterion: {log_keys: [correct]}

common:
  fp16: true
  log_format: json
  log_interval: 50
  tensorboard_logdir: null
checkpoint:
  save_interval: 1000
  save_interval_updates: 500
  keep_interval_updates: 1
  no_epoch_checkpoints: true
  save_dir: run
task:
  _name: mae_image_pretraining
  data: shards
dataset:
  batch_size: '4'
  batch_size_valid: 128
  num_workers: 0
  disable_validation: 'false'
  valid_subset: val
distributed_training:
  distributed_world_size: 1
optimization:
  max_update: '8'
  clip_norm: 4
optimizer:
  groups:
    default:
      lr_float: 0.002
      optimizer:
        adam_betas:
        - 0.9
        - 0.95
        weight_decay: 0.05
      lr_scheduler:
        warmup_updates: '2'
augment:
  min_crop_area: 0.8
  val_crop: 1
probe:
  images: 2500
model:
  _name: data2vec_multi
  embed_dim: '8'
  num_heads: '2'
  depth: '2'
  clone_batch: 2
  average_top_k_layers: '2'
  instance_norm_target_layer: true
  layer_norm_targets: true
  cls_loss: 0.01
  ema_decay: 0.99
  ema_end_decay: 0.999
  min_target_var: 0
  min_pred_var: 0
  encoder_dropout: 0
  attention_dropout: 0
  post_mlp_drop: 0
  modalities:
    image:
      input_size: '16'
      patch_size: '4'
      prenet_depth: 0
      init_extra_token_zero: false
      inverse_mask: true
      mask_prob: 0.6
      mask_length: 1
      decoder:
        decoder_dim: '8'
        decoder_groups: 4
        decoder_kernel: 3
        decoder_layers: '1'
        input_dropout: 0

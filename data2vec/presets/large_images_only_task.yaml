# Pretraining ViT-L/16.
common: {fp16: true, min_loss_scale: 1e-6, log_format: json, log_interval: 200, tensorboard_logdir: tb}
checkpoint: {save_interval: 5, save_interval_updates: 25000, keep_interval_updates: 1, no_epoch_checkpoints: true}
task:
  _name: mae_image_pretraining
  data: ???
dataset: {batch_size: 8, num_workers: 10, disable_validation: true}
distributed_training: {distributed_world_size: 16}
optimization: {max_update: 375300, clip_norm: 4}
optimizer:
  groups:
    default:
      lr_float: 4e-4
      optimizer: {adam_betas: [0.9, 0.95], weight_decay: 0.05}
      lr_scheduler: {warmup_updates: 50040}
model:
  _name: data2vec_multi
  embed_dim: 1024
  num_heads: 16
  depth: 24
  clone_batch: 16
  average_top_k_layers: 18
  instance_norm_target_layer: true
  layer_norm_targets: true
  cls_loss: 0.01
  ema_decay: 0.9998
  ema_end_decay: 0.99999
  ema_anneal_end_step: 150000
  min_target_var: 0
  min_pred_var: 0
  encoder_dropout: 0
  attention_dropout: 0
  post_mlp_drop: 0
  modalities:
    image:
      patch_size: 16
      prenet_depth: 0
      init_extra_token_zero: false
      inverse_mask: true
      mask_prob: 0.75
      mask_prob_adjust: 0.1
      mask_length: 3
      decoder: {decoder_dim: 1024, decoder_groups: 16, decoder_kernel: 5, decoder_layers: 3, input_dropout: 0}

# Fine-tuning ViT-L: 50 epochs of ImageNet.
common: {fp16: true, log_format: json, log_interval: 200, tensorboard_logdir: tb}
checkpoint:
  save_interval_updates: 25000
  keep_interval_updates: 1
  no_epoch_checkpoints: true
  best_checkpoint_metric: accuracy
  maximize_best_checkpoint_metric: true
task:
  _name: mae_image_classification
  data: ???
dataset: {batch_size: 32, num_workers: 6, valid_subset: val}
distributed_training: {distributed_world_size: 16}
optimization: {max_update: 125200, clip_norm: 4}
optimizer:
  groups:
    default:
      lr_float: 5e-4
      optimizer: {adam_betas: [0.9, 0.95], weight_decay: 0.05}
      lr_scheduler: {warmup_updates: 16000, min_lr: 1e-7}
model:
  _name: mae_image_classification
  model_path: ???
  mixup: 0.7
  mixup_prob: 0.9
  layer_decay: 0.75
  drop_path_rate: 0.2

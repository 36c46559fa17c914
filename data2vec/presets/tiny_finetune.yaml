# Fine-tuning the tiny preset's model. A run this short has no time for more augmentation than a flip.
common: {fp16: true, log_format: json, log_interval: 50, tensorboard_logdir: tb}
checkpoint:
  save_interval: 5
  no_epoch_checkpoints: true
  best_checkpoint_metric: accuracy
  maximize_best_checkpoint_metric: true
task:
  _name: mae_image_classification
  data: ???
dataset: {batch_size: 32, batch_size_valid: 128, num_workers: 0, valid_subset: val, validate_interval: 5}
distributed_training: {distributed_world_size: 1}
optimization: {max_update: 200, clip_norm: 1}
optimizer:
  groups:
    default:
      lr_float: 2e-3
      optimizer: {adam_betas: [0.9, 0.95], weight_decay: 0.05}
      lr_scheduler: {warmup_updates: 50, min_lr: 1e-6}
augment: {min_crop_area: 1, val_crop: 1, rand_ops: 0, erase_prob: 0}
model:
  _name: mae_image_classification
  model_path: ???
  mixup: 0
  cutmix: 0
  layer_decay: 1
  drop_path_rate: 0

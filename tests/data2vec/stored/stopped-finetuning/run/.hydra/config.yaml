common:
  fp16: true
  log_format: json
  log_interval: 200
  tensorboard_logdir: null
checkpoint:
  save_interval_updates: 25000
  keep_interval_updates: 1
  no_epoch_checkpoints: true
  best_checkpoint_metric: accuracy
  maximize_best_checkpoint_metric: true
  save_dir: run
task:
  _name: mae_image_classification
  data: images
dataset:
  batch_size: '4'
  num_workers: '0'
  valid_subset: val
distributed_training:
  distributed_world_size: 16
optimization:
  max_update: '8'
  clip_norm: 0
optimizer:
  groups:
    default:
      lr_float: '0.01'
      optimizer:
        adam_betas:
        - 0.9
        - 0.95
        weight_decay: 0.05
      lr_scheduler:
        warmup_updates: '2'
        min_lr: 1.0e-06
model:
  _name: mae_image_classification
  model_path: pretrained/checkpoint_last.pt
  mixup: 0.7
  mixup_prob: 0.9
  layer_decay: 0.65
  drop_path_rate: '0'

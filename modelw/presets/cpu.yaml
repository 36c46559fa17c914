# Under a million parameters: minutes on one core, with a few dozen songs.
model:
  d_model: 96
  n_heads: 3
  n_layers: 3
  d_ff: 384
  dropout: 0.0
data:
  max_seq_len: 512
  train_split: 0.9
  num_workers: 0
training:
  batch_size: 4
  gradient_accumulation_steps: 1
  learning_rate: 4e-3
  warmup_steps: 50
  max_steps: 2500
  save_every: 1000
  eval_every: 250
  log_every: 50

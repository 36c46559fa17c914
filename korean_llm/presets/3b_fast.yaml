# `3b_pretrain` with the recipe of `tiny_fast`. UNTESTED at this size: it has never been trained.
# It has 12% fewer steps, which is the saving that is published for Muon at up to 4B parameters.
model:
  vocab_size: 64000
  d_model: 2560
  n_layers: 32
  n_heads: 32
  n_kv_heads: 8
  d_ffn: 6912
  max_seq_len: 4096
  rope_theta: 500000.0
  use_fp8: true
train:
  max_steps: 50000
  warmup_steps: 800
  batch_size: 4
  grad_accum_steps: 8
  optimizer: muon
  muon_momentum: 0.9
  lr: 2.25e-4
  embedding_lr_scale: 8
  lr_schedule: linear
  save_interval: 1000

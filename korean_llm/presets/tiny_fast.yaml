# `tiny` on half its tokens, with Muon.
model:
  vocab_size: 8000
  d_model: 128
  n_layers: 4
  n_heads: 2
  n_kv_heads: 1
  d_ffn: 384
  max_seq_len: 128
  rope_theta: 10000.0
  use_fp8: false
train:
  max_steps: 1500
  warmup_steps: 10
  batch_size: 16
  grad_accum_steps: 1
  optimizer: muon
  muon_momentum: 0.9
  lr: 6.0e-3
  embedding_lr_scale: 8
  lr_schedule: linear
  save_interval: 500

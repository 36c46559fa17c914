# 110M parameters, for one GPU.
model:
  vocab_size: 32000
  d_model: 768
  n_layers: 12
  n_heads: 12
  n_kv_heads: 12
  d_ffn: 2048
  max_seq_len: 2048
  rope_theta: 10000.0
  use_fp8: false
train:
  max_steps: 100000
  warmup_steps: 2000
  batch_size: 8
  grad_accum_steps: 1
  lr: 3.0e-4
  save_interval: 1000

# 1.8M parameters, for a CPU.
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
  max_steps: 3000
  warmup_steps: 100
  batch_size: 16
  grad_accum_steps: 1
  lr: 4.0e-3
  save_interval: 500

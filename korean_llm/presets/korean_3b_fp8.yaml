# 3.02B parameters; 1,310,720 tokens a step on 8 GPUs.
model:
  vocab_size: 64000
  d_model: 3072
  n_layers: 28
  n_heads: 24
  n_kv_heads: 8
  d_ffn: 8192
  max_seq_len: 4096
  rope_theta: 500000.0
  use_fp8: true
train:
  max_steps: 57000
  warmup_steps: 2000
  batch_size: 5
  grad_accum_steps: 8
  lr: 1.5e-4
  save_interval: 2000

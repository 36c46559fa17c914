model:
  vocab_size: 600
  d_model: 128
  n_layers: 2
  n_heads: 2
  n_kv_heads: 1
  d_ffn: 256
  max_seq_len: 64
  use_fp8: true
train:
  max_steps: 300
  warmup_steps: 10
  batch_size: 8
  lr: 1.5e-3
  log_interval: 25

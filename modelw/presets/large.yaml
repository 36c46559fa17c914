model:
  d_model: 1024
  n_heads: 16
  n_layers: 24
  d_ff: 4096

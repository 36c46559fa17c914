model:
  d_model: 512
  n_heads: 8
  n_layers: 8
  d_ff: 2048

model:
  d_model: 1536
  n_heads: 24
  n_layers: 32
  d_ff: 6144

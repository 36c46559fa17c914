model:
  d_model: 768
  n_heads: 12
  n_layers: 12
  d_ff: 3072

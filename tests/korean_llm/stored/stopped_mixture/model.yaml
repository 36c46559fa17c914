{vocab_size: 32, d_model: 8, n_layers: 1, n_heads: 2, n_kv_heads: 1, d_ffn: 16, max_seq_len: 8}

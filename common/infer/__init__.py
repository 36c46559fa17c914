"""A trained model at work.

decoding_loop  Autoregressive decoding with a KV cache
inference      A trained model at work: opening it on a device, and summing its loss over batches
kv_cache       Decoding with a KV cache
sampling       Choosing the next token of each row from logits [B, V]
"""

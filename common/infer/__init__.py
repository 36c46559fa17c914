"""Inference with a trained model.

decoding_loop  Autoregressive decoding with a KV cache
inference      Opening a trained model on a device, and summing its loss over batches
kv_cache       The KV cache: prefill, and single-token steps as CUDA graphs
sampling       Choosing the next token of each row from logits [B, V]
streaming      Showing text while it is generated
"""

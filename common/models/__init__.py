"""The decoder of the language models.

decoder  The decoder of the four language models: RMSNorm, RoPE, grouped-query attention and SwiGLU on packed rows
hf       Hugging Face folders of Llama, Qwen2 and Qwen3: the config and the weights
lora     LoRA on the decoder: frozen weights with thin adapters, and merging them
"""

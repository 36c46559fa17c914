"""The decoder of the language models, plain and fused; LoRA; and Hugging Face folders."""

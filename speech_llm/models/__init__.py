"""The speech embeddings, speech head and speaker encoder around the shared decoder.

model    Qwen2 between speech embeddings and a speech head
speaker  The learnable speaker encoder
"""

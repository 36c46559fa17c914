"""What the shared decoder does not cover.

model    Qwen2 between speech embeddings and a speech head
speaker  The learnable speaker encoder
"""

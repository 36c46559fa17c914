"""Generation with a trained model.

decoding  Continuous batching of multi-turn conversations, each with its own row of the KV cache
prompts   Songs to generate: their files, and the context that each section is generated from
"""

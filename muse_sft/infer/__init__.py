"""Generation with a trained model.

chat      A chat in the terminal, with streamed replies
decoding  Continuous batching of multi-turn conversations, each with its own row of the KV cache
prompts   Songs to generate: their files, and the context that each section is generated from
samples   Replies of the model in training to a few validation prompts
"""

"""A trained model at work.

decoding  Several conversations at once
prompts   Songs to generate: their files, and the context that each section is generated from
"""

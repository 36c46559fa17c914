"""The original's checkpoints, configs and run folders.

checkpoint    The original's checkpoint folders, read and written
hf_tokenizer  A SentencePiece model as the tokenizer files of a Llama folder
names         The original's tensor names, and the order in which its optimiser numbers them
"""

"""The original's checkpoints, configs and run folders.

base_model    The model that --init_from names
checkpoint    Checkpoint folders, read and written: the original's, or Hugging Face's for what those cannot express
hf_folder     What a model from Hugging Face brings along beside its weights
hf_tokenizer  A SentencePiece model as the tokenizer files of a Llama folder
names         The original's tensor names, and the order in which its optimiser numbers them
"""

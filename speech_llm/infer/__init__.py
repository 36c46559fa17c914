"""Loading a trained model, and generating with it.

decoding  From text tokens to speech tokens, whole or while the text still arrives
loading   Opens a checkpoint, with the Qwen config, tokenizer and training config that belong to it
"""

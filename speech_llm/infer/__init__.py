"""A trained model at work.

decoding  From text tokens to speech tokens, whole or while the text still arrives
loading   A trained model with what its tensors do not say: Qwen's config, the tokenizer and the recipe
"""

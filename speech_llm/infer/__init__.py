"""Loading a trained model, and generating with it.

decoding     From text tokens to speech tokens: one text, several at once, or while the text still arrives
loading      Opens a checkpoint, with the Qwen config, tokenizer and training config that belong to it
samples      Has a model speak the texts of a corpus, for the word error rate and for the trackers' samples of sound
sentences    Splits a long text into pieces of a length that the model was trained on
word_errors  The word error rate: the model speaks, the codec decodes, and Whisper transcribes
"""

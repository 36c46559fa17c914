"""The speech embeddings, speech head and speaker encoder around the shared decoder, and the pretrained models of sound.

codec       The interface of a codec, which turns sound into speech tokens and back
mimi        Kyutai's Mimi codec, through transformers
model       Qwen2 between speech embeddings and a speech head
pretrained  Loading a pretrained codec or speech recogniser, from the hub or a folder
speaker     The learnable speaker encoder
whisper     Whisper's transcripts and its normal form of text, through transformers
"""

"""From the user's files to batches.

audio        From an audio file to reference mels
cache        Reads each utterance once, into Arrow files that later runs map
feed         The sampler, which buckets by length
mp3          Gives an MP3 without a length header one
s3tokenizer  CosyVoice's encoder, from the optional s3tokenizer package
selection    The utterances of an index that pass the config's filter, and why the others do not
sequences    The unistream and bistream layouts, packed into a batch on the host
sources      What a list file names: recordings with their companions, and Parquet shards
token_files  Writes the token files that recordings lack, with any codec's encoder
tokenizer    Qwen2's byte-level BPE, with CosyVoice's special tokens
transcripts  Files that hold many transcripts by utterance id: LJSpeech's, LibriTTS's, LibriSpeech's and Kaldi's
"""

"""From the user's files to batches.

feed         Training data: windows of a token file, in the order of the original's DistributedSampler
fingerprint  Which tokenizer a token file or a model belongs to
long_text    Encoding a long document a part at a time
sources      Documents from .txt and .jsonl files, plain or compressed, one at a time
token_file   Token files: bare little-endian uint16 ids
tokenizer    Text to ids and back, with a SentencePiece model or a tokenizer.json
"""

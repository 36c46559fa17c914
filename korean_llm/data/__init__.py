"""From the user's files to batches.

feed         Training data: windows of a token file, in the order of the original's DistributedSampler
file_lists   The token files that --train_data and --val_data name, with their weights
fingerprint  Which tokenizer a token file or a model belongs to
long_text    Encoding a long document a part at a time
mixture      Several token files as one feed, each with its share
opening      Opening and checking a run's token files, and where in them it goes on
records      The records of one corpus file: lines of JSON, documents of a text file, rows of a table
sources      A corpus: its files, and their documents one at a time
token_file   Token files: bare little-endian ids
tokenizer    Text to ids and back, with a SentencePiece model or a tokenizer.json
unfinished   The token files of a `prepare` that has not ended, with a journal from which it goes on
"""

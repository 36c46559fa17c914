"""From the user's files to batches.

cache          A data file, tokenised once into a cache on disk
chat_template  A template as Jinja text, for checkpoints
columns        What the names in a row mean
conversation   Turns a row, in any of swift's dataset formats, into a conversation: a system prompt and rounds of chat
feed           The sampler: which rows a step holds, and how they are balanced over micro-batches and ranks
music          The music vocabulary, and the form of a section: `[SOA]<AUDIO_7><AUDIO_12>...[EOA]`
pieces         Tokenises a conversation piece by piece, with the ids of the whole text
selection      Which rows of which files a run uses: PATH#N, the validation split, and the first shuffle
sources        Streams the rows of a data file: JSON lines, JSON arrays, CSV, plain text or Parquet
template       swift's chat templates: which text a conversation becomes, and which of it has loss
tokenizer      Conversations to token ids and labels
"""

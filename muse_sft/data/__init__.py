"""From the user's files to batches.

cache          A data file, tokenised once into a cache on disk
chat_template  A template as Jinja text, for checkpoints
columns        What the names in a row mean
conversation   Turns a row, in any of swift's dataset formats, into a conversation: a system prompt and rounds of chat
feed           The sampler: which rows a step holds, and how they are balanced over micro-batches and ranks
folders        Which files of a folder or a hub repository are its training data
hub            Data sets on the Hugging Face hub
music          The music vocabulary, and the form of a section: `[SOA]<AUDIO_7><AUDIO_12>...[EOA]`
packs          --packing: which samples share a packed row
pieces         Tokenises a conversation piece by piece, with the ids of the whole text
rewrites       What swift changes in rows before it reads them: the model's name, and the forms of some data sets
selection      Which rows of which files a run uses: PATH#N, the validation split, and the first shuffle
sources        Finds the data files, and streams their rows: JSON lines, JSON arrays, CSV, plain text or Parquet
template       swift's chat templates: which text a conversation becomes, and which of it has loss
tokenizer      Conversations to token ids and labels
tools          Tools, their calls and their results as text, in the Hermes format
training_data  A run's training and validation rows, and the feed that draws its steps from them
"""

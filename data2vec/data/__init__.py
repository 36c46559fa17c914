"""From the user's files to batches.

augment        Image augmentation
bit_depth      From an image file with up to 16 bits a channel to 8-bit RGB
cache          From a file to an RGB image, through the node's cache
feed           Which images a step holds, and how they become batches
folder         The list of a data set's images, with their labels
masking        Block masking for a whole batch at once
parquet_pages  Finds where each value of a binary Parquet column lies
parquet_shard  Indexes a Parquet shard as Hugging Face's `datasets` writes it
shard_index    Where the images of one shard lie, how one is read from there, and the cache of that index
shards         A data set in tar or Parquet shards, in the order that a folder of the same images would have
sources        Finding the images below a folder, as files or in shards, with their classes if they have any
tar_shard      Indexes a WebDataset shard
"""

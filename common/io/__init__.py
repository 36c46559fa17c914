"""Reading and writing files safely.

files        Finding files, and writing so that a kill or a full disk at any moment leaves whole files
folder_walk  Finding the data files below a folder
hub          Fetching from the Hugging Face hub
process_map  Mapping a function over a long input in worker processes, in order, with bounded memory
tensors      Loading tensor files as data, on the CPU
text         Reading users' text files: UTF-8 with or without a BOM, any line ending, plain or compressed, within limits
"""

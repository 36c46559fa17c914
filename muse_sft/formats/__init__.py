"""The original's checkpoints, configs and run folders.

checkpoint  `checkpoint-N/`: a Hugging Face folder, with the trainer's state beside it as transformers writes that
hf_folder   A Hugging Face model folder, except for its weights: finding it, adding tokens to it, writing it again
run_folder  The run folder, `vN-DATE-TIME`: a new one, or the unfinished one that the same command left
weights     The weights of a model folder
"""

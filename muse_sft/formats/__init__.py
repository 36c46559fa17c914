"""The original's checkpoints, configs and run folders.

adapter_folder  What a LoRA checkpoint says about the model that it belongs to
checkpoint      `checkpoint-N/`: a Hugging Face or PEFT folder, with the trainer's state as transformers writes that
hf_folder       A Hugging Face model folder, except for its weights: finding it, adding tokens to it, writing it again
run_folder      The run folder, `vN-DATE-TIME`: a new one, or the unfinished one that the same command left
weights         The weights of a model folder
"""

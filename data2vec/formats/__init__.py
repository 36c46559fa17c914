"""The original's checkpoints, configs and run folders.

checkpoint       A run's checkpoints under fairseq's names: finding, resuming, writing and pruning them
checkpoint_read  Reading a checkpoint in fairseq's layout, whoever wrote it
config           From a YAML file and overrides to one job's checked settings, and back to the `cfg` of a checkpoint
exports          Writes a model for other runtimes, and opens what it wrote
hydra            Hydra's command-line syntax, without Hydra
names            fairseq's names for our tensors, its order of them, and its optimiser groups
pt_file          Reads and writes checkpoint files: fairseq's `.pt`, and its "twin", a safetensors copy of it
run_folder       Where a job writes
timm_model       Builds an exported model from timm's VisionTransformer. An export holds a copy of this file
"""

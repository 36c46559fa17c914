"""The original's checkpoints, configs and run folders.

checkpoint  MODEL-W's checkpoints, both ways: `checkpoint_stepN.pt`, `best_model.pt` and `tokenizer/`
"""

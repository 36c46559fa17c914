"""MODEL-W's checkpoints.

checkpoint  Reads and writes `checkpoint_stepN.pt`, `best_model.pt` and `tokenizer/`
"""

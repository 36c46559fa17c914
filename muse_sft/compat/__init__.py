"""swift's flags, logs, run folders and checkpoints, and the records of earlier releases."""

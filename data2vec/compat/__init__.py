"""fairseq's configs, checkpoints, schedule and log lines, and the upgrade of stored runs."""

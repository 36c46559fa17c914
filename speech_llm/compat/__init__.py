"""The original's checkpoints, configs and log lines, and the chores of resuming."""

"""MODEL-W's checkpoints and log lines, and the chores of resuming."""

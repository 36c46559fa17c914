"""The original trainer's checkpoints and log lines, Hugging Face models to start from, and upgrades of stored runs."""
